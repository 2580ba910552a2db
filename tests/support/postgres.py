"""A real PostgreSQL of the tests' own, on loopback."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import psycopg
from psycopg import sql

from tests.support.requirements import require
from tests.support.server import find_free_port, wait_until

_database_numbers = itertools.count(1)


def _find_programs():
    value = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    return Path(require(value, "PostgreSQL's server programs (pg_ctl)")).resolve().parent


def execute(url, statement, *parameters):
    """Run one statement in a transaction of its own, and return its rows, if any."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else None


class Postgres:
    def __init__(self, *, fsync=False, parent=None):
        """Tests crash processes and never the machine, so only a benchmark needs `fsync`."""
        self._find_programs, self._fsync = _find_programs(), fsync
        # It refuses to run as root, so the directory must be one that another user can reach.
        self._user = "nobody" if os.geteuid() == 0 else None
        self.directory = Path(tempfile.mkdtemp(prefix="metric-broker-postgres-", dir=parent))
        if self._user:
            shutil.chown(self.directory, self._user)
        self.data = self.directory / "data"
        self.port = find_free_port()

    def run(self, program, *arguments):
        command = [self._find_programs / program, *map(str, arguments)]
        result = subprocess.run(command, user=self._user, cwd=self.directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def start(self):
        if not self.data.exists():
            self.run("initdb", "-D", self.data, "-U", "broker", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
            rules = [
                "all broker 127.0.0.1/32 trust",
                "replication broker 127.0.0.1/32 trust",
                "all all 127.0.0.1/32 md5",
            ]
            (self.data / "pg_hba.conf").write_text("".join(f"host {rule}\n" for rule in rules))
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories={self.directory}"
        # A standby would wait 5 s before it reconnects to a restarted primary, and so would a synchronous commit.
        options += f" -c fsync={self._fsync} -c wal_retrieve_retry_interval=50ms"
        self.run("pg_ctl", "start", "-w", "-D", self.data, "-l", self.directory / "log", "-o", options)
        return self

    def stop(self):
        """As in a crash: nothing is flushed, and the next start recovers."""
        if (self.data / "postmaster.pid").exists():
            self.run("pg_ctl", "stop", "-w", "-D", self.data, "-m", "immediate")

    def _execute(self, statement):
        return execute(f"postgresql://broker@127.0.0.1:{self.port}/postgres", statement)

    def create_database(self, password=None):
        """Return its URL. With a password, it belongs to a new role that has no other rights."""
        name = f"broker_{next(_database_numbers)}"
        if password is None:
            self._execute(f"CREATE DATABASE {name}")
            return f"postgresql://broker@127.0.0.1:{self.port}/{name}"
        self._execute(sql.SQL("CREATE ROLE {} LOGIN PASSWORD {}").format(sql.Identifier(name), password))
        self._execute(f"CREATE DATABASE {name} OWNER {name}")
        return f"postgresql://{name}:{quote(password, safe='')}@127.0.0.1:{self.port}/{name}"

    def create_standby(self):
        """Return a copy that follows this server once it is started."""
        copy = Postgres()
        source = ["-h", "127.0.0.1", "-p", self.port, "-U", "broker"]
        copy.run("pg_basebackup", *source, "-D", copy.data, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
        return copy

    def require_standby(self):
        """From now on, a commit waits for the standby."""
        self._execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self._execute("SELECT pg_reload_conf()")
        wait_until(lambda: self._execute("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))

    def promote(self):
        self.run("pg_ctl", "promote", "-w", "-D", self.data)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

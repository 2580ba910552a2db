"""The migration from format 1, on data that release 0.1.0 wrote.

format1/broker.db.gz was left by a killed server. It holds two Domains with sealed and unsealed points, a finished and a
pending purge, settings, keys, a token and audit entries. format1/expected.json.gz holds that release's responses.
"""

import gzip
import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.model.errors import BrokerError, ConflictError, UnavailableError
from metric_broker.model.limits import MIB
from metric_broker.store.database import format1, format2, schema
from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.database.postgres import PostgresDatabase
from metric_broker.store.database.transfer import transfer_database
from metric_broker.store.store import Store
from tests.support.postgres import execute
from tests.support.queries import seal
from tests.support.server import Domain, Server, wait_until

FIXTURES = Path(__file__).parent / "format1"
EXPECTED = json.loads(gzip.decompress((FIXTURES / "expected.json.gz").read_bytes()))


@pytest.fixture
def directory(tmp_path):
    directory = DataDirectory(tmp_path / "data").create()
    directory.database_path.write_bytes(gzip.decompress((FIXTURES / "broker.db.gz").read_bytes()))
    return directory


@pytest.fixture
def url(directory, postgres, monkeypatch):
    """The same rows in a PostgreSQL database of format 1."""
    url = postgres.create_database()
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [format1.STEPS])
        with closing(directory.open_database(read_only=True)) as source, closing(PostgresDatabase(url)) as target:
            transfer_database(source, target)
    assert execute(url, "SELECT version FROM format") == [(1,)]
    return url


def project_onto(actual, expected):
    """Return `actual` without the fields that `expected` lacks, since responses may gain fields."""
    if isinstance(expected, dict):
        return {name: project_onto(actual[name], value) for name, value in expected.items()}
    if isinstance(expected, list):
        return [project_onto(*pair) for pair in zip(actual, expected, strict=True)]
    # The migration unescapes the default names of line protocol.
    return expected if isinstance(expected, str) and actual == expected.replace("\\ ", " ") else actual


def dump_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        return [*connection.iterdump(), connection.execute("PRAGMA user_version").fetchone()]


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_a_server_responds_as_the_release_did(directory, request, engine):
    with Server(directory.path, database=request.getfixturevalue("url") if engine == "postgres" else None) as server:
        domains = {name: Domain(server, name, key) for name, key in EXPECTED["keys"].items()}
        wait_until(lambda: len(domains["default"].read_points("000E:4F01")) == 2)  # the pending purge
        for _ in ("before a seal", "after a seal"):
            for exchange in EXPECTED["responses"]:
                response = domains[exchange["domain"]].call(exchange["method"], exchange["path"], exchange["body"])
                assert project_onto(response, exchange["response"]) == exchange["response"]
            assert [seal(domain) for domain in domains.values()] == [0, 0]
        verification = server.run_command("verify")
        assert verification.returncode == 0, verification


def test_tokens_and_cursors_survive(directory):
    with closing(directory.open_database()) as database:
        store = Store(database, lambda: EXPECTED["time"], 64 * MIB)
        principal = Credentials(store.registry).authenticate("default", EXPECTED["token"])
        assert [(claim.groups.to_text(), claim.flags) for claim in principal.permissions.claims] == [("000C", "S")]
        journal, cursor = store.get_domain_store("default").journal, int(EXPECTED["cursor"])
        assert journal.can_resume_from(cursor)
        assert journal.read_points_after(cursor, journal.end)[0]["address"].tolist() == [0xC4F01] * 3 + [0xE4F01] * 3


def test_a_crash_at_any_step_leaves_sqlite_in_format_1(directory, tmp_path, monkeypatch):
    original, images = dump_sqlite(directory.database_path), []

    def capture_crash_image(_):
        images.append(shutil.copytree(directory.path, tmp_path / f"crash-{len(images)}"))

    with monkeypatch.context() as patch:
        steps = [item for step in format2.STEPS for item in (step, capture_crash_image)]
        patch.setattr(schema, "MIGRATIONS", [format1.STEPS, steps])
        directory.open_database().close()
    migrated = dump_sqlite(directory.database_path)
    assert (migrated[-1], len(images)) == ((2,), len(format2.STEPS))
    for image in map(DataDirectory, images):
        assert dump_sqlite(image.database_path) == original
        image.open_database().close()
        assert dump_sqlite(image.database_path) == migrated


def test_a_crash_at_any_step_leaves_postgres_in_format_1(url, monkeypatch):
    list_columns = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'public'"
    queries = [f"{list_columns} ORDER BY 1, 2", "SELECT * FROM format", "SELECT * FROM documents ORDER BY 1, 2, 3"]
    original = [execute(url, query) for query in queries]
    for step_count in range(len(format2.STEPS) + 1):
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="terminating connection"):
            steps = [*format2.STEPS[:step_count], "SELECT pg_terminate_backend(pg_backend_pid())"]
            patch.setattr(schema, "MIGRATIONS", [format1.STEPS, steps])
            PostgresDatabase(url)
    assert [execute(url, query) for query in queries] == original
    PostgresDatabase(url).close()
    assert execute(url, "SELECT version FROM format") == [(2,)]


def test_sqlite_is_not_migrated_under_a_running_server(directory):
    original = dump_sqlite(directory.database_path)
    with DataDirectory(directory.path).lock():
        with pytest.raises(ConflictError, match="older release"):
            directory.open_database()
        with closing(directory.open_database(read_only=True)) as database:
            assert database.format_version == 1
    assert dump_sqlite(directory.database_path) == original


def test_the_postgres_migration_waits_for_older_nodes_and_then_fences_them(url, caplog):
    with ThreadPoolExecutor() as executor:
        with psycopg.connect(url, application_name="metric-broker"):
            migration = executor.submit(PostgresDatabase, url)
            wait_until(lambda: "waiting until all nodes of the older release have stopped" in caplog.text)
            assert execute(url, "SELECT version FROM format") == [(1,)]
        migration.result().close()
    assert execute(url, "SELECT version FROM format") == [(2,)]
    # A format 1 node runs this for every request and every append.
    with pytest.raises(psycopg.errors.UndefinedColumn):
        execute(url, "SELECT sealed_seq FROM domains")


def test_a_node_that_reconnects_to_a_newer_format_uses_no_connection(postgres):
    url = postgres.create_database()
    with closing(PostgresDatabase(url)) as database:
        execute(url, "UPDATE format SET version = version + 1")
        other_sessions = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        execute(url, f"SELECT pg_terminate_backend(pid, 5000) FROM {other_sessions}")
        with pytest.raises(BrokerError):
            database.query("SELECT 1 FROM domains")


def test_a_migrated_source_has_labels_and_its_sender_continues_it(directory):
    with Server(directory.path) as server:
        domain = Domain(server, "default", EXPECTED["keys"]["default"])
        select = '{"boiler room_temp", site="A"}'
        (before,) = domain.call("GET", "/metric/series", select=select)["series"]
        assert (before["source"], before["name"]) == (r"boiler\ room,site=A temp", "boiler room,site=A temp")
        url = f"{server.url}/write?db={before['address'][:4]}"
        domain.http.post(url, content=r"boiler\ room,site=A temp=1").raise_for_status()
        (after,) = domain.call("GET", "/metric/series", select=select)["series"]
        assert (after["address"], after["count"]) == (before["address"], before["count"] + 1)

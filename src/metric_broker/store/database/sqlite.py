"""The embedded database: one SQLite file in WAL mode, with an fsync at every commit."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from metric_broker.model.errors import BrokerError, CorruptionError, OutcomeUnknownError, UnavailableError
from metric_broker.store.database import schema
from metric_broker.store.database.interface import Row, Transaction

_PAGE_BYTES = 8192
_SMALL_PAGE_BYTES = 512
_SMALL_FILE_BYTES = 8 << 20
_WAL_SIZE_LIMIT_BYTES = 16 << 20
_RECLAIM_PAGES = 256
_BUSY_TIMEOUT_SECONDS = 30


def _translate_error(error: sqlite3.Error) -> BrokerError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return CorruptionError(f"The database file is corrupt ({error}): restore a backup")
    return UnavailableError(f"The database failed: {error}")


class _Connection:
    def __init__(self, uri: str) -> None:
        try:
            self.raw = sqlite3.connect(
                uri, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
        except sqlite3.Error as error:
            raise _translate_error(error) from error
        # Statement journals and sorts would spill to the system's temporary directory, which may be read-only.
        self.query("PRAGMA temp_store = MEMORY")

    def query(self, sql: str, *parameters: object) -> list[Row]:
        try:
            return self.raw.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise _translate_error(error) from error

    def commit(self) -> None:
        try:
            self.raw.execute("COMMIT")
        except sqlite3.Error as error:
            # A failed write leaves no complete commit in the WAL. After a failed fsync, one may be there.
            if error.sqlite_errorcode in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE):
                raise _translate_error(error) from error
            raise OutcomeUnknownError(f"A commit failed, but may be on disk: {error}") from error

    def roll_back(self) -> None:
        if self.raw.in_transaction:
            self.query("ROLLBACK")


def _build_uri(path: Path, read_only: bool) -> str:
    uri = path.absolute().as_uri()
    if not read_only:
        return uri
    # In WAL mode even a reader creates the -shm file. Where that is impossible and no WAL exists, no server is running.
    is_immutable = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
    return f"{uri}?mode=ro&immutable={is_immutable:d}"


class SqliteDatabase:
    is_remote = False

    def __init__(
        self,
        path: Path,
        *,
        read_only: bool = False,
        exclude_servers: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Open `path`, and create or upgrade its schema. An upgrade runs inside `exclude_servers()`.

        With `read_only` nothing is written, so `format_version` may be older than the current format.
        """
        self.path = path
        self._uri = _build_uri(path, read_only)
        self._write_lock = threading.Lock()
        self._idle_readers: list[_Connection] = []
        self._writer = _Connection(self._uri)
        try:
            self.format_version = self._read_format_version()
            if not read_only:
                self._configure_writer()
                if self.format_version < schema.FORMAT_VERSION:
                    with exclude_servers() if self.format_version else nullcontext():
                        self._upgrade_schema()
        except BaseException:
            self.close()
            raise

    def _read_format_version(self) -> int:
        version: int = self._writer.query("PRAGMA user_version")[0][0]
        schema.reject_newer_format(version, str(self.path))
        return version

    def _configure_writer(self) -> None:
        if not self.format_version:
            self._writer.query(f"PRAGMA page_size = {_PAGE_BYTES}")
            self._writer.query("PRAGMA auto_vacuum = INCREMENTAL")
        for setting in (
            "journal_mode = WAL",
            "synchronous = FULL",
            "fullfsync = ON",  # on macOS, a plain fsync stops at the drive's cache
            "secure_delete = OFF",
            f"journal_size_limit = {_WAL_SIZE_LIMIT_BYTES}",
        ):
            self._writer.query(f"PRAGMA {setting}")

    def _upgrade_schema(self) -> None:
        with self.write() as transaction:
            # Read again under the write lock: another process may have upgraded it meanwhile.
            if (version := self._read_format_version()) < schema.FORMAT_VERSION:
                schema.upgrade_schema(transaction, schema.SQLITE, version)
        self.format_version = schema.FORMAT_VERSION

    def _acquire_reader(self) -> _Connection:
        try:
            return self._idle_readers.pop()
        except IndexError:
            return _Connection(self._uri)

    def query(self, sql: str, *parameters: object) -> list[Row]:
        reader = self._acquire_reader()
        try:
            return reader.query(sql, *parameters)
        finally:
            self._idle_readers.append(reader)

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        reader = self._acquire_reader()
        try:
            reader.query("BEGIN")
            yield reader
        finally:
            reader.roll_back()
            self._idle_readers.append(reader)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        with self._write_lock:
            self._writer.query("BEGIN IMMEDIATE")
            try:
                yield self._writer
                self._writer.commit()
            finally:
                self._writer.roll_back()

    def reclaim_space(self) -> None:
        if not self.query("PRAGMA freelist_count")[0][0]:
            return  # every Domain's daily sweep calls this, and a checkpoint costs two fsyncs
        while self.query("PRAGMA freelist_count")[0][0]:
            with self._write_lock:
                try:
                    # `execute` would stop after one page.
                    self._writer.raw.executescript(f"PRAGMA incremental_vacuum({_RECLAIM_PAGES})")
                except sqlite3.Error as error:
                    raise _translate_error(error) from error
        with self._write_lock:
            # Commits wait for this lock, so do not wait for readers: a later checkpoint completes the work.
            self._writer.query("PRAGMA busy_timeout = 0")
            try:
                self._writer.query("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                self._writer.query(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_SECONDS * 1000}")

    def read_change_stamp(self) -> int:
        # A WAL checkpoint changes it too, which costs only a needless reload.
        return self.path.stat().st_mtime_ns

    def advance_change_stamp(self) -> None:
        # The system's own modification times are too coarse to be sure of a change.
        now = time.time_ns()
        os.utime(self.path, ns=(now, now))

    def shrink(self) -> None:
        """Rebuild the file with full pages. A small file gets small pages, as each table ends in a partial page."""
        self._rebuild_file(_PAGE_BYTES)
        if self.path.stat().st_size < _SMALL_FILE_BYTES:
            self._rebuild_file(_SMALL_PAGE_BYTES)

    def restore_page_size(self) -> None:
        """Undo the small pages of `shrink`, which slow every commit. Only a small file has them, so this is quick."""
        if self._writer.query("PRAGMA page_size")[0][0] < _PAGE_BYTES:
            self._rebuild_file(_PAGE_BYTES)

    def _rebuild_file(self, page_bytes: int) -> None:
        """No other thread may use SQLite meanwhile, because `temp_store_directory` applies to the whole process."""
        while self._idle_readers:
            self._idle_readers.pop().raw.close()
        # VACUUM makes a temporary copy of the whole database, which must go neither to memory nor to another disk.
        quoted_directory = str(self.path.parent.absolute()).replace("'", "''")
        try:
            self._writer.query("PRAGMA temp_store = FILE")
            self._writer.query(f"PRAGMA temp_store_directory = '{quoted_directory}'")
            self._writer.query("PRAGMA journal_mode = DELETE")
            self._writer.query(f"PRAGMA page_size = {page_bytes}")
            self._writer.query("VACUUM")
            self._writer.query("PRAGMA journal_mode = WAL")
        finally:
            self._writer.query("PRAGMA temp_store_directory = ''")
            self._writer.query("PRAGMA temp_store = MEMORY")

    def find_corruption(self) -> list[str]:
        """Check SQLite's own structures."""
        return [f"{self.path.name}: {text}" for (text,) in self.query("PRAGMA integrity_check") if text != "ok"]

    def copy_to(self, destination: Path) -> None:
        """Write a consistent copy without free pages, while other processes continue to write."""
        self.query("VACUUM INTO ?", str(destination.absolute()))

    def close(self) -> None:
        # The writer closes last, so that it checkpoints and deletes the WAL.
        for connection in (*self._idle_readers, self._writer):
            connection.raw.close()

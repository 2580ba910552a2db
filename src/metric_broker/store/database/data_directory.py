"""The data directory: its files, its permissions and its lock."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from metric_broker.model.errors import ConflictError, NotFoundError
from metric_broker.store.database.sqlite import SqliteDatabase


class DataDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database_path = path / "broker.db"
        self.admin_key_path = path / "admin.key"
        self.ballast_path = path / "ballast"
        self._file_lock = FileLock(path / "lock", mode=0o600, blocking=False)

    def create(self) -> DataDirectory:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(self.path.iterdir()):
            self.path.chmod(0o700)
        return self

    def require_existing(self) -> DataDirectory:
        if not self.database_path.exists():
            raise NotFoundError(f"{self.path} holds no broker's data: name the data directory with --data")
        return self

    def open_database(self, *, read_only: bool = False) -> SqliteDatabase:
        """Open the database and, unless `read_only`, create it or upgrade its format.

        Raises `ConflictError` if it needs an upgrade while a server of an older release is running on it.
        """
        if not read_only and not self.database_path.exists():
            # SQLite gives its other files the permissions of this one.
            self.database_path.touch(mode=0o600)
        conflict = f"A server of an older release is running on {self.path}: stop it, so that the data can be upgraded"
        return SqliteDatabase(
            self.database_path, read_only=read_only, exclude_servers=lambda: self._acquire_lock(conflict)
        )

    def lock(self) -> AbstractContextManager[None]:
        """Lock out other processes that write points. The operating system releases the lock if this one dies."""
        return self._acquire_lock(f"A server is running on {self.path}: stop it, or name another --data")

    @contextmanager
    def _acquire_lock(self, conflict_message: str) -> Iterator[None]:
        try:
            self._file_lock.acquire()  # reentrant
        except Timeout:
            raise ConflictError(conflict_message) from None
        try:
            yield
        finally:
            self._file_lock.release()

    def save_admin_key(self, key: str) -> None:
        with open(self.admin_key_path, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            print(key, file=file, flush=True)
            os.fsync(file.fileno())

    def sync(self) -> None:
        """Fsync the directory, so that its file names are as durable as the files' contents."""
        if os.name == "posix":
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

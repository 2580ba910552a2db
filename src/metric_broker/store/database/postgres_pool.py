"""Pooled connections to PostgreSQL, which move to a new primary if the current one hangs."""

import itertools
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Self
from weakref import WeakSet

import psycopg
from psycopg.types.numeric import Int8BinaryDumper
from psycopg_pool import ConnectionPool, PoolTimeout

from metric_broker.model.errors import BrokerError, ConflictError, UnavailableError
from metric_broker.store.database.interface import Row, Transaction
from metric_broker.store.database.postgres_url import Settings, join_hosts, split_hosts
from metric_broker.store.database.schema import FORMAT_VERSION, describe_newer_format

log = logging.getLogger(__name__)
# It would log every checkout, and every failed attempt of an outage.
logging.getLogger("psycopg.pool").setLevel(logging.ERROR)

_MAX_CONNECTIONS = 24
_CHECKOUT_TIMEOUT_SECONDS = 20
_CHECKOUT_POLL_SECONDS = 0.2
_STALL_SECONDS = 3
_REPEATED_ERROR_LOG_SECONDS = 60
# Every query is written for an index, and a young table's statistics would often favour a scan.
# The timeouts release the locks of a vanished node, and bound the wait behind a commit that hangs.
_CONFIGURE_SESSION = """
SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
SET default_transaction_isolation = 'read committed'; SET statement_timeout = 0;
SET lock_timeout = '20s'; SET idle_in_transaction_session_timeout = '60s'; SET tcp_user_timeout = '60s';
SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') IN ('off', 'local')
"""
_FIND_FORMAT_TABLE = "SELECT 1 FROM pg_tables WHERE tablename = 'format' AND schemaname = ANY(current_schemas(false))"
_READ_SERVER_ID = "SELECT pg_postmaster_start_time()"


class DriverError(UnavailableError):
    """Its message is safe for any client. `driver_message` names hosts and roles, so only the operator may see it."""

    def __init__(self, driver_message: str) -> None:
        super().__init__("The database is unavailable: the server's log has the cause")
        self.driver_message = driver_message


@lru_cache(maxsize=64)
def _log_once_per_period(message: str, _period: int) -> None:
    log.error("PostgreSQL: %s", message)


def _translate_error(error: psycopg.Error) -> BrokerError:
    if isinstance(error, psycopg.errors.UniqueViolation):
        return ConflictError("Another process created the same object concurrently")
    return _log_driver_error(str(error).partition("\n")[0])


def _log_driver_error(message: str) -> DriverError:
    _log_once_per_period(message, int(time.monotonic() // _REPEATED_ERROR_LOG_SECONDS))
    return DriverError(message)


@lru_cache(maxsize=256)
def _number_placeholders(sql: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()


def read_format_version(source: Transaction) -> int:
    # Unlike to_regclass, this bypasses the session's catalog cache, which may predate another node's migration.
    is_empty = not source.query(_FIND_FORMAT_TABLE)
    # During a restore, the table can exist without its row.
    return 0 if is_empty else int(source.query("SELECT coalesce(max(version), 0) FROM format")[0][0])


class Connection(psycopg.Connection[Row]):
    """A configured session, and a `Transaction`."""

    server_id: object = None
    """The server's start time, which tells two servers apart even if the URL has several names for one."""
    busy_since: float | None = None

    @classmethod
    def open_session(cls, settings: Settings) -> Self:
        """Raises `DriverError`."""
        try:
            connection = super().connect(**settings, autocommit=True, cursor_factory=psycopg.RawCursor)
            connection.execute(_CONFIGURE_SESSION)
        except psycopg.Error as error:
            raise _translate_error(error) from None
        # By default an integer's type follows its size, and each mix of sizes would be a separate prepared statement.
        connection.adapters.register_dumper(int, Int8BinaryDumper)
        connection.server_id = connection.query(_READ_SERVER_ID)[0][0]
        # A newer release may have migrated the database while this node was disconnected.
        if (version := read_format_version(connection)) > FORMAT_VERSION:
            connection.close()
            raise _log_driver_error(describe_newer_format(version, "The database"))
        return connection

    def query(self, sql: str, *parameters: object) -> list[Row]:
        with self._track_call():
            cursor = self.execute(_number_placeholders(sql), parameters, binary=True)
            return cursor.fetchall() if cursor.rownumber is not None else []

    def commit_transaction(self) -> None:
        with self._track_call():
            self.commit()

    @contextmanager
    def _track_call(self) -> Iterator[None]:
        self.busy_since = time.monotonic()
        try:
            yield
        except psycopg.Error as error:
            raise _translate_error(error) from None
        finally:
            self.busy_since = None

    def abort(self) -> None:
        """Make a call that another thread is blocked in fail."""
        with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(self.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


class PostgresPool:
    def __init__(self, settings: Settings) -> None:
        self.hosts = split_hosts(settings)
        """In the order in which they are tried."""
        self.closed = threading.Event()
        self._connections = WeakSet[Connection]()
        self._connections_lock = threading.Lock()
        self._connect_failure: tuple[float, str] | None = None
        """When the latest attempt to connect ended and why, if it failed."""
        open_connection = self.open_connection

        class PooledConnection(Connection):
            @classmethod
            def connect(cls, *_: Any, **__: Any) -> Any:
                return open_connection()

        # With no reconnect_timeout the pool does not back off: checkouts during an outage keep starting new attempts.
        self._pool: ConnectionPool[Connection] = ConnectionPool(
            connection_class=PooledConnection, min_size=1, max_size=_MAX_CONNECTIONS, reconnect_timeout=0, open=True
        )
        if len(self.hosts) > 1:
            threading.Thread(target=self._watch_primary, name="watch-primary", daemon=True).start()

    def open_connection(self) -> Connection:
        """Open a connection to the primary, outside the pool."""
        try:
            connection = Connection.open_session(join_hosts(self.hosts))
        except DriverError as error:
            self._connect_failure = time.monotonic(), error.driver_message
            raise
        self._connect_failure = None
        with self._connections_lock:
            self._connections.add(connection)
        return connection

    def _check_out(self) -> Connection:
        """Wait for a free connection, but fail as soon as an attempt to connect has failed."""
        started_at = time.monotonic()
        while time.monotonic() - started_at < _CHECKOUT_TIMEOUT_SECONDS:
            try:
                return self._pool.getconn(_CHECKOUT_POLL_SECONDS)
            except PoolTimeout:
                if (failure := self._connect_failure) and failure[0] >= started_at - _CHECKOUT_POLL_SECONDS:
                    raise DriverError(failure[1]) from None
            except psycopg.Error as error:
                raise _translate_error(error) from None
        raise UnavailableError(f"No database connection became available within {_CHECKOUT_TIMEOUT_SECONDS} s")

    @contextmanager
    def acquire_connection(self, statement: str, *parameters: object) -> Iterator[tuple[Connection, list[Row]]]:
        """Yield a connection and the rows of `statement`, which is retried if an idle connection had been closed."""
        for attempts_left in range(_MAX_CONNECTIONS, -1, -1):
            connection = self._check_out()
            try:
                rows = connection.query(statement, *parameters)
                break
            except BaseException:
                is_broken = connection.broken
                self._pool.putconn(connection)
                if not (is_broken and attempts_left):
                    raise
        try:
            yield connection, rows
        finally:
            self._pool.putconn(connection)  # rolls back an open transaction

    def _list_connections(self) -> list[Connection]:
        with self._connections_lock:
            return list(self._connections)

    def _watch_primary(self) -> None:
        """A primary that hangs keeps its TCP connections alive, so no timeout ends them."""
        while not self.closed.wait(1):
            threshold = time.monotonic() - _STALL_SECONDS
            connections = self._list_connections()
            if stalled := [
                connection for connection in connections if (connection.busy_since or threshold) < threshold
            ]:
                self._switch_primary({connection.server_id for connection in stalled})

    def _switch_primary(self, stalled_server_ids: set[object]) -> None:
        """Move to another host that accepts writes, if there is one."""
        for host in reversed(self.hosts):  # the stalled host is usually first, and costs a connect_timeout
            try:
                with psycopg.connect(**{**host, "target_session_attrs": "read-write"}, autocommit=True) as probe:
                    ((server_id,),) = probe.execute(_READ_SERVER_ID).fetchall()
            except psycopg.Error:
                continue
            if server_id not in stalled_server_ids:
                log.warning("The primary is not responding: switching to %s, which accepts writes", host.get("host"))
                self.hosts = sorted(self.hosts, key=lambda other: other is not host)
                for connection in self._list_connections():
                    if connection.server_id != server_id:
                        connection.abort()
                return

    def close(self) -> None:
        self.closed.set()
        self._pool.close()

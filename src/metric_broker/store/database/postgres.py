"""The shared database: the same tables in PostgreSQL, which provides ordering, replication and failover."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psycopg

from metric_broker.model.errors import BadRequestError, BrokerError, OutcomeUnknownError, UnavailableError
from metric_broker.store.database import schema
from metric_broker.store.database.interface import Row, Transaction
from metric_broker.store.database.postgres_pool import DriverError, PostgresPool, read_format_version
from metric_broker.store.database.postgres_url import APPLICATION_NAME, APPLICATION_NAME_PREFIX, parse_url

log = logging.getLogger(__name__)

_SCHEMA_LOCK_ID = 0x6D657472
_OLDER_NODE_POLL_SECONDS = 0.2
_FIND_OLDER_SESSION = f"""
SELECT 1 FROM pg_stat_activity WHERE datname = current_database()
AND starts_with(application_name, '{APPLICATION_NAME_PREFIX}') AND application_name <> '{APPLICATION_NAME}' LIMIT 1"""


class PooledDatabase:
    """A `Database` on a pool that other instances may share."""

    is_remote = True

    def __init__(self, pool: PostgresPool) -> None:
        self.pool = pool

    def query(self, sql: str, *parameters: object) -> list[Row]:
        with self.pool.acquire_connection(sql, *parameters) as (_, rows):
            return rows

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        with self.pool.acquire_connection("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY") as (connection, _):
            yield connection
            connection.commit_transaction()  # a rollback would make the driver discard its prepared statements

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        with self.pool.acquire_connection("BEGIN") as (connection, _):
            yield connection
            try:
                connection.commit_transaction()
            except BrokerError:
                raise OutcomeUnknownError("The database did not confirm a commit, which may have succeeded") from None

    def reclaim_space(self) -> None:
        """Do nothing: autovacuum makes the space reusable."""

    def read_change_stamp(self) -> int:
        return 0

    def advance_change_stamp(self) -> None:
        """Do nothing: a node checks its Domain's version for every request."""

    def close(self) -> None:
        self.pool.close()


class PostgresDatabase(PooledDatabase):
    format_version = schema.FORMAT_VERSION

    def __init__(self, url: str) -> None:
        """Connect, and create or upgrade the schema. An upgrade waits until no node of an older format is connected."""
        super().__init__(PostgresPool(parse_url(url)))
        try:
            if not self._try_upgrade_schema():
                log.warning("The database needs an upgrade: waiting until all nodes of the older release have stopped")
                while not self._try_upgrade_schema():
                    time.sleep(_OLDER_NODE_POLL_SECONDS)
        except BaseException as error:
            self.close()
            if isinstance(error, DriverError):  # only the operator sees this
                raise UnavailableError(f"The database failed: {error.driver_message}") from None
            raise

    def _try_upgrade_schema(self) -> bool:
        """Return whether the schema is now in the current format."""
        with self.write() as transaction:
            transaction.query("SELECT pg_advisory_xact_lock(?)", _SCHEMA_LOCK_ID)
            version = read_format_version(transaction)
            schema.reject_newer_format(version, "The database")
            if version < schema.FORMAT_VERSION:
                if version and transaction.query(_FIND_OLDER_SESSION):
                    return False
                schema.upgrade_schema(transaction, schema.POSTGRES, version)
        return True

    def require_synchronous_failover(self) -> None:
        """Raise `BadRequestError` if the URL names several hosts and commits wait for no standby."""
        if len(self.pool.hosts) > 1 and self.query("SELECT current_setting('synchronous_standby_names')") == [("",)]:
            raise BadRequestError(
                f"--database names {len(self.pool.hosts)} hosts, but the primary has no synchronous standby, so a "
                "failover would lose acked points: set synchronous_standby_names, or pass --allow-async-failover"
            )

    def listen(self, channel: str, on_notification: Callable[[str], None]) -> None:
        """Call `on_notification` with each payload from a new thread until `close`. An outage loses notifications."""

        def receive_notifications() -> None:
            while not self.pool.closed.is_set():
                try:
                    with self.pool.open_connection() as connection:
                        connection.query(f"LISTEN {channel}")
                        while not self.pool.closed.is_set():
                            for notification in connection.notifies(timeout=1):
                                on_notification(notification.payload)
                except BrokerError, psycopg.Error:
                    self.pool.closed.wait(1)

        threading.Thread(target=receive_notifications, name="listen", daemon=True).start()

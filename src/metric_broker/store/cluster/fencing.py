"""Makes a write of maintenance fail unless its node still holds the lease, on the database that it has read from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from metric_broker.model.errors import UnavailableError
from metric_broker.store.database.interface import Transaction
from metric_broker.store.database.postgres import PooledDatabase
from metric_broker.store.database.postgres_pool import PostgresPool

INCARNATION = """concat_ws(
    '/', extract(epoch FROM pg_postmaster_start_time()), pg_relation_filenode('domains'),
    (SELECT oid FROM pg_database WHERE datname = current_database())
)"""
"""An SQL expression that changes whenever commits may have been lost.

A promotion or a physical restore means another server process. A logical restore replaces the table or the database.
"""
_LOCK_LEASE = f"SELECT 1 FROM leases WHERE domain = ? AND node = ? AND epoch = ? AND {INCARNATION} = ? FOR UPDATE"


class FencingToken(NamedTuple):
    domain_id: int
    node_id: str
    epoch: int
    incarnation: str


class FencedDatabase(PooledDatabase):
    def __init__(self, pool: PostgresPool, token: FencingToken | None = None) -> None:
        super().__init__(pool)
        self.token = token

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        with super().write() as transaction:
            if not (self.token and transaction.query(_LOCK_LEASE, *self.token)):
                raise UnavailableError("Another node has taken over the Domain's maintenance")
            yield transaction

    def check_lease(self) -> None:
        """Raise `UnavailableError` unless `token` is valid. It also waits for all earlier fenced writes to end."""
        with self.write():
            pass

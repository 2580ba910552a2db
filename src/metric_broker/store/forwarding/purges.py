"""Remembers what a centre has purged from forwarded addresses, so that history that is sent again stays deleted."""

import secrets
from collections.abc import Sequence
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.store.database.interface import Transaction, build_placeholders, insert_rows
from metric_broker.store.deletions import Purge
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.forwarding.routes import get_route_index


class PurgeMarker:
    """Records the x range of one purge on each forwarded address."""

    def __init__(self, domain_store: DomainStore, purge: Purge) -> None:
        self._domain_store, self._purge, self._id = domain_store, purge, secrets.randbits(63)
        self.has_rows = False

    def write_rows(self, transaction: Transaction) -> None:
        """Call in the transaction that appends the purge."""
        domain, purge = self._domain_store.domain, self._purge
        addresses = get_route_index(domain).list_between(purge.first_address, purge.last_address)
        if len(addresses):
            # A range ends at the series' last point, so that an open one does not cover points that are yet to come.
            stats = self._domain_store.reader.list_series(addresses)
            rows = [
                (domain.id, address, self._id, purge.first_x, min(purge.last_x, last_x))
                for address, last_x in zip(stats["address"].tolist(), stats["last_x"].tolist(), strict=True)
                if last_x >= purge.first_x
            ]
            insert_rows(transaction, "forward_purges", rows)
            self.has_rows = bool(rows)

    def finish(self, *, was_executed: bool) -> None:
        """Delete the older rows that the purge covers, or its own rows if it was rejected. This blocks."""
        own_rows = "purge_id = ?"
        covered_rows = (
            "EXISTS (SELECT 1 FROM forward_purges AS newer WHERE newer.domain = forward_purges.domain"
            " AND newer.address = forward_purges.address AND newer.purge_id = ?"
            " AND newer.purge_id <> forward_purges.purge_id"
            " AND newer.first_x <= forward_purges.first_x AND newer.last_x >= forward_purges.last_x)"
        )
        with self._domain_store.database.write() as transaction:
            transaction.query(
                "DELETE FROM forward_purges WHERE domain = ? AND address BETWEEN ? AND ?"
                f" AND {covered_rows if was_executed else own_rows}",
                *(self._domain_store.domain.id, self._purge.first_address, self._purge.last_address, self._id),
            )


def find_purged_points(
    source: Transaction, domain_id: int, addresses: Ints, offsets: Ints, x: Ints
) -> NDArray[np.bool_]:
    """Return a mask over `x`, in which `offsets` delimits the ascending x of each of the sorted `addresses`."""
    is_purged = np.zeros(len(x), np.bool_)
    sql = "SELECT address, first_x, last_x FROM forward_purges WHERE domain = ? AND address BETWEEN ? AND ?"
    for address, first_x, last_x in source.query(sql, domain_id, addresses.item(0), addresses.item(-1)):
        if addresses[index := addresses.searchsorted(address)] == address:
            series = slice(offsets[index], offsets[index + 1])
            is_purged[series][x[series].searchsorted(first_x) : x[series].searchsorted(last_x, "right")] = True
    return is_purged


def delete_purges(transaction: Transaction, domain_id: int, addresses: Sequence[int]) -> None:
    """Call when `addresses` get a new origin."""
    for batch in batched(addresses, 1000, strict=False):
        sql = f"DELETE FROM forward_purges WHERE domain = ? AND address IN {build_placeholders(len(batch))}"
        transaction.query(sql, domain_id, *batch)

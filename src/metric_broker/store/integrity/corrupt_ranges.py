"""The ranges in which points were lost to corruption. Reading one fails, until it is purged or its loss accepted."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import format_address
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.errors import CorruptionError
from metric_broker.model.numbers import decode_float_x
from metric_broker.model.times import format_time
from metric_broker.store.database.interface import Database, Transaction, insert_rows
from metric_broker.store.deletions import Purge


class Extent(NamedTuple):
    """The bounding box of some points, with all its ends included."""

    first_address: int
    last_address: int
    first_x: int
    last_x: int

    def covers(self, addresses: Ints) -> NDArray[np.bool_]:
        return (addresses >= self.first_address) & (addresses <= self.last_address)

    def is_within(self, purge: Purge) -> bool:
        in_addresses = purge.first_address <= self.first_address and self.last_address <= purge.last_address
        return in_addresses and purge.first_x <= self.first_x and self.last_x <= purge.last_x

    def build_corruption_error(self, *, is_purgeable: bool = False) -> CorruptionError:
        series = " to ".join(map(format_address, sorted({self.first_address, self.last_address})))
        if get_dtype(self.first_address).x.is_time:
            first, last = format_time(max(self.first_x, 0)), format_time(max(self.last_x, 0))
        else:
            first, last = decode_float_x(np.array([self.first_x, self.last_x])).tolist()
        hint = "purge that range" if is_purgeable else "accept the loss with `metric-broker verify --accept-loss`"
        return CorruptionError(
            f"Points of {series} from {first} up to and including {last} are corrupt on disk: "
            f"restore a backup, or {hint}"
        )


class CorruptRanges:
    """Tracks the corrupt address and x ranges of one Domain."""

    def __init__(self, database: Database, domain_id: int) -> None:
        self._database, self._domain_id = database, domain_id
        self._lock = threading.Lock()
        self.stored: list[Extent] = []
        self.unsealed: dict[int, Extent] = {}
        """Of corrupt journal records, by position. The next job stores them."""

    def list_extents(self) -> list[Extent]:
        # In this order, so that one which is being sealed shows twice rather than not at all.
        return list(dict.fromkeys([*self.unsealed.values(), *self.stored]))

    def reload(self) -> None:
        with self._lock:
            self.stored = load_corrupt_ranges(self._database, self._domain_id)

    def insert(self, transaction: Transaction, blobs: dict[Extent, bytes]) -> None:
        """Store extents with the corrupt blobs that had their points. Call `add_stored` after the commit."""
        rows = [(self._domain_id, *extent, blob) for extent, blob in blobs.items()]
        insert_rows(transaction, "losses", rows, "ON CONFLICT DO NOTHING")

    def add_stored(self, extents: Iterable[Extent]) -> None:
        with self._lock:
            self.stored = [*self.stored, *extents]

    def seal(self, last_position: int) -> None:
        if extents := [extent for position, extent in self.unsealed.items() if position <= last_position]:
            with self._database.write() as transaction:
                self.insert(transaction, dict.fromkeys(extents, b""))
            self.add_stored(extents)

    def drop_unsealed(self, last_position: int) -> None:
        self.unsealed = {position: extent for position, extent in self.unsealed.items() if position > last_position}

    def drop_unsealed_covered(self, purge: Purge) -> None:
        self.unsealed = {position: extent for position, extent in self.unsealed.items() if not extent.is_within(purge)}

    def delete_covered(self, purge: Purge) -> None:
        if covered := [extent for extent in self.stored if extent.is_within(purge)]:
            sql = f"DELETE FROM losses WHERE domain = ? AND {' AND '.join(f'{name} = ?' for name in Extent._fields)}"
            with self._database.write() as transaction:
                for extent in covered:
                    transaction.query(sql, self._domain_id, *extent)
            self.reload()


def load_corrupt_ranges(database: Database, domain_id: int) -> list[Extent]:
    sql = f"SELECT {', '.join(Extent._fields)} FROM losses WHERE domain = ?"
    return list(map(Extent._make, database.query(sql, domain_id)))

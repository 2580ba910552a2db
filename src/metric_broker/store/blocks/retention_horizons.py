"""For each Group, the latest time of which retention has deleted a point. Rollups before it cannot be recomputed."""

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import MAX_GROUP, get_group
from metric_broker.model.dtypes import CTS, get_x_digit
from metric_broker.store.database.interface import Database, Transaction, insert_rows

NO_HORIZON = -1


def read_horizons(source: Transaction, domain_id: int) -> Ints:
    """Return the horizon of every Group, or `NO_HORIZON`."""
    horizons = np.full(MAX_GROUP + 1, NO_HORIZON)
    for group, last_x in source.query(
        "SELECT group_number, last_x FROM retention_horizons WHERE domain = ?", domain_id
    ):
        horizons[group] = last_x
    return horizons


class HorizonWriter:
    def __init__(self, database: Database, domain_id: int, max_x: int) -> None:
        """Points after `max_x` move no horizon: no step has read them, and they would freeze every step until then."""
        self._database, self._domain_id, self.max_x = database, domain_id, max_x
        self._horizons = read_horizons(database, domain_id)

    def record_points(self, addresses: Ints, x: Ints) -> None:
        """Call before deleting these points, so that a crash leaves no horizon too early."""
        groups = get_group(addresses)
        if not (is_later := (x > self._horizons[groups]) & (x <= self.max_x) & (get_x_digit(addresses) <= CTS)).any():
            return
        np.maximum.at(self._horizons, groups[is_later], x[is_later])
        rows = [(self._domain_id, group, self._horizons.item(group)) for group in np.unique(groups[is_later]).tolist()]
        on_conflict = "ON CONFLICT (domain, group_number) DO UPDATE SET last_x = excluded.last_x"
        with self._database.write() as transaction:
            insert_rows(transaction, "retention_horizons", rows, on_conflict)

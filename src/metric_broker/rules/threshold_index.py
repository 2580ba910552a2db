"""Finds, without Python per point, the few points that could change an alert of any threshold rule."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.kernels.hash_table import NOT_FOUND, IntTable
from metric_broker.query.promql.source import SelectedSeries
from metric_broker.rules.definitions import Threshold
from metric_broker.rules.rule_run import RuleRun


class Watch(NamedTuple):
    """The rules that have the same selector and permissions, with their series."""

    selected: SelectedSeries
    checks: list[tuple[RuleRun, Threshold]]


class ThresholdIndex:
    """Each series has a closed interval of values in which no rule's condition holds, but for one excepted value."""

    def __init__(self, watches: list[Watch], known_addresses: Ints) -> None:
        """`known_addresses` are sorted, hold the series of `watches`, and were listed before those were resolved."""
        self._watches, self._table = watches, IntTable()
        # In address order, so that a fleet's points, which tend to come in that order, read the arrays sequentially.
        self._table.insert(known_addresses)
        slots_by_watch = [self._table.find(watch.selected.addresses) for watch in watches]
        self._min_values, self._max_values = np.full(self._table.count, -math.inf), np.full(self._table.count, math.inf)
        self._excepted_values = np.full(self._table.count, math.nan)
        self._has_alert = np.zeros(self._table.count, np.bool_)
        for watch, slots in zip(watches, slots_by_watch, strict=True):
            self._restrict_values(slots, [threshold for _, threshold in watch.checks])
            for run, _ in watch.checks:
                self.mark_alerts(run)
        pair_slots = np.concatenate([np.zeros(0, np.int64), *slots_by_watch])
        self._pair_order = pair_slots.argsort(kind="stable")
        self._pair_offsets = np.append(0, np.bincount(pair_slots, minlength=self._table.count).cumsum())
        self._watch_offsets = np.cumsum([0, *map(len, slots_by_watch)])

    def _restrict_values(self, slots: Ints, thresholds: list[Threshold]) -> None:
        min_value, max_value = -math.inf, math.inf
        for _, operator, value in thresholds:
            if operator == "==":
                excepted = self._excepted_values[slots]
                self._max_values[slots[~np.isnan(excepted) & (excepted != value)]] = -math.inf
                self._excepted_values[slots] = value
            if operator in (">", ">=", "!="):
                max_value = min(max_value, math.nextafter(value, -math.inf) if operator == ">=" else value)
            if operator in ("<", "<=", "!="):
                min_value = max(min_value, math.nextafter(value, math.inf) if operator == "<=" else value)
        self._min_values[slots] = np.maximum(self._min_values[slots], min_value)
        self._max_values[slots] = np.minimum(self._max_values[slots], max_value)

    def mark_alerts(self, run: RuleRun) -> None:
        """Have every point of the series with an alert of `run` checked, since any may resolve it."""
        slots = self._table.find(np.fromiter(run.alert_ids_by_address, np.int64))
        self._has_alert[slots[slots != NOT_FOUND]] = True

    def find_slots(self, addresses: Ints) -> Ints | None:
        """Return None if a series is new, and the index must be built again."""
        slots = self._table.find(addresses)
        return None if (slots == NOT_FOUND).any() else slots

    def find_candidates(self, slots: Ints, values: Floats) -> Ints:
        """Return the indexes of all points of the series that have an alert, or a point that may cause one."""
        is_outside = (values < self._min_values[slots]) | (values > self._max_values[slots])
        self._has_alert[slots[is_outside | (values == self._excepted_values[slots])]] = True
        return self._has_alert[slots].nonzero()[0]

    def expand_candidates(self, slots: Ints) -> Iterator[tuple[int, Watch, int]]:
        """Yield an index into `slots`, a watch that selects that series, and its row there; in the order of `slots`."""
        counts = self._pair_offsets[slots + 1] - self._pair_offsets[slots]
        indexes = np.arange(len(slots)).repeat(counts)
        first_pairs = self._pair_offsets[slots] - (counts.cumsum() - counts)
        pairs = self._pair_order[first_pairs[indexes] + np.arange(len(indexes))]
        watch_indexes = self._watch_offsets.searchsorted(pairs, "right") - 1
        rows = pairs - self._watch_offsets[watch_indexes]
        return zip(indexes.tolist(), map(self._watches.__getitem__, watch_indexes.tolist()), rows.tolist(), strict=True)

    def update_alert_flags(self, slots: Ints, alerting_addresses: set[int]) -> None:
        """Of the series in `slots`, only `alerting_addresses` still have an alert."""
        self._has_alert[slots] = False
        self._has_alert[self._table.find(np.fromiter(alerting_addresses, np.int64))] = True

"""Tests on a sample of rows for whether a column separates the readings of several sensors.

A column is passed as an integer code for each row. The tests look within the sensors that are already identified.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from metric_broker.tabular.cells import Ints

type Floats = NDArray[np.float64]

_MIN_STEP_COUNT = 4
_MAX_ORDERED_SENSORS = 12
"""If the mean of a reading rises or falls steadily over more values of a column, that column is a measurement."""


def combine_codes(first: Ints, second: Ints) -> Ints:
    """Return a dense code for each distinct pair."""
    return np.unique(first * (second.max(initial=0) + 1) + second, return_inverse=True)[1]


def _find_successors(groups: Ints) -> tuple[Ints, Ints]:
    """Return the index of each row that has a successor in its group, and that successor's index."""
    order = np.argsort(groups, kind="stable")
    is_same_group = groups[order[1:]] == groups[order[:-1]]
    return order[:-1][is_same_group], order[1:][is_same_group]


class RowPatterns:
    def __init__(self, x: Ints) -> None:
        self._x = x
        self._x_codes = np.unique(x, return_inverse=True)[1]
        self._sensors = np.zeros(len(x), np.int64)
        self._update()

    def add_sensor_column(self, codes: Ints) -> None:
        self._sensors = combine_codes(self._sensors, codes)
        self._update()

    def _update(self) -> None:
        self._previous, self._next = _find_successors(self._sensors)
        self.duplicate_count = self.count_duplicates(np.zeros(len(self._x), np.int64))

    def count_duplicates(self, codes: Ints) -> int:
        """Return the number of rows whose x would repeat if the column identified sensors too."""
        groups = combine_codes(self._sensors, codes)
        return len(self._x) - int(combine_codes(groups, self._x_codes).max(initial=-1)) - 1

    def compute_change_rate(self, codes: Ints) -> float:
        """Return the share of a sensor's consecutive rows between which the column changes."""
        return float((codes[self._previous] != codes[self._next]).sum() / max(len(self._next), 1))

    def can_resolve_duplicates(self, codes: Ints, min_share: float) -> bool:
        """Whether many rows repeat an x, and the column tells at least `min_share` of those apart."""
        if 10 * self.duplicate_count < len(self._x):
            return False
        return self.count_duplicates(codes) <= (1 - min_share) * self.duplicate_count

    def is_stacked(self, codes: Ints) -> bool:
        """Whether x starts again where the column changes, and only there."""
        steps = np.sign(self._x[self._next] - self._x[self._previous])
        is_change = codes[self._previous] != codes[self._next]
        direction = np.sign(steps[~is_change].sum())
        is_reversal = steps * direction < 0
        return bool(2 * (is_reversal & is_change).sum() > max(is_change.sum(), is_reversal.sum()))

    def is_cyclic(self, codes: Ints) -> bool:
        """Whether the column repeats its values in turn, as a logger that polls its sensors does."""
        ordered, period = codes[self._next], len(np.unique(codes))
        if 2 * period > len(codes) or self.compute_change_rate(codes) < 0.8:
            return False
        return len(ordered) > period and bool((ordered[period:] == ordered[:-period]).mean() >= 0.8)

    def is_smoother_when_split(self, codes: Ints, readings: Iterable[Floats]) -> bool:
        """Whether the column alternates, and some readings are much smoother when it splits them."""
        if self.compute_change_rate(codes) < 1 / 3:
            return False
        previous, following = _find_successors(combine_codes(self._sensors, codes))
        for values in readings:
            split_step = _compute_mean_step(values, previous, following)
            # A step of zero is the same quantity in another unit, or a reading that a state switches.
            if 0 < 4 * split_step < _compute_mean_step(values, self._previous, self._next):
                return True
        return False

    def is_interleaved(self, numbers: Floats, readings: Iterable[Floats]) -> bool:
        """Whether a column of numbers alternates between separate signals, in any order.

        Readings that depend on an ordinary measurement are smoother when it splits them too. Unlike an identifier, it
        moves to nearby values, scales a reading over many values, or switches a reading off at zero.
        """
        distinct, codes = np.unique(numbers, return_inverse=True)
        change_rate, is_regular = self.compute_change_rate(codes), self.has_regular_x()
        # Long runs are a state or a setpoint, unless several senders report in bursts.
        if change_rate < 1 / 4 and (is_regular or distinct[0] <= 0 or change_rate * len(codes) < 2 * len(distinct)):
            return False
        previous, following = _find_successors(combine_codes(self._sensors, codes))
        if len(previous) < _MIN_STEP_COUNT or self._moves_to_nearby_values(codes, len(distinct)):
            return False
        # The fewer the steps, the greater the ratio that chance produces.
        min_ratio, counts = 1.25 + 20 / len(previous), np.bincount(codes)
        is_balanced = len(distinct) <= _MAX_ORDERED_SENSORS and counts.std() < counts.mean() ** 0.5 + counts.mean() / 6
        for reading in readings:
            values = reading / (np.abs(reading[np.isfinite(reading)]).max(initial=0) or 1)  # So that no sum overflows.
            split_step = _compute_mean_step(values, previous, following)
            step = _compute_mean_step(values, self._previous, self._next)
            if not 0 < min_ratio * split_step < step:
                continue
            means = _compute_group_means(values, codes)
            if distinct[0] == 0 and 10 * abs(means[0]) < np.abs(means).max():
                continue
            drifts_apart = min_ratio * split_step < _compute_mean_step(
                values - means[codes], self._previous, self._next
            )
            if drifts_apart or _compute_correlation(codes, means[codes]) < 0.9:
                return True
            # The reading rises or falls with the column, as it may with a few sensors by chance.
            if len(distinct) <= 3 and not is_regular:
                return True
            if 4 * split_step < step and (is_balanced or len(distinct) <= 3):
                return True
        return False

    def _moves_to_nearby_values(self, ranks: Ints, value_count: int) -> bool:
        """Whether the changes of a column are much smaller than those between its rows in a random order."""
        steps = np.abs(ranks[self._next] - ranks[self._previous])
        shares = np.bincount(ranks) / len(ranks)
        cumulative = shares.cumsum()
        random_step = 2 * (cumulative * (1 - cumulative)).sum() / (1 - (shares**2).sum())
        # Polling in ascending order also has small steps, but only forwards.
        is_polled = (ranks[self._next] > ranks[self._previous]).mean() > 0.6
        return bool(value_count > 3 and not is_polled and steps[steps > 0].mean() < 0.75 * random_step)

    def has_regular_x(self) -> bool:
        """Whether each sensor's rows are evenly spaced, as one logger's are."""
        steps = self._x[self._next] - self._x[self._previous]
        median = np.median(steps) if len(steps) else 0
        return bool(median and (np.abs(steps - median) <= abs(median) / 10).mean() >= 0.9)


def _compute_group_means(values: Floats, codes: Ints) -> Floats:
    """Return the mean for each code. A code without values gets the overall mean."""
    is_finite = np.isfinite(values)
    counts, sums = (np.bincount(codes[is_finite], weights, codes.max() + 1) for weights in (None, values[is_finite]))
    return np.where(counts, sums / np.maximum(counts, 1), values[is_finite].mean())


def _compute_correlation(ranks: Ints, values: Floats) -> float:
    """Return the absolute value of Pearson's coefficient."""
    return abs(float(np.corrcoef(ranks, values)[0, 1])) if values.std() else 0


def _compute_mean_step(values: Floats, previous: Ints, following: Ints) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        steps = np.abs(values[following] - values[previous])
        steps = steps[np.isfinite(steps)]
        return float(steps.mean()) if len(steps) else 0

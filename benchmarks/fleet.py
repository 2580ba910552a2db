"""A fleet of sensors that are independent of each other, as real ones are."""

import numpy as np

from benchmarks.points import MILLISECOND, START, Points, make_series_addresses
from metric_broker.model.times import SECOND

MAX_JITTER_MS = 20


def generate_fleet(series_count: int, round_count: int, step: int = 5 * SECOND) -> Points:
    """Return random walks, each with its own level, decimals and phase, and with milliseconds of jitter.

    The points come a round at a time. Those of round i lie strictly between `START + i * step` and the next step.
    """
    random = np.random.default_rng(series_count)
    scales = 10.0 ** random.integers(0, 4, series_count)
    y = random.normal(0, 5, (round_count, series_count))
    y[0] = 10 ** random.uniform(2, 5, series_count)
    y = np.cumsum(y, axis=0, out=y).round(out=y) / scales
    x = random.integers(-MAX_JITTER_MS, MAX_JITTER_MS + 1, (round_count, series_count))
    x += random.integers(2 * MAX_JITTER_MS, step // MILLISECOND - 2 * MAX_JITTER_MS, series_count)
    x *= MILLISECOND
    x += START + np.arange(round_count)[:, None] * step
    return Points(np.tile(make_series_addresses(series_count), round_count), x.ravel(), y.ravel())

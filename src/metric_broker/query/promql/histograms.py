"""`histogram_quantile` and `histogram_fraction` on classic histograms: cumulative series with a label `le`."""

import math
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.query.promql.aggregations import GroupedSamples
from metric_broker.query.promql.label_table import LabelTable
from metric_broker.query.promql.vector import Mask, Vector

_ROUNDING_TOLERANCE = 1e-12
"""Prometheus takes a smaller relative difference between two buckets for a rounding error."""


class _Histograms(NamedTuple):
    """One histogram for each step and label set that has buckets. Histogram i has buckets `firsts[i]` to `lasts[i]`."""

    bounds: Floats
    counts: Floats
    firsts: Ints
    lasts: Ints
    labels: LabelTable
    is_present: Mask
    """Of shape (steps, label sets); its true elements are the histograms, in order."""

    def expand_parameter(self, parameter: Floats) -> Floats:
        """Return a scalar argument's value for each histogram."""
        return parameter[self.is_present.nonzero()[0]]

    def count_buckets_below(self, column: Floats, thresholds: Floats) -> Ints:
        """Return how many of each histogram's buckets have a value of `column` below its threshold."""
        totals = np.append(0, (column < thresholds.repeat(self.lasts - self.firsts + 1)).cumsum())
        counts: Ints = totals[self.lasts + 1] - totals[self.firsts]
        return counts

    def build_vector(self, results: Floats) -> Vector:
        values = np.zeros(self.is_present.shape)
        values[self.is_present] = results
        return Vector(self.labels, values.T.copy(), self.is_present.T.copy()).drop_metric_name()

    def has_no_total(self) -> Mask:
        is_unusable: Mask = (self.bounds[self.lasts] != math.inf) | (self.counts[self.lasts] == 0)
        return is_unusable


def compute_histogram_quantile(quantile: Floats, vector: Vector) -> Vector:
    histograms = _collect_histograms(vector)
    bounds, counts, firsts, lasts = histograms[:4]
    _make_monotonic(counts, firsts, lasts)
    quantile = histograms.expand_parameter(quantile)
    ranks = quantile * counts[lasts]
    buckets = np.minimum(firsts + histograms.count_buckets_below(counts, ranks), lasts)
    is_first = buckets == firsts
    lower_bounds, lower_counts = (np.where(is_first, 0, column[buckets - 1]) for column in (bounds, counts))
    fractions = (ranks - lower_counts) / (counts[buckets] - lower_counts)
    results = np.select(
        [
            ~((quantile >= 0) & (quantile <= 1)),
            histograms.has_no_total() | (firsts == lasts),
            (buckets == lasts) | np.isnan(ranks),
            is_first & (bounds[buckets] <= 0),
        ],
        [quantile * math.inf, math.nan, bounds[lasts - 1], bounds[buckets]],
        lower_bounds + (bounds[buckets] - lower_bounds) * fractions,
    )
    return histograms.build_vector(results)


def compute_histogram_fraction(lower: Floats, upper: Floats, vector: Vector) -> Vector:
    histograms = _collect_histograms(vector)
    lower, upper = histograms.expand_parameter(lower), histograms.expand_parameter(upper)
    totals = histograms.counts[histograms.lasts]
    lower_ranks, upper_ranks = (np.minimum(_estimate_rank(histograms, bound), totals) for bound in (lower, upper))
    is_undefined = histograms.has_no_total() | np.isnan(lower) | np.isnan(upper)
    results = np.select([is_undefined, lower >= upper], [math.nan, 0.0], (upper_ranks - lower_ranks) / totals)
    return histograms.build_vector(results)


def _estimate_rank(histograms: _Histograms, values: Floats) -> Floats:
    """Return the number of observations up to each of `values`, interpolated within its bucket."""
    bounds, counts, firsts, lasts = histograms[:4]
    buckets = np.minimum(firsts + histograms.count_buckets_below(bounds, values), lasts)
    is_first = buckets == firsts
    lower_bounds = np.where(is_first, np.where(bounds[firsts] > 0, 0, -math.inf), bounds[buckets - 1])
    lower_counts = np.where(is_first, 0, counts[buckets - 1])
    ranks: Floats = np.select(
        [values <= lower_bounds, (values == bounds[buckets]) | (lower_bounds == -math.inf)],
        [lower_counts, counts[buckets]],
        lower_counts + (counts[buckets] - lower_counts) * (values - lower_bounds) / (bounds[buckets] - lower_bounds),
    )
    return ranks


def _collect_histograms(vector: Vector) -> _Histograms:
    """Sort the buckets by bound, add up those with equal bounds, and leave out series whose `le` is no number."""
    texts, text_indexes = vector.labels.factorize_column("le")
    row_bounds = np.array([_parse_bound(text) for text in texts])[text_indexes]
    rows = (~np.isnan(row_bounds)).nonzero()[0]
    vector, row_bounds = vector.take(rows), row_bounds[rows]
    labels = vector.labels.drop_columns("le")
    groups = labels.group_rows()
    samples = GroupedSamples(vector, groups, np.lexsort((row_bounds, groups.ids)))
    bounds = samples.flatten_matrix(np.broadcast_to(row_bounds[:, None], vector.values.shape))
    is_present = samples.counts > 0
    is_new_bucket = np.ones(len(bounds), np.bool_)
    is_new_bucket[1:] = bounds[1:] != bounds[:-1]
    is_new_bucket[samples.slices.lows[is_present]] = True
    bucket_ids = is_new_bucket.cumsum() - 1
    return _Histograms(
        bounds[is_new_bucket],
        np.add.reduceat(samples.slices.y, is_new_bucket.nonzero()[0]),
        bucket_ids[samples.slices.lows[is_present]],
        bucket_ids[samples.slices.highs[is_present] - 1],
        labels.take(groups.first_rows),
        is_present,
    )


def _parse_bound(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _make_monotonic(counts: Floats, firsts: Ints, lasts: Ints) -> None:
    """In place, replace each count that is below its predecessor, or equal but for rounding, with that predecessor."""
    buckets = firsts
    while (has_next := buckets < lasts).any():
        buckets, lasts = buckets[has_next] + 1, lasts[has_next]
        previous, current = counts[buckets - 1], counts[buckets]
        is_replaced = current - previous < _ROUNDING_TOLERANCE * (abs(current) + abs(previous))
        counts[buckets] = np.where(is_replaced & np.isfinite(current), previous, current)

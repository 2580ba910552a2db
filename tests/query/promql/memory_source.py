"""A query context over series in memory. Unlike a store it holds NaN and infinities, and splits batches at random."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from metric_broker.model.addresses import FULL_RANGE, Selection, make_address
from metric_broker.model.dtypes import FLOAT
from metric_broker.query.promql.parser import parse_expression
from metric_broker.query.promql.queries import run_instant_query, run_range_query
from metric_broker.store.batch import PointBatch
from metric_broker.store.metadata.documents import TagSettings
from metric_broker.store.metadata.tag_table import TagTable
from metric_broker.store.summary import SUMMARY, summarize_runs

MILLISECOND = 10**6


class MemoryContext:
    readable_groups = FULL_RANGE

    def __init__(self, rng=None):
        """With `rng`, reads split series over batches and replace points with summaries wherever a reader may."""
        self.domain = SimpleNamespace(tags=TagTable())
        self.domain_store = SimpleNamespace(reader=self)
        self._rng, self._addresses, self._points = rng, {}, {}

    def add_samples(self, labels, samples, max_gap=None):
        """`samples` maps milliseconds to values."""
        address = self._addresses.setdefault(frozenset(labels.items()), make_address(len(self._addresses), 0x4F00))
        own_labels = {name: value for name, value in labels.items() if name != "__name__"}
        settings = TagSettings(metric=labels.get("__name__"), labels=own_labels, max_gap=max_gap)
        self.domain.tags.update(np.array([address]), [settings])
        self._points.setdefault(address, {}).update(samples)

    def query_instant(self, query, time_ms):
        return list_series(run_instant_query(self, parse_expression(query), time_ms))

    def query_range(self, query, times_ms):
        return list_series(run_range_query(self, parse_expression(query), np.array(times_ms), times_ms[-1]))

    def check_cancelled(self):
        pass

    def find_addresses(self, series):
        addresses = np.array(sorted(self._points), np.int64)
        return addresses[series.mask(addresses) if isinstance(series, Selection) else np.isin(addresses, series)]

    def estimate_point_count(self, addresses, first_x, last_x):
        return self._rng.choice([0, 10**12]) if self._rng else 0

    def read(self, addresses, first_x, last_x, edges=None, before=0):
        complete = []
        for index, address in enumerate(addresses.tolist()):
            x, y = self._select_points(address, first_x, last_x, before)
            inside = x[x >= first_x][:-1].tolist()
            splits = (
                sorted(self._rng.sample(inside, min(len(inside), self._rng.choice([0, 0, 1, 9])))) if self._rng else []
            )
            if not splits:
                complete.append((x, y))
                continue
            if complete:
                yield self._build_batch(addresses, index - len(complete), complete, first_x, last_x, edges)
                complete = []
            for low, high in pairwise([None, *splits, last_x]):
                part = (x <= high) & (low is None or x > low)
                batch_first_x = first_x if low is None else low + 1
                batch = self._build_batch(addresses, index, [(x[part], y[part])], batch_first_x, high, edges)
                yield batch._replace(is_partial=high != last_x)
        if complete:
            yield self._build_batch(addresses, len(addresses) - len(complete), complete, first_x, last_x, edges)

    def _select_points(self, address, first_x, last_x, before):
        times = sorted(self._points[address])
        x = np.array(times, np.int64) * MILLISECOND
        y = np.array([self._points[address][time] for time in times], np.float64).view(np.int64)
        selected = slice(max(x.searchsorted(first_x) - before, 0), x.searchsorted(last_x, "right"))
        return x[selected], y[selected]

    def _build_batch(self, addresses, start_index, series, first_x, last_x, edges):
        x, y, summaries = zip(*(self._summarize_points(*points, first_x, edges) for points in series), strict=True)
        return PointBatch(
            addresses[start_index : start_index + len(series)],
            start_index,
            np.cumsum([0, *map(len, x)]),
            np.concatenate(x),
            np.concatenate(y),
            np.cumsum([0, *map(len, summaries)]),
            np.concatenate(summaries),
            first_x,
            last_x,
            is_partial=False,
        )

    def _summarize_points(self, x, y, first_x, edges):
        is_kept, summaries = np.ones(len(x), bool), [np.zeros(0, SUMMARY)]
        for start in range(0, len(x), 3) if self._rng and edges is not None else ():
            run = slice(start, start + 3)
            is_uncut = len(set(edges.searchsorted(x[run], "right"))) == 1
            if is_uncut and x[start] >= first_x and self._rng.random() < 0.7:
                is_kept[run] = False
                summaries.append(summarize_runs(x[run].copy(), y[run].copy(), np.zeros(1, np.int64), FLOAT))
        return x[is_kept], y[is_kept], np.concatenate(summaries)


def list_series(result):
    """Return a `SeriesResult` as a list of (labels, {milliseconds: value})."""
    times, values = result.times_ms[result.time_indexes].tolist(), result.values.tolist()
    spans = pairwise(result.offsets.tolist())
    return [
        (labels, dict(zip(times[start:stop], values[start:stop], strict=True)))
        for labels, (start, stop) in zip(result.labels.list_label_sets(), spans, strict=True)
    ]

"""A reader over dicts that uses every freedom of `Reader.select` at random: batch sizes, split series and summaries."""

from itertools import pairwise

import numpy as np

from metric_broker.model.dtypes import get_y_kind
from metric_broker.store.batch import PointBatch
from metric_broker.store.summary import SUMMARY, summarize_runs


class SimulatedReader:
    def __init__(self, samples_by_address):
        self._samples_by_address, self._random = samples_by_address, np.random.default_rng(0)

    def select(self, addresses, first_x, last_x, *, descending=False, limit=None, check_cancelled=None, **hints):
        pending = []
        for index, address in enumerate(addresses.tolist()):
            parts = self._read_series(address, first_x, last_x, **hints)[:: -1 if descending else 1]
            if pending and (len(parts) > 1 or self._random.random() < 0.2):
                yield _build_batch(addresses, index - len(pending), pending, False)
                pending = []
            if len(parts) == 1:
                pending += parts
                continue
            for part_index, part in enumerate(parts):
                yield _build_batch(addresses, index, [part], part_index < len(parts) - 1)
        if pending:
            yield _build_batch(addresses, len(addresses) - len(pending), pending, False)

    def _read_series(
        self, address, first_x, last_x, edges=None, edge_neighbors=False, skips_between_edges=False, before=0, after=0
    ):
        """Return x, y and summaries for each batch of the series. Some are empty."""
        x, y = self._samples_by_address[address].encode_points()
        start, stop = int((x < first_x).sum()), int((x <= last_x).sum())
        cuts = np.sort(self._random.integers(start, stop + 1, self._random.choice([0, 0, 1, 5])))
        parts = []
        for low, high in pairwise([max(start - before, 0), *cuts, min(stop + after, len(x))]):
            is_point, summaries = np.ones(high - low, np.bool_), [np.zeros(0, SUMMARY)]
            row = max(low, start)
            while edges is not None and row < min(high, stop):
                end = min(row + int(self._random.integers(1, 9)), high, stop)
                margin = 2 * edge_neighbors
                edge_rows = x.searchsorted(edges)
                if not ((row - margin < edge_rows) & (edge_rows < end + margin)).any() and self._random.random() < 0.7:
                    summaries.append(summarize_runs(x[row:end], y[row:end], np.array([0]), get_y_kind(address)))
                    is_point[row - low : end - low] = False
                row = end
            if edges is not None and skips_between_edges:
                is_needed = np.isin(np.arange(low, high), np.append(x.searchsorted(edges)[:, None] + [-2, -1, 0, 1], 0))
                is_point &= is_needed | (self._random.random(high - low) < 0.5)
            parts.append((x[low:high][is_point], y[low:high][is_point], np.concatenate(summaries)))
        return parts


def _build_batch(addresses, start_index, parts, is_partial):
    x, y, summaries = zip(*parts, strict=True)
    return PointBatch(
        addresses=addresses[start_index : start_index + len(parts)],
        start_index=start_index,
        offsets=np.cumsum([0, *map(len, x)]),
        x=np.concatenate(x),
        y=np.concatenate(y),
        summary_offsets=np.cumsum([0, *map(len, summaries)]),
        summaries=np.concatenate(summaries),
        first_x=0,
        last_x=0,
        is_partial=is_partial,
    )

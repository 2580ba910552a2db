"""Seeded series, each written to a store and kept in a dict."""

from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.model.addresses import make_address
from metric_broker.model.batch import allocate_ops
from metric_broker.model.claims import ALL_CLAIMS, Permissions
from metric_broker.model.dtypes import DISCRETE, FLOAT, get_y_kind, make_tag, parse_dtype
from metric_broker.model.numbers import MAX, decode_float_x, encode_float_x
from metric_broker.model.times import parse_time
from metric_broker.query.context import QueryContext
from metric_broker.query.operators.interpolation import LINEAR, METHODS, PREVIOUS, InterpolationOptions
from metric_broker.query.result import DurationColumn, ValueColumn
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.store import Store
from tests.query.simulated_reader import SimulatedReader

NOW = parse_time("2026-11-02T10:00:00Z")
MAX_DOUBLE = np.finfo(np.float64).max
Y_NAMES = ["f64", "f32", "f16", "i64", "i8", "u64", "u16", "d8", "d64"]
NUMERIC_Y_NAMES = ["f64", "f64", "f32", "f16", "i64", "u64", "i8"]
X_SHAPES = ["even", "uneven", "nanoseconds", "all_of_time", "f32", "f16", "all_of_f32"]
LAYOUTS = ["head", "sealed", "both", "layers"]


class SimulatedStore:
    """Series that exist only in their dicts. Each has its own Group."""

    def __init__(self):
        self.samples_by_address = {}
        self.domain_store = SimpleNamespace(domain=None, reader=SimulatedReader(self.samples_by_address))

    def create_context(self):
        return QueryContext(self.domain_store, Permissions(ALL_CLAIMS), NOW)

    def create_sample(self, dtype_name):
        dtype = parse_dtype(dtype_name)
        sample = Sample(self, make_address(len(self.samples_by_address) + 1, make_tag(dtype.code)), dtype, {})
        self.samples_by_address[sample.address] = sample
        return sample

    def write_points(self, points):
        pass

    def freeze_head(self):
        pass

    def seal(self):
        pass

    def generate_sample(self, seed, size, *, y_names=Y_NAMES, extreme=False):
        """Publish four writes, of which the later overwrite and backfill the earlier."""
        random = np.random.default_rng(seed)
        shape, layout = X_SHAPES[seed % len(X_SHAPES)], LAYOUTS[seed % len(LAYOUTS)]
        x = _generate_x(random, shape, int(random.integers(1, 6)) if seed % 11 == 10 else size)
        x_name = shape[-3:] if shape.endswith(("f16", "f32")) else "cts"
        sample = self.create_sample(f"{x_name}_{random.choice(y_names)}")
        start = int(random.integers(len(x)))
        prefix = x[: len(x) * 3 // 4 + 1]
        writes = [prefix, x[len(prefix) :], x[start : start + size // 20 + 1], random.choice(x, 5)]
        if seed % 3 == 0:
            writes[0], writes[2] = np.setdiff1d(prefix, writes[2]), random.permutation(writes[2])
        for index, xs in enumerate(writes):
            sample.publish(xs, _generate_y(random, sample.dtype.y, len(xs), extreme))
            if (layout, index) in (("sealed", 1), ("sealed", 3), ("both", 0), ("layers", 0)):
                self.seal()
            elif layout == "layers":
                self.freeze_head()
        return sample, random


class SampleStore(SimulatedStore):
    """Also writes its series to a real store, and reads them from there."""

    def __init__(self, database):
        super().__init__()
        self._store = Store(database, lambda: NOW, 1 << 20)
        Credentials(self._store.registry).create_domain("test")
        self.domain_store = self._store.get_domain_store("test")

    def write_points(self, points):
        [(_, entry)] = self._store.append_records([(self.domain_store, JournalRecord(points))])
        self.domain_store.apply_entry(entry, points)

    def freeze_head(self):
        self.domain_store.freeze_head()

    def seal(self):
        self.freeze_head()
        while self.domain_store.jobs:
            self.domain_store.run_next_job()


@dataclass
class Sample:
    """In `model`, x and y are Python numbers."""

    store: SimulatedStore
    address: int
    dtype: object
    model: dict

    def publish(self, xs, ys):
        ys = np.array(ys, self.dtype.y.wide)
        points = allocate_ops(len(ys))
        points["address"], points["x"], points["y"] = self.address, self.encode_x(xs), ys.view(np.int64)
        self.store.write_points(points)
        self.model.update(zip(np.asarray(xs).tolist(), ys.tolist(), strict=True))
        return self

    @property
    def is_time(self):
        return self.dtype.x.is_time

    @property
    def points(self):
        return sorted(self.model.items())

    @property
    def selected_addresses(self):
        """Up to two earlier series with the same kind of x, and then this one, so that a query spans several."""
        samples = self.store.samples_by_address.values()
        matches = [
            sample.address for sample in samples if sample.is_time == self.is_time and sample.address <= self.address
        ]
        return np.array(matches[-3:])

    def build_options(self, interpolation, max_gap):
        is_discrete = get_y_kind(self.selected_addresses) == DISCRETE
        methods = np.where(is_discrete & (METHODS[interpolation] >= LINEAR), PREVIOUS, METHODS[interpolation])
        encoded_gap = MAX if max_gap is None else min(max_gap, MAX) if self.is_time else self.encode_x([max_gap])[0]
        return InterpolationOptions(methods, np.full(len(methods), encoded_gap), self.is_time)

    def encode_x(self, xs):
        return np.array(xs, np.int64) if self.is_time else encode_float_x(np.array(xs, np.float64))

    def encode_points(self):
        xs = sorted(self.model)
        return self.encode_x(xs), np.array([self.model[x] for x in xs], self.dtype.y.wide).view(np.int64)

    def decode_x(self, sort_keys):
        return (sort_keys if self.is_time else decode_float_x(sort_keys)).tolist()

    def decode_column(self, column, row_count):
        """Return the last `row_count` rows, which are this series', with None for null."""
        if isinstance(column, DurationColumn):
            states, offsets = column.states.view(self.dtype.y.wide).tolist(), column.offsets[-row_count - 1 :].tolist()
            entries = list(zip(states, column.seconds.tolist(), strict=True))
            return [dict(entries[start:end]) or None for start, end in pairwise(offsets)]
        if not isinstance(column, ValueColumn):
            return [value if np.isfinite(value) else None for value in column[-row_count:].tolist()]
        is_double = column.is_estimate and not self.dtype.y.is_discrete
        values = column.y[-row_count:].view(np.float64 if is_double else self.dtype.y.wide).tolist()
        return [
            value if is_valid else None for value, is_valid in zip(values, column.is_valid[-row_count:], strict=True)
        ]

    def decode_points(self, x, y):
        return list(zip(self.decode_x(x), y.view(self.dtype.y.wide).tolist(), strict=True))

    def choose_xs(self, random, count):
        """Return unsorted x: on points, adjacent to them, between them, and beyond both ends."""
        xs, chosen = sorted(self.model), []
        for row in [0, len(xs) - 1, *random.integers(len(xs), size=count)]:
            x, next_x = xs[row], xs[min(row + 1, len(xs) - 1)]
            if self.is_time:
                offset = (next_x - x) * int(random.integers(1, 4)) // 4
                chosen.append(min(max(x + int(random.choice([0, -1, 1, offset, offset, -9, 10**9])), 0), MAX))
            else:
                offset = (next_x - x) * int(random.integers(1, 4)) / 4
                chosen.append(float(random.choice([x, np.nextafter(x, 1e39), x + offset, x - 1, x + 9])))
        return chosen

    def choose_edges(self, random):
        """Return the edges of few wide buckets or of many narrow ones, over all of the series or a part of it."""
        edges = sorted(set(self.choose_xs(random, int(random.choice([0, 3, 10, 60])))))
        if len(edges) > 4 and random.random() < 0.5:
            edges = edges[len(edges) // 4 : -len(edges) // 4]
        return edges if len(edges) > 1 else edges * 2

    def choose_max_gap(self, random):
        """Return None, or exactly one of the series' gaps."""
        xs = sorted(self.model)
        row = int(random.integers(len(xs)))
        return None if random.random() < 0.5 else xs[row] - xs[max(row - 1, 0)]


def _generate_x(random, shape, size):
    if shape == "even":
        return NOW - (size - np.arange(size) + 9) * 10**9
    if shape in ("uneven", "nanoseconds"):
        return NOW - 10**15 + random.integers(1, 4 if shape == "nanoseconds" else 10**10, size).cumsum()
    if shape == "all_of_time":
        return np.unique(np.append(random.integers(MAX, size=size), [0, MAX]))
    if shape == "all_of_f32":
        values = random.choice([-1, 1], size) * 10 ** random.uniform(-45, 38.5, size)
    else:
        values = random.normal(0, 100, size)
    return np.unique(values.astype(np.float16 if shape == "f16" else np.float32).astype(np.float64) + 0.0)


def _generate_y(random, y_type, size, extreme):
    if y_type.kind == FLOAT:
        values, info = random.normal(0, 50, size).round(int(random.integers(-1, 3))), np.finfo(y_type.numpy)
        extremes = [info.max, info.max, info.min, info.smallest_subnormal, -0.0, 0.0]
    else:
        info = np.iinfo(y_type.numpy)
        values = random.integers(max(info.min, -20), 4 if y_type.is_discrete else 100, size)
        extremes = [info.max, info.max - 1, info.min, info.max // 2 + 1]
    is_extreme = random.random(size) < 0.6 * extreme
    return np.where(is_extreme, random.choice(np.array(extremes, y_type.numpy), size), values.astype(y_type.numpy))

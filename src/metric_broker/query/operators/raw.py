"""Stored points, as a stream or a page at a time."""

import re
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model.errors import BadRequestError, quote_value
from metric_broker.model.numbers import MIN
from metric_broker.query.axis import Bounds
from metric_broker.query.context import QueryContext
from metric_broker.query.result import ResultBatch, ValueColumn
from metric_broker.store.batch import PointBatch
from metric_broker.store.points import Points, concatenate_points

_PAGE_TOKEN = re.compile(r"([ad])([0-9a-f]{8})([0-9a-f]{16})")


def stream_points(
    context: QueryContext, addresses: Ints, bounds: Bounds, *, descending: bool, limit: int | None = None
) -> Iterator[ResultBatch]:
    """Yield up to `limit` points. Series with none are left out, and a series may continue in the next batch."""
    for batch in _read_points(context, [(addresses, bounds)], descending, limit):
        yield build_point_batch(batch.addresses, batch.offsets, batch.x, batch.y)


def read_page(
    context: QueryContext, addresses: Ints, bounds: Bounds, *, descending: bool, limit: int, token: str | None
) -> tuple[list[ResultBatch], str | None]:
    """Return up to `limit` points with each series in one batch, and the token of the next page.

    A token names its page's first point, so concurrent writes cause no repeat and no gap.
    """
    ranges = [(addresses, bounds)] if token is None else _resume_at_token(addresses, bounds, token, descending)
    batches = list(_read_points(context, ranges, descending, limit + 1))
    next_token = None
    if sum(len(batch.x) for batch in batches) > limit:
        last = batches.pop()
        next_token = f"{'d' if descending else 'a'}{last.addresses.item(-1):08x}{last.x.item(-1) - MIN:016x}"
        batches.append(_truncate(last, len(last.x) - 1))
    results = []
    for _, group in groupby((batch for batch in batches if len(batch.x)), lambda batch: batch.addresses[0]):
        first, *rest = group
        x, y = concatenate_points([Points(batch.x, batch.y) for batch in (first, *rest)])
        results.append(build_point_batch(first.addresses, np.array([0, len(x)]) if rest else first.offsets, x, y))
    return results, next_token


def build_point_batch(addresses: Ints, offsets: Ints, x: Ints, y: Ints) -> ResultBatch:
    return ResultBatch(addresses, offsets, x, {"y": ValueColumn(y)})


def _resume_at_token(addresses: Ints, bounds: Bounds, token: str, descending: bool) -> list[tuple[Ints, Bounds]]:
    match = _PAGE_TOKEN.fullmatch(token)
    if not match or (match[1] == "d") != descending:
        raise BadRequestError(f"page ({quote_value(token)}) must be the `next` of a response to the same query")
    address, x = int(match[2], 16), int(match[3], 16) + MIN
    first_x, last_x = (bounds.first_x, min(bounds.last_x, x)) if descending else (max(bounds.first_x, x), bounds.last_x)
    resumed = addresses[(addresses == address) & (first_x <= last_x)]
    return [(resumed, Bounds(first_x, last_x)), (addresses[addresses > address], bounds)]


def _read_points(
    context: QueryContext, ranges: list[tuple[Ints, Bounds]], descending: bool, limit: int | None
) -> Iterator[PointBatch]:
    """Yield batches in the requested order, without their empty series."""
    for addresses, bounds in ranges:
        for batch in context.read(addresses, bounds.first_x, bounds.last_x, descending=descending, limit=limit):
            if not len(batch.x):
                continue
            if descending:
                mirrored = (batch.offsets[:-1] + batch.offsets[1:] - 1).repeat(np.diff(batch.offsets))
                rows = mirrored - np.arange(len(batch.x))
                batch = batch._replace(x=batch.x[rows], y=batch.y[rows])
            yield _truncate(batch, len(batch.x) if limit is None else min(limit, len(batch.x)))
            if limit is not None and (limit := limit - len(batch.x)) <= 0:
                return


def _truncate(batch: PointBatch, point_count: int) -> PointBatch:
    """Return the first `point_count` points, and only the series that have some of them."""
    offsets = np.minimum(batch.offsets, point_count)
    is_kept = np.ones(len(offsets), np.bool_)
    is_kept[1:] = offsets[1:] > offsets[:-1]
    x, y = batch.x[:point_count], batch.y[:point_count]
    return batch._replace(addresses=batch.addresses[is_kept[1:]], offsets=offsets[is_kept], x=x, y=y)

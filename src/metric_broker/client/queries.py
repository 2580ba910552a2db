"""The REST calls that read, write and delete points."""

# Annotations stay strings, so that `inspect.signature` does not need the lazily imported libraries.
from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

from metric_broker.client.answer import Answer
from metric_broker.client.codec import Measurement
from metric_broker.client.points import build_single_point
from metric_broker.client.selections import Select, encode_time, encode_x, parse_selection
from metric_broker.client.transport import Json, Transport, drop_none, quote_path_segment
from metric_broker.client.values import Time, X, convert_to_nanoseconds, encode_point
from metric_broker.model.addresses import Ranges, get_group, get_tag, parse_address
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.errors import BadRequestError
from metric_broker.model.times import parse_time

if TYPE_CHECKING:
    import pyarrow


class QueryApi:
    """`start` is REST's `from`, which Python reserves. It is inclusive, and `until` is exclusive."""

    _transport: Transport

    def raw(
        self,
        select: Select,
        start: X | None = None,
        until: X | None = None,
        *,
        tags: Select | None = None,
        order: Literal["asc", "desc"] | None = None,
        limit: int | None = None,
    ) -> Answer:
        """Return all stored points of the range."""
        return self._fetch_result("raw", _build_body(select, tags, start, until, order=order, limit=limit))

    def raw_batches(
        self, select: Select, start: X | None = None, until: X | None = None, *, tags: Select | None = None
    ) -> Generator[pyarrow.RecordBatch]:
        """As `raw`, for more than fits in memory: yield Arrow record batches of one series each, as they arrive."""
        import pyarrow

        with self._open_stream("raw", _build_body(select, tags, start, until)) as reader:
            for batch in filter(len, reader):
                (expanded,) = Answer(pyarrow.Table.from_batches([batch])).to_arrow().to_batches()
                yield from (expanded[first:end] for first, end in pairwise([0, *batch["address"].run_ends.to_pylist()]))

    def at(self, /, select: Select, x: X | Iterable[X], *, tags: Select | None = None, **options: Any) -> Answer:
        """Return an estimate at each x. Options: `interpolation`, `max_gap`."""
        return self._fetch_result("at", _build_body(select, tags, x=x, **options))

    def resample(
        self, /, select: Select, start: X, until: X, points: int, *, tags: Select | None = None, **options: Any
    ) -> Answer:
        """Return estimates at evenly spaced x, both ends included. Options: `interpolation`, `max_gap`."""
        return self._fetch_result("resample", _build_body(select, tags, start, until, points=points, **options))

    def aggregate(
        self,
        /,
        select: Select,
        start: X,
        until: X,
        functions: str | Sequence[str],
        *,
        tags: Select | None = None,
        **options: Any,
    ) -> Answer:
        """Return a row per bucket and series. Options: `every`, `timezone`, `interpolation`, `max_gap`."""
        names = functions.split(",") if isinstance(functions, str) else list(functions)
        return self._fetch_result("aggregate", _build_body(select, tags, start, until, functions=names, **options))

    def plot(self, select: Select, start: X, until: X, width: int, *, tags: Select | None = None) -> Answer:
        """Return the stored points that draw the range on `width` pixels with no spike lost."""
        return self._fetch_result("plot", _build_body(select, tags, start, until, width=width))

    def expr(
        self,
        expression: str,
        start: Time | None = None,
        until: Time | None = None,
        every: str | None = None,
        *,
        timezone: str | None = None,
    ) -> Answer:
        """Evaluate a PromQL expression in steps from `start` until `until` (now); without `start`, once."""
        return self._fetch_result(
            "expr", _build_expression_body(expression, start, until, every=every, timezone=timezone)
        )

    def query(
        self,
        /,
        kind: str,
        select: Select,
        start: X | None = None,
        until: X | None = None,
        *,
        tags: Select | None = None,
        **fields: Any,
    ) -> Json:
        """Return one page of any query's JSON result, in which discrete values are their texts.

        With the kind `expr`, `select` is the expression.
        """
        if kind == "expr":
            body = _build_expression_body(select, start, until, tags=tags, **fields)
        else:
            body = _build_body(select, tags, start, until, **fields)
        return self._transport.request_json("POST", f"/metric/query/{quote_path_segment(kind)}", body)

    def series(
        self,
        select: Select | None = None,
        *,
        tags: Select | None = None,
        name: str | None = None,
        search: str | None = None,
    ) -> list[Json]:
        """List the selected series, each with its settings, its count and its first and last x.

        `name` is a substring of the name. Every word of `search` must occur in the name, metric, labels, address or
        Group name.
        """
        selection = parse_selection(select, tags)
        params = {"name": name, "search": search, **selection.to_params()}
        return selection.filter_entries(self._transport.iterate_pages("/metric/series", "series", **params))

    def snapshot(self, select: Select | None = None, *, tags: Select | None = None) -> Json:
        """Return each series' latest point, and the `seq` from which a subscription continues them."""
        selection = parse_selection(select, tags)
        snapshot = self._transport.request_json("GET", "/metric/snapshot", None, **selection.to_params())
        return snapshot | {"series": selection.filter_entries(snapshot["series"])}

    def publish_together(
        self, points: Iterable[tuple[str, float] | tuple[str, float, X]], *, backfill: bool = False
    ) -> list[Measurement]:
        """Store all or none of up to 1000 `(address, y)` or `(address, y, x)`, and return them as stored.

        With `backfill`, which needs W, a point on a server-time Tag may have an x.
        """
        body = {"measurements": [_encode_measurement(*point, backfill=backfill) for point in points]}
        response = self._transport.request_json("POST", "/metric/data", body, backfill=backfill or None)
        return [_decode_measurement(stored) for stored in response["measurements"]]

    def purge(self, /, target: str, **options: X) -> int:
        """Delete the points of a Group or an address, and return their number.

        Options: `start`, `until`, `max_deleted` and `checksum`. If the matching points exceed `max_deleted` or have
        another `checksum`, it raises ConflictError and deletes nothing.
        """
        # The options have no defaults, so that an accidental None cannot widen the purge.
        for name, value in options.items():
            if name not in ("start", "until", "max_deleted", "checksum") or value is None:
                raise BadRequestError(
                    f"purge takes start, until, max_deleted and checksum, never None; not {name}={value!r}"
                )
        body = _encode_bounds(parse_selection(target).tags, options.get("start"), options.get("until"))
        body |= drop_none(
            {"target": target, "max_deleted": options.get("max_deleted"), "checksum": options.get("checksum")}
        )
        return int(self._transport.request_json("POST", "/metric/purge", body)["deleted"])

    def _fetch_result(self, kind: str, body: Json) -> Answer:
        with self._open_stream(kind, body) as reader:
            return Answer(reader.read_all())

    @contextmanager
    def _open_stream(self, kind: str, body: Json) -> Iterator[pyarrow.RecordBatchReader]:
        import pyarrow

        options = {"run_ends": "true"} if kind == "raw" else {}
        with self._transport.download(f"/metric/query/{kind}", body, format="arrow", **options) as file:
            yield pyarrow.ipc.open_stream(file)


def _build_body(
    select: Select, tags: Select | None, start: X | None = None, until: X | None = None, **fields: Any
) -> Json:
    selection = parse_selection(select, tags)
    if (x := fields.get("x")) is not None:
        x_values = x if isinstance(x, Iterable) and not isinstance(x, str) else [x]
        fields["x"] = [encode_x(value, selection.tags, "x") for value in x_values]
    return selection.to_body() | _encode_bounds(selection.tags, start, until) | drop_none(fields)


def _build_expression_body(expression: Select, start: X | None, until: X | None, **fields: Any) -> Json:
    bounds = {"from": encode_time(start, "from"), "until": encode_time(until, "until")}
    return drop_none({"expr": expression, **bounds, **fields})


def _encode_bounds(tags: Ranges, start: X | None, until: X | None) -> Json:
    return drop_none({"from": encode_x(start, tags, "from"), "until": encode_x(until, tags, "until")})


def _encode_measurement(address: str, y: float, x: X | None = None, *, backfill: bool) -> Json:
    if backfill and x is not None and get_dtype(parse_address(address)).x.is_server_time:
        point = build_single_point(address, y, None)
        x_value: float | None = convert_to_nanoseconds(x, "x")
    else:
        point = build_single_point(address, y, x)
        x_value = None if point.x is None else point.x.item()
    return {"address": address, **encode_point(int(point.addresses[0]), x_value, point.y.item())}


def _decode_measurement(stored: Json) -> Measurement:
    address = parse_address(stored["address"])
    dtype = get_dtype(address)
    x = parse_time(stored["x"]) if dtype.x.is_time else float(stored["x"])
    y = float(stored["y"]) if dtype.y.numpy.kind == "f" else int(stored["y"])
    return Measurement(get_group(address), get_tag(address), x, y)

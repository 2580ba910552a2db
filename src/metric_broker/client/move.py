"""Moves and rescales stored points, so that a rerun after an interruption loses nothing and never scales twice.

Between two series, each batch is copied before it is purged, so a rerun reads only unscaled values. In place there is
no such order, so the original values are first staged on an auxiliary Tag, and a point is scaled only while it still
has its staged value. That Tag's name records the progress, and stays after the end: a caller that lost the last
response cannot know that it finished. The state is on the server, so the rerun may come from another machine.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from metric_broker.client.blocking import Client
from metric_broker.client.history import (
    extract_points,
    find_exclusive_end,
    find_stored_values,
    publish_history,
    read_texts,
)
from metric_broker.client.tag_changes import list_target_addresses
from metric_broker.client.values import Array, cast_numbers
from metric_broker.model.addresses import parse_address
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.errors import BadRequestError, ConflictError
from metric_broker.model.point_checksum import compute_point_checksum
from metric_broker.model.staging import STAGING_SOURCE_PREFIX, STAGING_Y_TYPE
from metric_broker.model.times import format_time

BATCH_POINTS = 100_000
_MAX_PURGE_ATTEMPTS = 5
_MAX_APPROXIMATED_INTEGER = 2**40
"""Above it, a double has too few bits left to tell a fraction from a rounding error."""


class _Batch(NamedTuple):
    x: Array
    y: Array


class _RescaleRecord(NamedTuple):
    """The last rescale of a series in place. It covers the x range from `first_x` to `last_x`."""

    scale: float
    offset: float
    first_x: float
    last_x: float
    is_finished: bool


class Move:
    """One move. Call `validate`, which changes no point, and then `run`."""

    def __init__(
        self,
        client: Client,
        source: str,
        target: str,
        bounds: Mapping[str, Any],
        *,
        scale: float = 1,
        offset: float = 0,
        replace: bool = False,
    ) -> None:
        self._client, self._bounds, self._replace = client, dict(bounds), replace
        self._scale, self._offset, self._is_scaled = scale, offset, (scale, offset) != (1, 0)
        self.source, self.target = _resolve_address(client, source, "FROM"), _resolve_address(client, target, "TO")
        self._source_dtype = get_dtype(parse_address(self.source))
        self._target_dtype = get_dtype(parse_address(self.target))
        if not (math.isfinite(scale) and math.isfinite(offset)):
            raise BadRequestError(f"--scale ({scale}) and --offset ({offset}) must be finite")
        if self._source_dtype.x.is_time != self._target_dtype.x.is_time:
            dtypes = f"{self._source_dtype.name} and {self._target_dtype.name}"
            raise BadRequestError(f"FROM and TO must both have a time, or both a float, as x; they are {dtypes}")
        self._source_texts = read_texts(client, client.tag(self.source))
        if self._source_texts and self._is_scaled:
            raise BadRequestError(f"--scale and --offset need numbers, but {self.source} holds states")
        if not self._source_texts and client.tag(self.target)["text_states"]:
            raise BadRequestError(
                f"{self.target} holds text states, and the values of {self.source} have no texts to match them by: "
                "link a discrimination to FROM first"
            )
        self._target_codes: dict[int, int] = {}
        self._new_texts: dict[str, str] = {}
        self._point_count = 0
        self.skipped_count = 0
        """The number of points that the last rescale, with the same scale and offset, already covered."""
        self._staging = ""
        self._record: _RescaleRecord | None = None

    def validate(self, *, again: bool = False) -> int:
        """Return the number of points to move. Raises if one of them cannot be stored on the target.

        With `again`, a rescale in place also covers the points that the same rescale covered before.
        """
        is_in_place = self.source == self.target
        if is_in_place and not self._is_scaled:
            return 0
        if is_in_place:
            self._load_record(again=again)
        if self._record and not self._record.is_finished:
            return sum(int(entry["count"]) for entry in self._client.series(self._staging))
        previous_x, until = None, None
        for batch in self._read_batches(self.source, self._bounds):
            until, pending = find_exclusive_end(batch.x), self._drop_rescaled(batch)
            self.skipped_count += len(batch.x) - len(pending.x)
            self._point_count += len(pending.x)
            moved = self._convert(pending)
            if not (is_in_place or self._replace):
                self._reject_conflicts(batch, moved, previous_x)
                previous_x = moved.x[-1]
        self._bounds["until"] = until  # Later points, which a sender may be adding now, stay where they are.
        return self._point_count

    def run(self) -> int:
        """Return the number of points moved."""
        if self._staging:
            return self._scale_existing_points()
        if not self._point_count:
            return 0
        if self._new_texts:
            self._client.set_tag(self.target, texts=self._new_texts)
        return sum(self._move_batch(batch) for batch in self._read_batches(self.source, self._bounds))

    def _read_batches(self, address: str, bounds: Mapping[str, Any]) -> Iterator[_Batch]:
        """Yield one query's points at a time, so that no response stays open across a write."""
        start = bounds.get("start")
        while batch := self._read_batch(address, start, bounds.get("until"), BATCH_POINTS):
            yield batch
            if len(batch.x) < BATCH_POINTS or (start := find_exclusive_end(batch.x)) is None:
                return

    def _read_batch(self, address: str, start: Any, until: Any, limit: int | None) -> _Batch | None:
        table = self._client.raw(address, start, until, limit=limit).to_arrow()
        return _Batch(*extract_points(table)) if len(table) else None

    def _convert(self, batch: _Batch) -> _Batch:
        """Return the points as the target stores them."""
        x_type, y_type = self._target_dtype.x, self._target_dtype.y
        x = batch.x
        if x_type.is_server_time:
            x = x - x % x_type.precision_ns
        elif not x_type.is_time:
            x = cast_numbers(x, x_type.numpy, f"x of {self.target}").astype(np.float64)
        y = self._translate_states(batch.y) if self._source_texts else self._scale_values(batch.y)
        stored_y = cast_numbers(y, y_type.numpy, f"y of {self.target}").astype(y_type.wide)
        # Python compares an integer with a float exactly, and NumPy does not.
        is_cast_to_float = y.dtype.kind in "iu" and stored_y.dtype.kind == "f"
        if is_cast_to_float and (is_rounded := y.astype(object) != stored_y.astype(object)).any():
            raise BadRequestError(
                f"{self.target} ({self._target_dtype.name}) would round the integer {y[is_rounded][0]} "
                f"to {stored_y[is_rounded][0]}: give a TO with a wider dtype"
            )
        return _Batch(x, stored_y)

    def _scale_values(self, y: Array) -> Array:
        if not self._is_scaled:
            return y
        if y.dtype.kind != "f" and self._scale % 1 == 0 and self._offset % 1 == 0:
            return np.asarray(y.astype(object) * int(self._scale) + int(self._offset))  # Exact beyond 2**53.
        with np.errstate(over="ignore"):
            scaled: Array = y.astype(np.float64) * self._scale + self._offset
        if self._target_dtype.y.numpy.kind == "f":
            return scaled
        if y.dtype.kind != "f" and (np.abs([scaled, y]) > _MAX_APPROXIMATED_INTEGER).any():
            return self._scale_integers_exactly(y)
        # 30 × 0.1 is 3.0000000000000004, which is no fraction to the user.
        return np.where(np.isclose(scaled, np.rint(scaled), rtol=1e-15, atol=0), np.rint(scaled), scaled)

    def _scale_integers_exactly(self, y: Array) -> Array:
        """Take the scale and the offset as the decimals that were typed."""
        scale, offset = Fraction(str(self._scale)), Fraction(str(self._offset))
        denominator = math.lcm(scale.denominator, offset.denominator)
        numerators = y.astype(object) * int(scale * denominator) + int(offset * denominator)
        if (is_fraction := numerators % denominator != 0).any():
            raise BadRequestError(
                f"y of {self.target} must be an integer, and {y[is_fraction][0]} scales to a fraction"
            )
        return np.asarray(numerators // denominator)

    def _translate_states(self, codes: Array) -> Array:
        """Return the target's code of each state's text, and record the texts that the target lacks."""
        distinct, inverse = np.unique(codes, return_inverse=True)
        if missing := [code for code in distinct.tolist() if code not in self._target_codes]:
            tag = self._client.tag(self.target)
            texts = read_texts(self._client, tag) | {int(code): text for code, text in self._new_texts.items()}
            can_add = self._target_dtype.y.is_discrete and (tag["text_states"] or tag["discrimination"] is None)
            for code in missing:
                text = self._source_texts.get(code)
                matches = [candidate for candidate, candidate_text in texts.items() if candidate_text == text]
                if matches:
                    self._target_codes[code] = code if code in matches else matches[0]
                elif text is None and code not in texts:
                    self._target_codes[code] = code
                elif text is not None and can_add:
                    new_code = code if not texts and not tag["discrimination"] else max(texts, default=0) + 1
                    self._target_codes[code], texts[new_code], self._new_texts[str(new_code)] = new_code, text, text
                else:
                    raise ConflictError(f"{self.target} has no state for {text or code!r} of {self.source}")
        return np.array([self._target_codes[code] for code in distinct.tolist()], np.uint64)[inverse]

    def _reject_conflicts(self, batch: _Batch, moved: _Batch, previous_x: Any = None, copied_x: ArrayLike = ()) -> None:
        """At `copied_x` the target has this move's own earlier copies, which it may overwrite."""
        is_merged = moved.x == np.append(moved.x[0] - 1 if previous_x is None else previous_x, moved.x[:-1])
        if is_merged.any():
            raise ConflictError(
                f"Two points of {self.source} would share an x in {self.target} ({self._target_dtype.name}), "
                f"at {self._format_x(batch.x[is_merged][0])}. Pass --replace to keep the last one"
            )
        for indexes, stored_y in find_stored_values(self._client, self.target, moved.x):
            if (differs := (moved.y[indexes] != stored_y) & ~np.isin(moved.x[indexes], copied_x)).any():
                raise ConflictError(
                    f"{self.target} already has the value {stored_y[differs][0]} at "
                    f"{self._format_x(moved.x[indexes][differs][0])}. Pass --replace to overwrite such points"
                )

    def _format_x(self, x: Any) -> str:
        return format_time(int(x)) if self._source_dtype.x.is_time else str(x)

    def _move_batch(self, batch: _Batch) -> int:
        """Copy the batch, and purge its range only while that holds exactly the points that were copied."""
        start, until = batch.x[0].item(), find_exclusive_end(batch.x)
        bounds = {"start": start} if until is None else {"start": start, "until": until}
        copied_x: Array = np.zeros(0, np.int64)
        for _ in range(_MAX_PURGE_ATTEMPTS):
            new_text_count = len(self._new_texts)
            moved = self._convert(batch)
            if not self._replace:  # Either series may have changed since `validate`.
                self._reject_conflicts(batch, moved, copied_x=copied_x)
            if len(self._new_texts) > new_text_count:
                self._client.set_tag(self.target, texts=self._new_texts)
            publish_history(self._client, self.target, moved.x, moved.y)
            copied_x = np.append(copied_x, moved.x)
            with suppress(ConflictError):
                checksum = compute_point_checksum([batch])
                return self._client.purge(self.source, **bounds, max_deleted=len(batch.x), checksum=checksum)
            if (current := self._read_batch(self.source, start, until, None)) is None:
                return len(batch.x)
            batch = current
        raise ConflictError(f"{self.source} keeps changing from {self._format_x(start)} on: stop its sender, and retry")

    def _load_record(self, *, again: bool) -> None:
        # The staging Tag holds the values' bits, in a dtype whose Tags are rarely all taken.
        dtype = f"{'cts' if self._source_dtype.x.is_time else 'f32'}_{STAGING_Y_TYPE}"
        [self._staging] = self._client.allocate(self.source[:4], dtype, [STAGING_SOURCE_PREFIX + self.source])
        name = self._client.tag(self._staging)["name"] or ""
        if not name.startswith("{"):
            return
        record = _RescaleRecord(**json.loads(name))
        is_same = (record.scale, record.offset) == (self._scale, self._offset)
        if not (is_same or record.is_finished):
            raise ConflictError(
                f"A rescale of {self.source} was interrupted: finish it first, with "
                f"--scale {record.scale} --offset {record.offset}"
            )
        self._record = record if is_same and not (again and record.is_finished) else None

    def _save_record(self, record: _RescaleRecord) -> None:
        self._client.set_tag(self._staging, name=json.dumps(record._asdict()))

    def _drop_rescaled(self, batch: _Batch) -> _Batch:
        if self._record is None:
            return batch
        is_pending = (batch.x < self._record.first_x) | (batch.x > self._record.last_x)
        return _Batch(batch.x[is_pending], batch.y[is_pending])

    def _scale_existing_points(self) -> int:
        record, wide_type = self._record, self._source_dtype.y.wide
        if record is None or record.is_finished:
            self._client.purge(self._staging)
            if not self._point_count:
                return 0
            ends = [record.first_x, record.last_x] if record and self.skipped_count else []
            for batch in self._read_batches(self.source, self._bounds):
                pending = self._drop_rescaled(batch)
                x = self._convert(pending).x  # Raises for a value that has arrived since `validate` and does not fit.
                publish_history(self._client, self._staging, x, pending.y.astype(wide_type).view(np.uint64))
                ends += [batch.x[0].item(), batch.x[-1].item()]
            self._save_record(record := _RescaleRecord(self._scale, self._offset, min(ends), max(ends), False))
        staged_batches = self._read_batches(self._staging, {})
        point_count = sum(self._scale_unchanged_points(_Batch(x, y.view(wide_type))) for x, y in staged_batches)
        self._client.purge(self._staging)
        self._save_record(record._replace(is_finished=True))
        return point_count

    def _scale_unchanged_points(self, staged: _Batch) -> int:
        """Skip the points that were scaled, overwritten or purged since staging. Return how many are now scaled."""
        scaled = self._convert(staged)
        is_unchanged, is_scaled = np.zeros((2, len(staged.x)), bool)
        for indexes, stored_y in find_stored_values(self._client, self.source, staged.x):
            is_unchanged[indexes], is_scaled[indexes] = stored_y == staged.y[indexes], stored_y == scaled.y[indexes]
        if is_unchanged.any():
            publish_history(self._client, self.target, scaled.x[is_unchanged], scaled.y[is_unchanged])
        return int((is_unchanged | is_scaled).sum())


def _resolve_address(client: Client, selection: str, argument: str) -> str:
    addresses = list_target_addresses(client, selection)
    if len(addresses) > 1:
        raise BadRequestError(f"{argument} must select one series, but {selection} selects {len(addresses):,}")
    return addresses[0]

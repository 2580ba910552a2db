"""Turns bodies of line protocol into pubs, on the Tags that their sources have or are allocated."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from metric_broker.broker.broker import Broker
from metric_broker.ingest.resolver import UNRESOLVED, SourceResolver
from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.batch import NO_X, Ops, allocate_ops
from metric_broker.model.claims import Principal
from metric_broker.model.errors import UnavailableError
from metric_broker.model.op_errors import OpError, describe_op_error
from metric_broker.model.ops import OpType
from metric_broker.server.influx.address_cache import AddressCache, Bucket, Lookup
from metric_broker.store.journal.sequencer import compute_server_time
from metric_broker.store.metadata.domain import Domain
from metric_broker.wire.line_protocol.parser import Fields, Slice, parse_slices

_OPS_PER_SLICE = 50_000
_MAX_INLINE_BODY_BYTES = 64 * 1024
"""A body up to this size is parsed on the event loop, which is quicker than the handover to a thread."""
_THREAD_COUNT = 4
_BASE_CACHE_BYTES = 16 * limits.MIB
_MAX_CACHES_PER_DOMAIN = 1000


class WriteResult:
    """What was left out of one body."""

    def __init__(self) -> None:
        self.skipped_text_count = 0
        self.invalid_line_count = 0
        self._messages: dict[int, str] = {}
        """Of the first invalid lines, by start offset."""

    def add_errors(self, line_starts: Ints, describe: Callable[[int], str]) -> None:
        """`describe` takes an index into `line_starts`. A line is reported with its first error."""
        starts, indexes = np.unique(line_starts, return_index=True)
        self.invalid_line_count += len(starts)
        for index in indexes[: limits.BAD_LINES_NAMED - len(self._messages)].tolist():
            self._messages[line_starts.item(index)] = describe(index)

    def describe(self, body: bytes) -> str:
        parts, line_number, offset = [], 1, 0
        for start, message in sorted(self._messages.items()):
            line_number, offset = line_number + body.count(b"\n", offset, start), start
            parts.append(f"line {line_number}: {message}")
        if unnamed_count := self.invalid_line_count - len(parts):
            parts.append(f"and {unnamed_count} more bad lines")
        return f"partial write: {'; '.join(parts)}"


@dataclass(slots=True)
class _DomainState:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Guards the other fields."""
    caches: dict[Bucket, AddressCache] = field(default_factory=dict)
    last_time: int = 0


@dataclass(slots=True)
class _ParsedSlice:
    part: Slice
    valid_fields: Fields
    lookup: Lookup

    @classmethod
    def parse(cls, slices: Iterator[Slice], cache: AddressCache) -> _ParsedSlice:
        part = next(slices)
        fields = part.fields[part.fields["error"] == 0] if part.fields["error"].any() else part.fields
        return cls(part, fields, cache.find_fields(part.text, fields))

    def build_ops(self) -> Ops:
        ops, lookup = allocate_ops(len(self.valid_fields)), self.lookup
        ops["op_type"], ops["address"], ops["x"], ops["y"] = (
            OpType.PUB,
            lookup.addresses,
            self.valid_fields["x"],
            lookup.y,
        )
        is_resolved = lookup.addresses != UNRESOLVED
        return ops if is_resolved.all() else ops[is_resolved]

    def report(self, ops: Ops, result: WriteResult) -> None:
        """Add what was left out to `result`, after `ops` were published."""
        fields, lookup = self.part.fields, self.lookup
        result.skipped_text_count += self.part.skipped_string_count
        if len(ops) == len(fields) and not ops["error"].any():
            return
        valid_rows, is_resolved = (fields["error"] == 0).nonzero()[0], lookup.addresses != UNRESOLVED
        has_error = np.isin(lookup.indexes, list(lookup.errors))
        result.skipped_text_count += int(np.count_nonzero(~is_resolved & ~has_error))
        series_indexes, op_errors = np.full(len(fields), UNRESOLVED), np.zeros(len(fields), np.uint8)
        series_indexes[valid_rows[has_error]] = lookup.indexes[has_error]
        op_errors[valid_rows[is_resolved]] = ops["error"]
        invalid_rows = ((fields["error"] != 0) | (series_indexes != UNRESOLVED) | (op_errors != 0)).nonzero()[0]

        def describe(index: int) -> str:
            row = invalid_rows.item(index)
            if op_errors[row]:
                return describe_op_error(op_errors.item(row), OpType.PUB, 0)
            return lookup.errors.get(series_indexes.item(row)) or self.part.describe_error(row)

        result.add_errors(fields["line_start"][invalid_rows], describe)


class LineProtocolWriter:
    """Each Domain uses one thread at a time, so one that allocates many Tags does not delay the others."""

    def __init__(self, broker: Broker, resolver: SourceResolver) -> None:
        self._broker, self._resolver = broker, resolver
        self._threads = ThreadPoolExecutor(_THREAD_COUNT, "line-protocol")
        self._states: WeakKeyDictionary[Domain, _DomainState] = WeakKeyDictionary()

    async def write(
        self, principal: Principal, domain: Domain, bucket: Bucket, body: bytes, unit_ns: int | None
    ) -> WriteResult:
        """On return, every valid line is stored. After an exception, the earlier slices are."""
        result, slices, is_last = WriteResult(), parse_slices(body, unit_ns, _OPS_PER_SLICE), False
        state, loop = (
            self._states.get(domain) or self._states.setdefault(domain, _DomainState()),
            asyncio.get_running_loop(),
        )
        while not is_last:
            async with state.lock:
                cache = state.caches.get(bucket) or state.caches.setdefault(bucket, AddressCache(domain, bucket))
                if len(body) <= _MAX_INLINE_BODY_BYTES:
                    parsed = _ParsedSlice.parse(slices, cache)
                else:
                    parsed = await loop.run_in_executor(self._threads, _ParsedSlice.parse, slices, cache)
                if (parsed.lookup.addresses == UNRESOLVED).any():
                    await loop.run_in_executor(self._threads, self._resolve, principal, domain, state, cache, parsed)
                ops = parsed.build_ops()
                self._fill_missing_times(state, ops)
            if len(ops):
                await self._broker.publish(principal, ops)
            if (ops["error"] == OpError.NOT_STORED).any():
                raise UnavailableError(describe_op_error(OpError.NOT_STORED, OpType.PUB, 0))
            parsed.report(ops, result)
            is_last = parsed.part.is_last
        self._resolver.skipped_text_count += result.skipped_text_count
        return result

    def _resolve(
        self, principal: Principal, domain: Domain, state: _DomainState, cache: AddressCache, parsed: _ParsedSlice
    ) -> None:
        # The caches can hold every Tag of the Domain. Only series that get no Tag take them past this.
        max_bytes = _BASE_CACHE_BYTES + 4 * domain.tags.strings.size_bytes
        caches = state.caches
        if len(caches) > _MAX_CACHES_PER_DOMAIN or sum(other.size_bytes for other in caches.values()) > max_bytes:
            caches.clear()
        cache.resolve_missing(self._resolver, principal, parsed.lookup)

    def _fill_missing_times(self, state: _DomainState, ops: Ops) -> None:
        """A missing time is now. Each further such point of a series is a nanosecond later, so it replaces none."""
        rows = (ops["x"] == NO_X).nonzero()[0]
        if len(rows):
            rows = rows[ops["address"][rows].argsort(kind="stable")]
            addresses = ops["address"][rows]
            earlier_counts = np.arange(len(rows)) - addresses.searchsorted(addresses)
            now = compute_server_time(self._broker.store.clock(), state.last_time)
            ops["x"][rows], state.last_time = now + earlier_counts, now + int(earlier_counts.max())

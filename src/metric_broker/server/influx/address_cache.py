"""Caches the addresses and state codes of what is sent to one bucket, as senders repeat their series."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from metric_broker.ingest.resolver import UNRESOLVED, SourceResolver
from metric_broker.kernels.decorators import Bytes, Ints
from metric_broker.kernels.hash_table import IntTable, find_distinct, grow_array
from metric_broker.kernels.string_table import StringTable
from metric_broker.model.addresses import Ranges
from metric_broker.model.claims import Principal
from metric_broker.model.dtypes import DTYPES, TAGS_PER_DTYPE
from metric_broker.model.errors import BadRequestError
from metric_broker.model.line_sources import parse_line_source, unescape_string
from metric_broker.store.metadata.documents import TagSettings
from metric_broker.store.metadata.domain import Domain, ReleaseWatcher
from metric_broker.wire.line_protocol.parser import STRING_DTYPE_CODE, Fields, unpack_spans
from metric_broker.wire.line_protocol.series_keys import SeriesKeyCache

_MAX_TEXT_BYTES = 16 << 20
"""Beyond the series' share. Free-form texts, which are never stored, would otherwise evict the addresses."""


class Bucket(NamedTuple):
    groups: Ranges
    name: str | None
    """None where the sender gave the Groups."""


@dataclass(slots=True)
class Lookup:
    """What the cache knows of some fields, row by row."""

    indexes: Ints
    """In the `SeriesKeyCache`."""
    addresses: Ints
    y: Ints
    text_rows: Ints
    text_indexes: Ints
    """For each of `text_rows`, the index of its pair of series and text."""
    errors: dict[int, str] = field(default_factory=dict)
    """By index, why a series is invalid or has no Tag. An unresolved row without an error is a skipped text."""


class _TextCache:
    def __init__(self) -> None:
        self.texts = StringTable()
        self.pairs = IntTable()
        """Its keys are `series index << 32 | text code`."""
        self.state_codes = np.zeros(16, np.int64)
        """By index in `pairs`, plus one: 0 is unresolved."""

    @property
    def size_bytes(self) -> int:
        return self.texts.size_bytes + self.pairs.size_bytes + self.state_codes.nbytes


class AddressCache:
    """One thread at a time may use it."""

    def __init__(self, domain: Domain, bucket: Bucket) -> None:
        self._bucket, self._watcher = bucket, ReleaseWatcher(domain)
        self._series, self._text_cache = SeriesKeyCache(), _TextCache()
        self._addresses = np.zeros(16, np.int64)
        """By series index, plus one: 0 is unresolved."""

    @property
    def size_bytes(self) -> int:
        return self._series.size_bytes + self._addresses.nbytes

    def find_fields(self, text: Bytes, fields: Fields) -> Lookup:
        """Look up fields that have no errors, without blocking. What is not cached has the address `UNRESOLVED`."""
        self._evict_stale_entries()
        indexes = self._series.intern(text, fields)
        self._addresses = grow_array(self._addresses, len(self._series))
        text_rows = (fields["dtype"] == STRING_DTYPE_CODE).nonzero()[0]
        lookup = Lookup(indexes, self._addresses[indexes] - 1, fields["y"], text_rows, text_rows)
        if len(text_rows):
            cache = self._text_cache
            text_codes = cache.texts.intern(text, *unpack_spans(lookup.y[text_rows]))
            lookup.text_indexes = cache.pairs.insert(indexes[text_rows] << 32 | text_codes)
            cache.state_codes = grow_array(cache.state_codes, cache.pairs.count)
            self._fill_state_codes(lookup)
        return lookup

    def _evict_stale_entries(self) -> None:
        cache = self._text_cache
        if is_released := self._watcher.poll():
            is_stale = is_released(self._addresses - 1)
            self._addresses[is_stale] = 0
            cache.state_codes[: cache.pairs.count][is_stale[cache.pairs.keys[: cache.pairs.count] >> 32]] = 0
        if cache.size_bytes > _MAX_TEXT_BYTES + self.size_bytes:
            self._text_cache = _TextCache()

    def _fill_state_codes(self, lookup: Lookup) -> None:
        codes = lookup.y[lookup.text_rows] = self._text_cache.state_codes[lookup.text_indexes] - 1
        lookup.addresses[lookup.text_rows[codes == UNRESOLVED]] = UNRESOLVED

    def resolve_missing(self, resolver: SourceResolver, principal: Principal, lookup: Lookup) -> None:
        """Complete the latest lookup, allocating Tags and state codes. May block on the database."""
        missing = find_distinct(lookup.indexes[lookup.addresses == UNRESOLVED])
        sources_by_dtype: defaultdict[int, dict[int, TagSettings]] = defaultdict(dict)
        for index, (series_key, name, dtype_code) in zip(
            missing.tolist(), self._series.get_parts(missing), strict=True
        ):
            try:
                source, default_name, metric, labels = parse_line_source(series_key, name, self._bucket.name)
            except BadRequestError as error:
                lookup.errors[index] = str(error)
            else:
                tag = TagSettings(name=default_name, source=source, metric=metric, labels=labels)
                sources_by_dtype[dtype_code][index] = tag
        if text_sources := sources_by_dtype.pop(STRING_DTYPE_CODE, None):
            self._resolve_texts(resolver, principal, lookup, text_sources)
        for dtype_code, sources in sources_by_dtype.items():
            dtype, indexes = DTYPES[dtype_code], np.fromiter(sources, np.int64)
            addresses = resolver.resolve(principal, self._bucket.groups, dtype, list(sources.values()))
            self._addresses[indexes] = addresses + 1
            message = f"no {dtype.name} Tag is left (a Group has {TAGS_PER_DTYPE}): write to a wider range of Groups"
            lookup.errors |= dict.fromkeys(indexes[addresses == UNRESOLVED].tolist(), message)
        lookup.addresses = self._addresses[lookup.indexes] - 1
        self._fill_state_codes(lookup)

    def _resolve_texts(
        self, resolver: SourceResolver, principal: Principal, lookup: Lookup, sources: dict[int, TagSettings]
    ) -> None:
        cache = self._text_cache
        missing = find_distinct(lookup.text_indexes[lookup.addresses[lookup.text_rows] == UNRESOLVED])
        series_indexes, text_codes = unpack_spans(cache.pairs.keys[missing])
        positions, tags, texts = [], [], []
        for position, (index, text) in enumerate(
            zip(series_indexes.tolist(), cache.texts.list_bytes(text_codes), strict=True)
        ):
            if tag := sources.get(index):
                try:
                    texts.append(unescape_string(text))
                except UnicodeDecodeError:
                    resolver.log_skipped_text(principal.domain, tag.source or "", "a text is not UTF-8")
                else:
                    positions.append(position)
                    tags.append(tag)
        addresses, codes = resolver.resolve_texts(principal, self._bucket.groups, tags, texts)
        cache.state_codes[missing[positions]] = codes + 1
        self._addresses[series_indexes[positions][codes != UNRESOLVED]] = addresses[codes != UNRESOLVED] + 1

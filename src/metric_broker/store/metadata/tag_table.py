"""The settings of a Domain's Tags, as columns of string codes, indexed by address, by label and by source.

Rows are append-only: a change adds a row and retires the old one. A reader therefore holds the lock only while it
looks rows up, and never sees half of a change. Row 0 stands for every Tag that has no settings.
"""

import threading
from collections.abc import Sequence
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.buffers import allocate_buffer, pad_bytes
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, inline_kernel, kernel
from metric_broker.kernels.hash_table import HASH_MULTIPLIER, NOT_FOUND, Int32s, IntTable, grow_array
from metric_broker.kernels.string_table import StringTable, pack_strings
from metric_broker.model.durations import parse_duration
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.store.metadata.documents import TagSettings
from metric_broker.store.metadata.postings import PostingIndex

Field = Literal["name", "unit", "interpolation", "discrimination", "source", "metric", "max_gap"]
FIELDS: tuple[Field, ...] = get_args(Field)

_EMPTY_STRING = -1
"""In a column, a field set to "", which is distinct from code 0, an unset field."""
_CODE_MASK = 0xFFFFFFFF
_JSON_LITERALS = '"name":', ',"metric":', ',"labels":{', "null"
_NAME_LITERAL, _METRIC_LITERAL, _LABELS_LITERAL, _NULL_LITERAL = range(1, 5)
"""The codes of `_JSON_LITERALS`."""
_HEX_DIGITS = pad_bytes(b"0123456789abcdef")


class TagTable:
    """One thread at a time calls `update`; any thread may read."""

    def __init__(self) -> None:
        self.strings = StringTable()
        self.strings.intern_strings(_JSON_LITERALS)
        self._metric_label = int(self.strings.intern_strings([METRIC_LABEL])[0])
        self.row_count, self.live_count = 1, 0
        self._lock = threading.Lock()

        self._address_table = IntTable()
        self._current_rows = np.zeros(16, np.int32)
        """By index in `_address_table` plus one, so that `NOT_FOUND` gives row 0."""
        self._addresses, self._is_live = np.zeros(16, np.uint32), np.zeros(16, np.bool_)
        self._columns = {field: np.zeros(16, np.int32) for field in FIELDS}

        # A pair is `label name code << 32 | value code`. The metric is indexed as the label `METRIC_LABEL`.
        self._rows_by_pair, self._values_by_label = PostingIndex(), PostingIndex()
        self._rows_by_source = PostingIndex()
        self._label_offsets, self._label_pairs = np.zeros(16, np.int64), np.zeros(16, np.int32)
        """Row r has the pairs, as indexes in `_rows_by_pair.table`, from offset r to offset r + 1."""
        self._label_hashes = np.zeros(16, np.int64)
        self._name_sets: dict[tuple[str, ...], int] = {(): 0}
        self._name_set_list: list[tuple[str, ...]] = [()]
        self._name_set_ids = np.zeros(16, np.int32)

    # Writing

    def update(self, addresses: Ints, tags: Sequence[TagSettings | None]) -> Ints:
        """Replace the settings of distinct `addresses`; None deletes. Return the addresses that lost their source."""
        is_kept = np.array([tag is not None for tag in tags], np.bool_)
        kept = [tag for tag in tags if tag is not None]
        with self._lock:
            new_rows = np.zeros(len(tags), np.int64)
            new_rows[is_kept] = self._append_rows(addresses[is_kept], kept)
            indexes = self._address_table.insert(addresses) + 1
            self._current_rows = grow_array(self._current_rows, self._address_table.count + 1)
            old_rows, self._current_rows[indexes] = self._current_rows[indexes], new_rows
            self._is_live[old_rows] = False
            self.live_count += len(kept) - int(np.count_nonzero(old_rows))
        sources = self._columns["source"]
        return addresses.compress((sources[old_rows] != 0) & (sources[old_rows] != sources[new_rows]))

    def _append_rows(self, addresses: Ints, tags: list[TagSettings]) -> Ints:
        start, end = self.row_count, self.row_count + len(tags)
        rows, self.row_count = np.arange(start, end), end
        self._addresses, self._is_live = grow_array(self._addresses, end), grow_array(self._is_live, end)
        self._addresses[start:end], self._is_live[start:end] = addresses, True
        for field in FIELDS:
            column = self._columns[field] = grow_array(self._columns[field], end)
            values = list(map(attrgetter(field), tags))
            if values.count(None) < len(values):
                column[start:end] = self.strings.intern_strings(
                    ["" if value is None else str(value) for value in values]
                )
                if "" in values:
                    column[rows[[value == "" for value in values]]] = _EMPTY_STRING
        sources = self._columns["source"][start:end].astype(np.int64)
        self._rows_by_source.add(sources[sources > 0], rows[sources > 0])
        self._append_labels(rows, [tag.labels for tag in tags])
        return rows

    def _append_labels(self, rows: Ints, label_sets: list[dict[str, str]]) -> None:
        start, end = self.row_count - len(rows), self.row_count
        name_sets = list(map(tuple, label_sets))
        for names in set(name_sets).difference(self._name_sets):
            self._name_sets[names] = len(self._name_set_list)
            self._name_set_list.append(names)
        self._name_set_ids = grow_array(self._name_set_ids, end)
        self._name_set_ids[start:end] = list(map(self._name_sets.__getitem__, name_sets))

        name_codes = self.strings.intern_strings(list(chain.from_iterable(name_sets)))
        value_codes = self.strings.intern_strings(list(chain.from_iterable(map(dict.values, label_sets))))
        label_counts = np.fromiter(map(len, label_sets), np.int64, len(rows))
        metrics = self._columns["metric"][start:end].astype(np.int64)
        pairs = np.concatenate((name_codes << 32 | value_codes, self._metric_label << 32 | metrics[metrics > 0]))
        pair_rows = np.concatenate((rows.repeat(label_counts), rows[metrics > 0]))
        pair_table, old_pair_count = self._rows_by_pair.table, self._rows_by_pair.table.count
        pair_indexes = self._rows_by_pair.add(pairs, pair_rows)
        new_pairs = pair_table.keys[old_pair_count : pair_table.count]
        self._values_by_label.add(new_pairs >> 32, new_pairs & _CODE_MASK)

        self._label_offsets = offsets = grow_array(self._label_offsets, end + 1)
        offsets[start + 1 : end + 1] = offsets[start] + label_counts.cumsum()
        self._label_pairs = grow_array(self._label_pairs, offsets[end])
        self._label_pairs[offsets[start] : offsets[end]] = pair_indexes[: len(name_codes)]
        mixed = (pair_indexes + 1) * HASH_MULTIPLIER
        self._label_hashes = grow_array(self._label_hashes, end)
        np.add.at(self._label_hashes, pair_rows, (mixed ^ mixed >> 29) * HASH_MULTIPLIER)

    # Reading by address

    def find_rows(self, addresses: NDArray[np.integer[Any]]) -> Ints:
        """Return the current row of each address, or 0 if its Tag has no settings."""
        keys = np.require(addresses, np.int64, ("C", "W"))
        with self._lock:
            return self._current_rows[self._address_table.find(keys) + 1].astype(np.int64)

    def get_row_codes(self, field: Field, rows: Ints) -> Ints:
        return np.maximum(self._columns[field][rows], 0, dtype=np.int64)

    def get_codes(self, field: Field, addresses: Ints) -> Ints:
        """Return each Tag's `field` as a code of `strings`; 0 if it is unset."""
        return self.get_row_codes(field, self.find_rows(addresses))

    def get_distinct(self, field: Field, addresses: Ints) -> tuple[list[Any], Ints]:
        """Return the distinct values of `field` (None if unset), and each Tag's index into them."""
        codes = self._columns[field][self.find_rows(addresses)]
        if len(codes) and (codes == codes[0]).all():
            return self._decode_field(field, codes[:1]), np.zeros(len(codes), np.int64)
        distinct, inverse = np.unique(codes, return_inverse=True)
        return self._decode_field(field, distinct), inverse

    def _decode_field(self, field: Field, codes: Int32s) -> list[Any]:
        values = [self.strings.get_bytes(max(code, 0)).decode() if code else None for code in codes.tolist()]
        if field == "max_gap":  # a duration ends with its unit
            return [float(value) if value and value[-1].isdigit() else value for value in values]
        return values

    def get_max_gaps_ns(self, addresses: Ints) -> Ints:
        """Return each Tag's `max_gap` in nanoseconds; 0 if it is unset or no duration."""
        values, inverse = self.get_distinct("max_gap", addresses)
        gaps = [parse_duration(value) if isinstance(value, str) else 0 for value in values]
        return np.array(gaps, np.int64)[inverse]

    def get_many(self, addresses: Ints) -> list[TagSettings]:
        rows = self.find_rows(addresses)
        offsets, name_codes, value_codes = self.list_labels(rows)
        pairs = list(zip(self.strings.decode(name_codes), self.strings.decode(value_codes), strict=True))
        columns = [self._decode_field(field, self._columns[field][rows]) for field in FIELDS]
        label_sets = [dict(pairs[start:end]) for start, end in pairwise(offsets.tolist())]
        return list(map(TagSettings, *columns, label_sets, strict=True))

    def format_json(self, addresses: Ints) -> tuple[BytesOut, Ints]:
        """Return `"name":…,"metric":…,"labels":{…}` for each Tag in one padded buffer, and the delimiting offsets."""
        rows = self.find_rows(addresses)
        names, metrics, strings = self._columns["name"], self._columns["metric"], self.strings
        labels = self._label_offsets, self._label_pairs, self._rows_by_pair.table.keys
        offsets, capacity = np.zeros(len(rows) + 1, np.int64), 256 * len(rows)
        while True:
            output = allocate_buffer(capacity)
            if _format_json(rows, names, metrics, *labels, strings.data, strings.offsets, output, offsets):
                return output, offsets
            capacity *= 4

    # Labels, by row

    def list_labels(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the offsets that delimit each row's labels, the codes of their names, and those of their values."""
        starts = self._label_offsets[rows]
        counts, offsets = self._label_offsets[rows + 1] - starts, np.zeros(len(rows) + 1, np.int64)
        np.cumsum(counts, out=offsets[1:])
        positions = np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(counts)
        pairs = self._rows_by_pair.table.keys[self._label_pairs[positions]]
        return offsets, pairs >> 32, pairs & _CODE_MASK

    def list_label_names(self, rows: Ints) -> set[str]:
        set_ids = np.bincount(self._name_set_ids[rows]).nonzero()[0]
        return {name for set_id in set_ids.tolist() for name in self._name_set_list[set_id]}

    def get_label_codes(self, label: str, rows: Ints) -> Ints:
        """Return the code of each row's own value of `label`; 0 if it has none."""
        if label == METRIC_LABEL:
            return self.get_row_codes("metric", rows)
        codes = np.zeros(len(rows), np.int64)
        if (name_code := int(self.find_strings([label])[0])) != NOT_FOUND:
            _read_label(rows, name_code, self._label_offsets, self._label_pairs, self._rows_by_pair.table.keys, codes)
        return codes

    def get_label_hashes(self, rows: Ints) -> Ints:
        """Return a hash of each row's metric and labels."""
        return self._label_hashes[rows]

    # Searching. Addresses are returned unsorted.

    def find_spans(self, text: Bytes, starts: Ints, ends: Ints) -> Ints:
        """Return the code of each span of `text`, or `NOT_FOUND`."""
        with self._lock:
            return self.strings.find(text, starts, ends)

    def find_strings(self, strings: Sequence[str]) -> Ints:
        return self.find_spans(*pack_strings(strings))

    def list_label_values(self, label: str) -> Ints:
        """Return the codes of the values that `label` has, or had before a change."""
        name_codes = self.find_strings([label])
        with self._lock:
            return self._values_by_label.find(name_codes)[0]

    def count_by_label(self, label: str, value_codes: Ints) -> int:
        """Return an upper bound of the length of `find_by_label`'s result, without computing that."""
        pairs = self.find_strings([label]) << 32 | value_codes
        with self._lock:
            return self._rows_by_pair.count(pairs)

    def find_by_label(self, label: str, value_codes: Ints) -> Ints:
        """Return the addresses whose `label` has one of the distinct `value_codes`."""
        pairs = self.find_strings([label]) << 32 | value_codes
        with self._lock:
            rows = self._rows_by_pair.find(pairs)[0]
            return self._addresses[rows[self._is_live[rows]]].astype(np.int64)

    def find_by_field(self, field: Field, values: Sequence[str]) -> Ints:
        """Return the addresses whose `field` is one of `values`. It scans a column: under 1 ms for a million Tags."""
        codes = self.find_strings(values)
        with self._lock:
            column = self._columns[field][: self.row_count]
            rows = np.isin(column, codes[codes > 0].astype(np.int32)).nonzero()[0]
            return self._addresses[rows[self._is_live[rows]]].astype(np.int64)

    def find_by_source(self, sources: Sequence[str]) -> tuple[Ints, Ints]:
        """Return every match, as an index into `sources` and an address."""
        codes = self.find_strings(sources)
        with self._lock:
            rows, counts = self._rows_by_source.find(codes)
            is_live = self._is_live[rows]
        return np.arange(len(sources)).repeat(counts)[is_live], self._addresses[rows[is_live]].astype(np.int64)


@kernel
def _read_label(rows: Ints, name_code: int, offsets: Ints, pair_indexes: Int32s, pairs: Ints, codes: Ints) -> None:
    for index in range(len(rows)):
        for position in range(offsets[rows[index]], offsets[rows[index] + 1]):
            pair = pairs[pair_indexes[position]]
            if pair >> 32 == name_code:
                codes[index] = pair & _CODE_MASK
                break


@inline_kernel
def _write_json_string(output: BytesOut, size: int, data: Bytes, start: int, end: int, is_literal: bool) -> int:
    """Write a span of `data`, quoted and escaped unless `is_literal`. Return the new size of `output`."""
    output[size] = ord('"')
    size += not is_literal
    for position in range(start, end):
        byte = data[position]
        if byte < 0x20:
            output[size], output[size + 1], output[size + 2], output[size + 3] = ord("\\"), ord("u"), ord("0"), ord("0")
            output[size + 4], byte, size = _HEX_DIGITS[byte >> 4], _HEX_DIGITS[byte & 15], size + 5
        elif (byte == ord('"') or byte == ord("\\")) and not is_literal:
            output[size], size = ord("\\"), size + 1
        output[size], size = byte, size + 1
    output[size] = ord('"')
    return size + (not is_literal)


@kernel
def _format_json(
    rows: Ints,
    names: Int32s,
    metrics: Int32s,
    label_offsets: Ints,
    pair_indexes: Int32s,
    pairs: Ints,
    data: Bytes,
    string_offsets: Ints,
    output: BytesOut,
    offsets: Ints,
) -> bool:
    """Return whether `output` was large enough."""
    size = 0
    for index in range(len(rows)):
        row = rows[index]
        # Tokens -5 to -1 precede the labels. Each label is two more tokens: its name and its value.
        for token in range(-5, 2 * (label_offsets[row + 1] - label_offsets[row])):
            if token >= 0:
                pair = pairs[pair_indexes[label_offsets[row] + (token >> 1)]]
                code, is_literal = pair & _CODE_MASK if token & 1 else pair >> 32, False
                output[size] = ord(":") if token & 1 else ord(",")
                size += token > 0
            elif token & 1:
                code, is_literal = _NAME_LITERAL + (token + 5 >> 1), True
            else:
                code = names[row] if token == -4 else metrics[row]
                code, is_literal = max(code, 0) if code else _NULL_LITERAL, not code
            start, end = string_offsets[code], string_offsets[code + 1]
            if size + 6 * (end - start) + 8 > len(output):
                return False
            size = _write_json_string(output, size, data, start, end, is_literal)
        output[size] = ord("}")
        size += 1
        offsets[index + 1] = size
    return True

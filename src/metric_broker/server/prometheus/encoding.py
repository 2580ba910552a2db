"""Writes series in the JSON of Prometheus's API, with one kernel call for many series."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import orjson

from metric_broker.kernels.buffers import allocate_buffer, copy_bytes, load_word, pad_bytes, peek_byte, put_word
from metric_broker.kernels.decorators import Bytes, BytesOut, Floats, Ints, kernel
from metric_broker.query.promql.label_table import LabelTable

_VALUES_PER_PART = 1 << 15
"""Samples and label values alike. A part stays in the processor's cache while it is written."""
_MAX_SAMPLE_BYTES = 64
_COMMA, _CLOSING_BRACKET, _NULL_START = b",]n"
_FRACTION_ZERO, _SAMPLE_START, _VALUE_START, _SAMPLE_END, _NAN, _POSITIVE_INFINITY, _NEGATIVE_INFINITY = (
    int.from_bytes(text, "little") for text in (b".0", b",[", b',"', b'"]', b"NaN", b"+Inf", b"-Inf")
)

FRAMES = {
    "matrix": (b',{"metric":{', b'},"values":[', b"]}"),
    "vector": (b',{"metric":{', b'},"value":', b"}"),
    "scalar": (b",", b"", b""),
    "labels": (b",{", b"}", b""),
}
"""What precedes a series' labels, what lies between them and its samples, and what follows those."""


def encode_series(
    frame: str, labels: LabelTable, offsets: Ints, times_ms: Ints, time_indexes: Ints, values: Floats
) -> Iterator[memoryview]:
    """Yield the series, separated by commas.

    Series `i` has the samples `offsets[i]:offsets[i + 1]`; sample `j` is `values[j]` at `times_ms[time_indexes[j]]`.
    """
    time_text = pad_bytes(orjson.dumps(times_ms / 1000, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1], b",")
    time_offsets = np.append(0, (time_text == _COMMA).nonzero()[0] + 1)
    sizes = offsets + np.arange(len(offsets)) * (len(labels.names) + 1)
    splits = np.unique(sizes.searchsorted(np.arange(_VALUES_PER_PART, sizes[-1], _VALUES_PER_PART))).tolist()
    for first, stop in pairwise([0, *splits, labels.row_count]):
        if first == stop:
            continue
        samples = slice(offsets[first], offsets[stop])
        text, text_offsets, spans = _list_spans(frame, labels, slice(first, stop))
        value_text = pad_bytes(orjson.dumps(values[samples], option=orjson.OPT_SERIALIZE_NUMPY))
        output = allocate_buffer(np.diff(text_offsets)[spans].sum() + len(values[samples]) * _MAX_SAMPLE_BYTES)
        sample_arguments = time_text, time_offsets, time_indexes[samples], value_text, values[samples]
        size = _write_series(output, text, text_offsets, spans, np.diff(offsets[first : stop + 1]), *sample_arguments)
        yield output.data[first == 0 : size]


def _list_spans(frame: str, labels: LabelTable, rows: slice) -> tuple[Bytes, Ints, Ints]:
    """Return a table of texts, its offsets, and for each row in turn the indexes of the texts to write.

    The last text of a row goes after its samples.
    """
    before, between, after = FRAMES[frame]
    columns = {name: codes for name in labels.names if (codes := labels.get_column(name)[rows]).any()}
    row_count = rows.stop - rows.start
    # A label's closing quote is written by the text that follows it.
    constants = [b"", before, after, between, b'"' + between]
    for name in columns:
        constants += orjson.dumps(name) + b':"', b'",' + orjson.dumps(name) + b':"'
    spans = np.empty((row_count, 2 * len(columns) + 3), np.int64)
    has_label = np.zeros(row_count, np.bool_)
    for index, codes in enumerate(columns.values()):
        spans[:, 2 * index + 1] = (5 + 2 * index + has_label) * (codes != 0)
        spans[:, 2 * index + 2] = len(constants) + index * row_count + np.arange(row_count)
        has_label |= codes != 0
    spans[:, 0], spans[:, -2], spans[:, -1] = 1, 3 + has_label, 2
    value_text, value_offsets = _escape_strings(labels, np.concatenate([np.zeros(0, np.int64), *columns.values()]))
    constant_offsets = np.cumsum([0, *map(len, constants)])
    text_offsets = np.concatenate((constant_offsets[:-1], value_offsets + constant_offsets[-1]))
    return pad_bytes(*constants, value_text), text_offsets, spans.ravel()


def _escape_strings(labels: LabelTable, codes: Ints) -> tuple[bytes, Ints]:
    """Return the strings as they stand between the quotes of JSON, and the offsets that delimit them."""
    data, offsets = labels.dictionary.gather(codes)
    text = data[: offsets[-1]]
    special = ((text < 0x20) | (text == ord('"')) | (text == ord("\\"))).nonzero()[0]
    if not len(special):
        return text.tobytes(), offsets
    growth = np.array([len(orjson.dumps(chr(byte))) - 3 for byte in range(ord("\\") + 1)])[text[special]]
    offsets = offsets + np.append(0, growth.cumsum())[special.searchsorted(offsets)]
    return orjson.dumps(text.tobytes().decode())[1:-1], offsets


@kernel
def _write_series(
    output: BytesOut,
    text: Bytes,
    text_offsets: Ints,
    spans: Ints,
    sample_counts: Ints,
    time_text: Bytes,
    time_offsets: Ints,
    time_indexes: Ints,
    value_text: Bytes,
    values: Floats,
) -> int:
    """`value_text` is `values` as a JSON array. Return the number of bytes written."""
    size, sample, value_start = 0, 0, 1
    span_count = len(spans) // len(sample_counts)
    for row in range(len(sample_counts)):
        for span in spans[row * span_count : (row + 1) * span_count - 1]:
            size = copy_bytes(output, size, text, text_offsets[span], text_offsets[span + 1])
        for position in range(sample_counts[row]):
            size = (
                put_word(output, size, _SAMPLE_START, 2) if position else put_word(output, size, _SAMPLE_START >> 8, 1)
            )
            start, end = time_offsets[time_indexes[sample]], time_offsets[time_indexes[sample] + 1] - 1
            end -= 2 * (load_word(time_text, end - 2) & 0xFFFF == _FRACTION_ZERO)
            size = put_word(output, copy_bytes(output, size, time_text, start, end), _VALUE_START, 2)
            # No number is shorter than `0.0`.
            value_end = value_start + 3
            while peek_byte(value_text, value_end) != _COMMA and peek_byte(value_text, value_end) != _CLOSING_BRACKET:
                value_end += 1
            if peek_byte(value_text, value_start) != _NULL_START:
                end = value_end - 2 * (load_word(value_text, value_end - 2) & 0xFFFF == _FRACTION_ZERO)
                size = copy_bytes(output, size, value_text, value_start, end)
            elif math.isnan(values[sample]):
                size = put_word(output, size, _NAN, 3)
            else:
                size = put_word(output, size, _POSITIVE_INFINITY if values[sample] > 0 else _NEGATIVE_INFINITY, 4)
            size = put_word(output, size, _SAMPLE_END, 2)
            sample, value_start = sample + 1, value_end + 1
        span = spans[(row + 1) * span_count - 1]
        size = copy_bytes(output, size, text, text_offsets[span], text_offsets[span + 1])
    return size

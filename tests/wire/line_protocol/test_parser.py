"""The line protocol's kernels, against a plain model."""

import math
import re
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metric_broker.model import limits
from metric_broker.model.batch import NO_X
from metric_broker.model.dtypes import DTYPES
from metric_broker.wire.line_protocol.parser import STRING_DTYPE_CODE, ParseError, parse_slices, unpack_spans
from metric_broker.wire.line_protocol.series_keys import SeriesKeyCache
from tests.support.bounds_checks import run_with_bounds_checks

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def build_token_pattern(delimiters):
    return rb"(?:[^%b\n]|(?<=\\)[%b])*" % (delimiters, delimiters)


SERIES_KEY = re.compile(rb"(%b)[ \t\r]*" % build_token_pattern(b" "))
STRING = rb'"(?:[^"\\]|\\.)*"(?=[ ,\r\n])'
FIELD = re.compile(
    rb"(%b)(?:=(?:(%b)|(%b)))?(,?)" % (build_token_pattern(b" ,="), STRING, build_token_pattern(b" ,\r")), re.DOTALL
)
TIME = re.compile(rb"[ \t\r]*(-?[0-9]+)?[ \t\r]*")
BOOLEANS = dict.fromkeys(b"t T true True TRUE".split(), 1) | dict.fromkeys(b"f F false False FALSE".split(), 0)
UNSTORABLE = ("unstorable",)


def parse_value_reference(text):
    """Return its type and its 64 bits; `UNSTORABLE` if it is only well formed; or None."""
    if re.fullmatch(rb"-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text):
        bits = struct.unpack("Q", struct.pack("d", float(text)))[0]
        return ("f64", bits) if math.isfinite(float(text)) else UNSTORABLE
    if re.fullmatch(rb"-?[0-9]+i", text):
        return ("i64", int(text[:-1]) % 2**64) if -(2**63) <= int(text[:-1]) < 2**63 else UNSTORABLE
    if re.fullmatch(rb"-?[0-9]+u", text):
        return ("u64", int(text[:-1])) if 0 <= int(text[:-1]) < 2**64 else UNSTORABLE
    if re.fullmatch(rb"[-+]?(nan|NaN|NAN|inf|Inf|INF|[iI]nfinity)", text):
        return UNSTORABLE
    return ("d8", BOOLEANS[text]) if text in BOOLEANS else None


def parse_reference(body, unit_ns):
    """Return the valid fields, and the start of the line of each error."""
    text, offset, points, error_offsets = body + b"\n", 0, [], []
    while offset < len(text):
        start = len(text) - len(text[offset:].lstrip(b" \t\r"))
        if text[start] in b"#\n":
            offset = text.index(b"\n", start) + 1
            continue
        series_key = SERIES_KEY.match(text, start)
        fields = [FIELD.match(text, series_key.end())]
        while fields[-1][4]:
            fields.append(FIELD.match(text, fields[-1].end()))
        offset = text.index(b"\n", fields[-1].end()) + 1
        time = TIME.fullmatch(text, fields[-1].end(), offset - 1)
        x = int(time[1]) * unit_ns if time and time[1] else None
        values = [
            (field[1], ("d16", field[2][1:-1]) if field[2] else parse_value_reference(field[3] or b""))
            for field in fields
        ]
        if time and 0 <= (x or 0) < 2**63 and all(name and value for name, value in values):
            points += [(series_key[1], name, *value, x) for name, value in values if value != UNSTORABLE]
            error_offsets += [start for _, value in values if value == UNSTORABLE]
        else:
            error_offsets.append(start)
    return points, error_offsets


def parse_body(body, unit_ns=1, row_count=1000):
    """Return the same, from the kernels."""
    cache, points, error_offsets = SeriesKeyCache(), [], []
    for part in parse_slices(body, unit_ns, row_count):
        valid = part.fields[part.fields["error"] == 0]
        parts = cache.get_parts(cache.intern(part.text, valid))
        for (series_key, name, code), x, y in zip(parts, valid["x"].tolist(), valid["y"].tolist(), strict=True):
            value = body[slice(*unpack_spans(y))] if code == STRING_DTYPE_CODE else y % 2**64
            points.append((series_key, name, DTYPES[code].y.name, value, None if x == NO_X else x))
        error_rows = part.fields["error"].nonzero()[0]
        assert all(map(part.describe_error, error_rows))
        error_offsets += part.fields["line_start"][error_rows].tolist()
    return points, error_offsets


def join_parts(*parts):
    return st.tuples(*(st.just(part) if isinstance(part, str) else part for part in parts)).map("".join)


names = st.lists(st.sampled_from(["a", "b", "°C", "eight_by", r"\ ", r"\,", r"\=", '"']), min_size=1, max_size=3)
names = names.map("".join)
values = st.one_of(
    st.floats().map(repr),
    st.from_regex(r"-?[0-9]{0,25}\.?[0-9]{0,25}([eE][+-]?[0-9]{0,3})?", fullmatch=True),
    join_parts(st.integers(-(2**64), 2**65).map(str), st.sampled_from("iu")),
    join_parts(st.sampled_from([2**63 - 1, 2**63, -(2**63), 2**64 - 1, 2**64]).map(str), st.sampled_from("iu")),
    st.sampled_from([*(word.decode() for word in BOOLEANS), "tRUE", "truer", "-t", "NaN", "+Inf", "-Infinity"]),
    join_parts('"', st.lists(st.sampled_from(["a", " ", ",", "\n", r"\"", "\\\\", "m v=1"])).map("".join), '"'),
)
tags = st.lists(join_parts(",", names, "=", names), max_size=2).map("".join)
times = st.just("") | join_parts(" ", (st.integers(-1, 2**31) | st.integers(0, 2**64)).map(str))
fields = st.lists(join_parts(names, "=", values), min_size=1, max_size=3).map(",".join)
lines = join_parts(names, tags, " ", fields, times, st.sampled_from(["\n", "\r\n", " \n\n", '\n# a="\n']))
bodies = st.lists(lines, max_size=6).map("".join).map(str.encode)
noise = st.lists(st.sampled_from([*(bytes([byte]) for byte in b' ,="\\\n\r\t#-.e1iut\0\xff'), b"m v=1"]), max_size=40)
units = st.sampled_from([1, 1000, 10**9, 3600 * 10**9])


@seeded
@given(bodies, units, st.integers(1, 5))
def test_lines_parse_as_in_the_model_in_slices_of_any_size(body, unit_ns, row_count):
    assert parse_body(body, unit_ns, row_count) == parse_reference(body, unit_ns)


@seeded
@given(bodies, noise.map(b"".join), st.integers(0, 200), st.integers(0, 5))
def test_corrupted_lines_parse_as_in_the_model(body, inserted, offset, removed_count):
    body = body[:offset] + inserted + body[offset + removed_count :]
    assert parse_body(body) == parse_reference(body, 1)


@seeded
@given(noise.map(b"".join))
def test_noise_parses_as_in_the_model(body):
    assert parse_body(body) == parse_reference(body, 1)


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        (b"m", ParseError.NO_FIELDS, "fields"),
        (b"m v", ParseError.FIELD, 'field "v"'),
        (b"m v=1,", ParseError.FIELD, "name=value"),
        (b"m v=NaN", ParseError.NOT_FINITE, 'field "v" has the value "NaN"'),
        (b"m v=1,w=1.5i", ParseError.VALUE, 'field "w" has the value "1.5i"'),
        (b"m v=1e999", ParseError.VALUE_RANGE, "1e999"),
        (b"m v=-1u", ParseError.VALUE_RANGE, "-1u"),
        (b'm v="open', ParseError.STRING, "quote"),
        (b"m v=1 1.5", ParseError.TIME, '"1.5"'),
        (b"m v=1 -1", ParseError.TIME_RANGE, '"-1"'),
        (b"m v=1 9223372036854775808", ParseError.TIME_RANGE, "9223372036854775808"),
        (b"m v=1,w=2 1743588000", ParseError.TIME_IN_1970, "precision"),
        pytest.param(b"m" * limits.NAME_CHARACTERS + b" v=1", ParseError.LONG_SOURCE, "1000", id="long"),
        pytest.param(b"m v=1" + b",v=1" * limits.FIELDS_PER_LINE, ParseError.TOO_MANY_FIELDS, "10000", id="wide"),
        (b'm v=bad,s="text\nm looks_like_a_line=1\n"', ParseError.VALUE, '"bad"'),
    ],
)
def test_an_invalid_line_names_its_cause_and_does_not_affect_its_neighbors(line, error, message):
    (part,) = parse_slices(b"m v=1\n" + line + b"\nm v=2", None, 1000)
    assert part.fields["error"].tolist() == [0, error, 0]
    assert message in part.describe_error(1)


def test_a_string_with_too_long_a_source_is_skipped_and_its_line_kept():
    (part,) = parse_slices(b"m v=1," + b"s" * limits.NAME_CHARACTERS + b'="text"', 1, 1000)
    assert (part.fields["error"].tolist(), part.skipped_string_count) == ([0], 1)


def test_the_densest_bodies_fit_their_slices():
    assert parse_body(b"m\n" * 100 + b"m") == ([], list(range(0, 201, 2)))
    widest = b"m v=1" + b",v=1" * (limits.FIELDS_PER_LINE - 1)
    body = b"m v=1\n" * 9 + widest + b"\n" + widest
    assert len(parse_body(body, row_count=10)[0]) == 9 + 2 * limits.FIELDS_PER_LINE


def test_series_keep_their_indexes_while_the_cache_grows():
    cache = SeriesKeyCache()

    def intern_hosts(count):
        (part,) = parse_slices(b"".join(b"measurement,host=%d v=1,v=1i\n" % host for host in range(count)), 1, 50_000)
        return cache.intern(part.text, part.fields).tolist()

    assert intern_hosts(10) == list(range(20))
    assert intern_hosts(5000) == intern_hosts(5000) == list(range(10_000))


def test_no_input_makes_the_kernels_index_out_of_bounds():
    run_with_bounds_checks(__file__, "tests/kernels/test_tables.py", "-k", "not out_of_bounds")

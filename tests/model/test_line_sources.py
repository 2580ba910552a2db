"""The sources, names, metrics and labels of line protocol's fields."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metric_broker.model.errors import BadRequestError
from metric_broker.model.line_sources import (
    build_line_source,
    parse_bucket_name,
    parse_line_source,
    parse_stored_source,
)
from metric_broker.model.text_states import is_storable_text

names = st.text('ab ,="°', min_size=1, max_size=4)


def test_a_source_has_sorted_tags_and_keeps_its_escapes():
    assert parse_line_source(b"m,b=2,a-=0,a=1", b"v").source == "m,a=1,a-=0,b=2 v"
    assert parse_line_source(rb"m,a=b\ c", b"d").source != parse_line_source(b"m,a=b", rb"c\ d").source
    assert parse_line_source(rb"m\,n,z=\=,a=x\,y", b"v").source == r"m\,n,a=x\,y,z=\= v"
    assert parse_line_source(b"m", b"v", "my db") == (r"m v db=my\ db", "m v", "m_v", {"db": "my db"})


@pytest.mark.parametrize("key", [b",a=1", b"m,", b"m,a", b"m,a=", b"m,=1", b"m,a=1=2", b"m,a=1,a=2", b"m\xff"])
def test_an_invalid_series_key_is_rejected(key):
    with pytest.raises(BadRequestError):
        parse_line_source(key, b"v")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(names, st.dictionaries(names, names, max_size=3), names)
def test_unescaped_parts_come_back_from_their_source(measurement, tags, field):
    built = build_line_source(measurement, tags, field)
    assert (built.metric, built.labels) == (f"{measurement}_{field}", tags)
    assert parse_stored_source(built.source) == built


@pytest.mark.parametrize("source", ["", "flow", "a b c", "m v=1", "m,a v", "m a,b", " v", "m "])
def test_other_sources_are_not_line_protocol(source):
    assert parse_stored_source(source) is None


def test_a_bucket_of_hex_digits_and_hyphens_is_never_a_name():
    buckets = ["000C", "0064-00c7/autogen", "feed-", "telegraf", "telegraf/", "telegraf/autogen", "telegraf/weekly"]
    assert list(map(parse_bucket_name, buckets)) == [None] * 3 + ["telegraf"] * 3 + ["telegraf/weekly"]


def test_timestamps_are_no_states_but_versions_are():
    timestamps = ["2026-11-02T10:00:00.5Z", "2026-11-02 10:00+01:00", "02.11.2026 9:00", "11/2/2026, 9:00:00 AM"]
    assert not any(map(is_storable_text, timestamps))
    assert all(map(is_storable_text, ["", "RUNNING", "1.2.3", "2026-11-02", "10:00", "192.168.1.20:80"]))

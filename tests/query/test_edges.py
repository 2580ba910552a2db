"""Evenly spaced x and the edges of buckets, against Python's integers and pandas' calendars."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from metric_broker.model.numbers import MAX, decode_float_x
from metric_broker.model.times import HOUR, format_time, parse_time
from metric_broker.query.axis import Bounds
from metric_broker.query.edges import BucketLayout, generate_spaced_xs
from tests.query.samples import MAX_DOUBLE


def build_time_edges(start, until, every, timezone="UTC"):
    return [
        format_time(edge) for edge in BucketLayout(Bounds.parse(start, until), every, timezone).build_edges().tolist()
    ]


def build_float_edges(start, until, every):
    return decode_float_x(BucketLayout(Bounds.parse(start, until), every, "UTC").build_edges()).tolist()


def test_spaced_times_are_exact_and_round_down():
    random = np.random.default_rng(1)
    for start, until in [(0, MAX), (5, 5), (5, 7), *np.sort(random.integers(MAX, size=(30, 2))).tolist()]:
        bounds, steps = Bounds(start, until - 1, True), int(random.integers(1, 2000))
        assert generate_spaced_xs(bounds, steps).tolist() == [
            start + (until - start) * i // steps for i in range(steps + 1)
        ]
        rounded_up = [start - (start - until) * i // steps for i in range(steps + 1)]
        assert generate_spaced_xs(bounds, steps, round_up=True).tolist() == rounded_up
        assert generate_spaced_xs(bounds, 0).tolist() == [start]


@pytest.mark.parametrize(
    ("start", "until"), [(0, 1), (-MAX_DOUBLE, MAX_DOUBLE), (-5e-324, 5e-324), (0.1, 0.1), (-7, -1e-9)]
)
def test_spaced_floats_ascend_from_end_to_end(start, until):
    xs = decode_float_x(generate_spaced_xs(Bounds.parse(start, until), 8)).tolist()
    assert (xs[0], xs[-1], xs) == (start, until, sorted(xs))
    assert xs == pytest.approx([start * (1 - i / 8) + until * (i / 8) for i in range(9)])


@pytest.mark.parametrize("timezone", ["UTC", "America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu"])
@pytest.mark.parametrize(
    ("every", "frequency"), [("1d", "D"), ("3d", "3D"), ("1w", "7D"), ("1mo", "MS"), ("5mo", "5MS")]
)
def test_days_weeks_and_months_follow_the_calendar(timezone, every, frequency):
    starts = pd.date_range("2011-02-01", "2017-01-01", freq=frequency).tz_localize(timezone).as_unit("ns").asi8.tolist()
    until = starts[-1] + 1
    assert BucketLayout(Bounds(starts[0], until - 1, True), every, timezone).build_edges().tolist() == [*starts, until]


def test_a_month_from_the_31st_returns_to_the_31st():
    edges = build_time_edges("2024-01-31T06:00:00.5Z", "2024-04-01T00:00:00Z", "1mo")
    assert edges[:-1] == [f"2024-{day}T06:00:00.5Z" for day in ("01-31", "02-29", "03-31")]


def test_days_start_at_midnight_after_a_first_day_that_had_none():
    edges = build_time_edges("2018-11-04T01:00:00-02:00", "2018-11-06T00:00:00-02:00", "1d", "America/Sao_Paulo")
    assert edges == ["2018-11-04T03:00:00Z", "2018-11-05T02:00:00Z", "2018-11-06T02:00:00Z"]


def test_a_day_that_a_country_skipped_has_no_bucket():
    bounds = Bounds.parse("2011-12-29T00:00:00-10:00", "2012-01-01T00:00:00+14:00")
    edges = BucketLayout(bounds, "1d", "Pacific/Apia").build_edges()
    assert np.diff(edges).tolist() == [24 * HOUR] * 2


def test_24_hours_ignore_the_calendar_and_the_last_bucket_is_cut_short():
    edges = build_time_edges("2013-03-10T05:00:00Z", "2013-03-11T06:00:00Z", "24h", "America/New_York")
    assert edges == ["2013-03-10T05:00:00Z", "2013-03-11T05:00:00Z", "2013-03-11T06:00:00Z"]


@pytest.mark.parametrize("every", ["1mo", "1w", "100000h", f"{MAX}ns", "106751d", f"{'9' * 19}mo"])
def test_buckets_reach_the_end_of_time_without_wrapping(every):
    edges = BucketLayout(Bounds(0, MAX - 1, True), every, "Pacific/Kiritimati").build_edges().tolist()
    assert (edges[0], edges[-1]) == (0, MAX)
    assert all(start < until for start, until in pairwise(edges))


def test_a_decimal_step_adds_no_bucket_through_rounding():
    for hundredths in range(1, 100):
        for start, count in [(0, 3), (0, 7), (-50, 10), (100_000, 29)]:
            edges = build_float_edges(start / 100, (start + count * hundredths) / 100, hundredths / 100)
            assert len(edges) == count + 1


def test_float_buckets_may_span_every_double():
    assert build_float_edges(-1.5e308, 1.5e308, 1e308) == pytest.approx([-1.5e308, -0.5e308, 0.5e308, 1.5e308])
    assert build_float_edges(0, 1, 1e308) == [0, 1]
    assert build_float_edges(2, 2, 0.5) == [2, 2]
    assert build_float_edges(0, 2.5, 1) == [0, 1, 2, 2.5]


@pytest.mark.parametrize("timezone", ["Europe/Berlin", "America/New_York", "Australia/Adelaide", "Asia/Kathmandu"])
@pytest.mark.parametrize("hours", [2, 3, 4, 6, 8, 12])
def test_shifts_keep_their_local_hours(timezone, hours):
    local = pd.date_range("2026-01-01 06:00", "2027-01-01", freq=f"{hours}h")
    is_first_occurrence = np.ones(len(local), np.bool_)
    starts = local.tz_localize(timezone, ambiguous=is_first_occurrence, nonexistent="shift_forward").as_unit("ns").asi8
    edges = BucketLayout(Bounds(int(starts[0]), int(starts[-1]), True), f"{hours}h", timezone).build_edges()
    assert edges[:-1].tolist() == starts.tolist()


def test_a_night_shift_is_shorter_or_longer_at_a_clock_change():
    for start, night_hours in (("2027-03-27T14:00:00+01:00", 7), ("2027-10-30T14:00:00+02:00", 9)):
        first_x = parse_time(start)
        edges = BucketLayout(Bounds(first_x, first_x + 30 * HOUR, True), "8h", "Europe/Berlin").build_edges()
        assert (np.diff(edges)[:3] // HOUR).tolist() == [8, night_hours, 8]


@pytest.mark.parametrize("hours", [1, 5])
def test_other_hours_have_a_fixed_length(hours):
    bounds = Bounds.parse("2027-10-30T00:00:00Z", "2027-11-01T12:00:00Z")
    assert set(np.diff(BucketLayout(bounds, f"{hours}h", "Europe/Berlin").build_edges())) == {hours * HOUR}

"""Dates and times without an offset are local, and the buckets of a relative range start on a round local time."""

from zoneinfo import ZoneInfo

import pytest

from metric_broker.cli.arguments import align_to_bucket, parse_x
from metric_broker.model.times import format_time, parse_time


@pytest.mark.parametrize(
    ("text", "timezone", "expected"),
    [
        ("2027-01-06", None, "2027-01-06T00:00:00Z"),
        ("2027-01-06", "Europe/Berlin", "2027-01-05T23:00:00Z"),
        ("2027-07-06 08:30", "Europe/Berlin", "2027-07-06T06:30:00Z"),
        ("2027-01-06T08:30:01.5", "-05:00", "2027-01-06T13:30:01.5Z"),
        ("2027-01-06T08:30:00Z", "Europe/Berlin", "2027-01-06T08:30:00Z"),
        ("2024-09-08", "America/Santiago", "2024-09-08T04:00:00Z"),  # The day starts at 01:00.
    ],
)
def test_a_time_without_an_offset_is_in_the_timezone(text, timezone, expected):
    assert parse_x(text, "--from", timezone) == expected


@pytest.mark.parametrize(
    ("instant", "every", "timezone", "expected"),
    [
        ("2027-01-08T13:47:11.3Z", "500ms", "UTC", "2027-01-08T13:47:11Z"),
        ("2027-01-08T13:47:11.3Z", "15m", "UTC", "2027-01-08T13:45:00Z"),
        ("2027-01-08T13:47:11.3Z", "1h", "Asia/Kolkata", "2027-01-08T13:30:00Z"),
        ("2027-01-08T13:47:11.3Z", "1d", "Europe/Berlin", "2027-01-07T23:00:00Z"),
        ("2027-01-08T13:47:11.3Z", "1w", "Europe/Berlin", "2027-01-03T23:00:00Z"),
        ("2027-05-08T13:47:11.3Z", "3mo", "Europe/Berlin", "2027-03-31T22:00:00Z"),
        ("2026-10-25T09:10:00Z", "8h", "Europe/Berlin", "2026-10-25T07:00:00Z"),
        ("2026-10-25T01:30:00Z", "1h", "Europe/Berlin", "2026-10-25T01:00:00Z"),
    ],
)
def test_a_relative_start_is_rounded_down_in_local_time(instant, every, timezone, expected):
    assert format_time(align_to_bucket(parse_time(instant), every, ZoneInfo(timezone))) == expected


def test_daily_buckets_start_at_local_midnight(run, domain):
    domain.publish("000C:4F01", ["2027-01-05T23:30:00Z", "2027-01-06T23:30:00Z"], [1, 2])
    options = ["query", "000C", "--every", "1d", "--timezone", "Europe/Berlin"]
    rows = run(*options, "--from", "2027-01-06", "--until", "2027-01-08").rows
    assert [(row[2], float(row[3])) for row in rows] == [("2027-01-05T23:00:00Z", 1), ("2027-01-06T23:00:00Z", 2)]
    assert {row[2][11:] for row in run(*options, "--from", "-3d").rows} <= {"22:00:00Z", "23:00:00Z"}

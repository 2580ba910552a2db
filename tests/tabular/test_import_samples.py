"""The public sample files give the expected values that their SOURCES.md lists."""

import numpy as np
import pytest

from tests.support.requirements import require_sample_data


def read_expected_summary(row_name):
    """Return the first and last x, the count, the min and the max from a row of the table."""
    lines = (require_sample_data() / "SOURCES.md").read_text().splitlines()
    [cells] = [line[2:].split(" | ") for line in lines if line.startswith(f"| {row_name}")]
    return cells[4], cells[5], int(cells[7]), float(cells[8]), float(cells[9])


def summarize_points(points, format_x):
    values = [y for _, y in points]
    return format_x(points[0][0]), format_x(points[-1][0]), len(points), min(values), max(values)


@pytest.mark.parametrize(
    ("name", "repeated"),
    [
        ("machine_temperature_system_failure", ("2014-01-07T02:00:00Z", 94.13972336)),
        ("ambient_temperature_system_failure", None),
        ("ec2_request_latency_system_failure", ("2014-03-09T03:00:00Z", 47.09)),
        ("speed_7578", None),
        ("occupancy_t4013", ("2015-09-10T05:33:00Z", 8.94)),
    ],
)
def test_single_sensors(files, name, repeated):
    path = require_sample_data() / "nab" / f"{name}.csv"
    if repeated:
        message = files.expect_error(path)
        assert f"two values at {repeated[0]}" in message
        assert "--replace" in message
    files.load(path, *(["--replace"] if repeated else []))
    points = files.read_points()[name]
    assert summarize_points(points, lambda x: x.replace("T", " ")[:-1]) == read_expected_summary(f"{name}.csv")
    assert repeated is None or repeated in points


def read_named_points(files, report, name):
    [address] = [entry["address"] for entry in report["series"] if entry["name"] == name]
    return files.domain.read_points(address)


def test_stacked_stations(files):
    path = require_sample_data() / "nyc-weather" / "weather.csv"
    assert "--by origin" in files.expect_error(path)
    assert "--by origin" in files.expect_error(path, "--replace")
    report = files.load(path, "--by", "origin")
    for station in ("EWR", "JFK", "LGA"):
        points = read_named_points(files, report, f"{station} temp")
        assert summarize_points(points, str) == read_expected_summary(f"weather.csv, `origin` {station}")
    assert '20,778 empty cells in column "wind_gust"' in report["left_out"]

    points = read_named_points(files, files.load(path, "--skip", "origin", "--replace"), "temp")
    assert summarize_points(points, str) == read_expected_summary("weather.csv, read as one")
    assert points[0] == ("2013-01-01T06:00:00Z", 39.92)


def test_local_time_in_four_columns_agrees_with_the_files_own_utc(files):
    path = require_sample_data() / "nyc-weather" / "weather.csv"
    local = [part for name in ("year", "month", "day", "hour") for part in ("--x", name)]
    local += ["--by", "origin", "--timezone", "America/New_York"]
    assert "2013-11-03T01:00:00 occurs twice" in files.expect_error(path, *local)
    by_local = files.load(path, *local, "--repeated-hour", "in-order", "--prefix", "local ")
    by_utc = files.load(path, "--by", "origin")
    assert read_named_points(files, by_local, "local JFK temp") == read_named_points(files, by_utc, "JFK temp")


@pytest.mark.parametrize(("name", "column", "columns"), [("Baseline6kW", "Sys1Wac_Avg", 51), ("MET", "Temp_C_Avg", 21)])
def test_logger_files(files, name, column, columns):
    report = files.load(require_sample_data() / "pecos-pv" / f"{name}_2015_11_11.dat")
    assert len(report["series"]) == columns - 1

    def format_as_in_file(x):
        return f"{x[5:7]}/{x[8:10]}/{x[:4]} {int(x[11:13])}:{x[14:16]}"

    assert summarize_points(read_named_points(files, report, column), format_as_in_file) == read_expected_summary(name)


def test_a_curve_with_no_header_and_a_float_x(files):
    path = require_sample_data() / "pvlib-iv" / "ivtools_numdiff.csv"
    assert "--x" in files.expect_error(path)
    report = files.load(path, "--x", "2")
    assert [(entry["dtype"], entry["points"]) for entry in report["series"]] == [("f32_f64", n) for n in (52, 48, 48)]
    first, last, *rest = read_expected_summary("ivtools_numdiff.csv")
    expected = (float(np.float32(first)), float(np.float32(last)), *rest)
    assert summarize_points(files.read_points()["ivtools_numdiff 1"], float) == expected

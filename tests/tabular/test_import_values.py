"""What a file says about its values is kept, and what is no reading is not stored."""

import gzip
import os
import subprocess
from datetime import datetime

import openpyxl
import pytest

from tests.support.cli import run_cli
from tests.support.server import COMMAND
from tests.tabular.harness import A, B, format_minute


def build_column(values):
    return "time,level\n" + "".join(f"{format_minute(x)},{y}\n" for x, y in enumerate(values))


@pytest.mark.parametrize(
    ("readings", "sentinel"),
    [
        ([11.5, 12.5], "-9999"),
        ([0, 50_000], "-9999"),
        ([10, 350], "999"),
        ([21.5, 22], "-127"),
        ([21.5, 22], "6553.5"),
        ([1003, 1020], "-999.9"),
        ([1.5, 2], "9.91e+37"),
    ],
)
def test_a_sentinel_is_an_error_that_names_both_options(files, readings, sentinel):
    content = build_column([readings[0], sentinel, readings[1]])
    message = files.expect_error(content)
    assert f"--missing {sentinel}" in message and f"--keep {sentinel}" in message and "row 3" in message
    files.load(content, "--missing", sentinel)
    assert files.read_values() == {"level": readings}
    assert files.load(content, "--keep", sentinel)["points"] == 3


@pytest.mark.parametrize("values", [[1003, 999, 1020], [999], [700, 999], [-120, -127, -60], [9990, 9999], [3, 99]])
def test_a_reading_that_only_looks_like_a_sentinel_is_stored(files, values):
    files.load(build_column(values))
    assert files.read_values() == {"level": values}


def test_a_sentinel_is_judged_by_its_own_series_and_may_be_skipped_in_one_column(files):
    assert '"wind" has 999' in files.expect_error(
        f"time,tag,value\n{A},hPa,999\n{A},wind,999\n{B},hPa,1001\n{B},wind,3\n"
    )
    files.load(f"time,pressure,wind\n{A},999,999\n{B},1001,3\n", "--missing", "wind=999")
    assert files.read_values() == {"pressure": [999, 1001], "wind": [3]}


@pytest.mark.parametrize(
    "content",
    [
        f"time,temp,flow\n,°C,m3/h\n{A},41.5,12\n",
        f"time,temp,flow\n[UTC],[°C],[m3/h]\n{A},41.5,12\n",
        f"Units,°C,m3/h\ntime,temp,flow\n{A},41.5,12\n",
        f"TOA5,CR1000,x\nTIMESTAMP,temp,flow\nTS,°C,m3/h\n,Avg,Smp\n{A},41.5,12\n",
        f"time,temp (°C),flow [m3/h]\n{A},41.5,12\n",
        f'time,"temp, °C (S/N: 1)",flow in m3/h\n{A},41.5,12\n',
        f"time,temp,flow\n{A},41.5 °C,12m3/h\n",
        f"time;temp;flow\n{A};41,5\xa0°C;12,0 m3/h\n",
        f"time,temp,temp_unit,flow,flow_unit\n{A},41.5,°C,12,m3/h\n",
    ],
)
def test_units_are_kept(files, content):
    files.load(content)
    assert [series["unit"] for series in files.list_series().values()] == ["°C", "m3/h"]
    assert list(files.read_values().values()) == [[41.5], [12]]


def test_mixed_units_are_an_error_in_the_file_and_against_the_stored_series(files):
    assert '"W" and "kW"' in files.expect_error(build_column(["950 W", "1.2 kW"]))
    assert '"W" and "kW"' in files.expect_error(f"time,level,unit\n{A},950,W\n{B},1.2,kW\n")
    files.load(build_column(["950 W"]))
    assert 'the unit "W"' in files.expect_error(f"time,level\n{B},1.2 kW\n")


@pytest.mark.parametrize(
    "header",
    [
        '"Date Time, GMT+02:00",temp',
        "Time (UTC+2),temp",
        "Time (Europe/Helsinki),temp",
        "time,temp\nUTC+0200,°C",
        "Time zone: UTC+2\ntime,temp",
    ],
)
def test_an_offset_in_the_header_applies_unless_timezone_is_passed(files, header):
    files.load(f"{header}\n2024-03-01 12:00,1\n")
    files.load(f"{header}\n2024-03-01 10:01,1\n", "--timezone", "UTC")
    assert files.read_points() == {"temp": [(A, 1), (B, 1)]}


def test_a_list_is_no_number_but_thousands_are(files):
    report = files.load(f'time,field1,raw,total\n{A},3.91,,"12,345,678"\n{B},3.88,"204,207,203","123,456,789"\n')
    assert files.read_values() == {"probe field1": [3.91, 3.88], "total": [12_345_678, 123_456_789]}
    assert files.list_series()["probe field1"]["metric"] == "field1"
    assert report["left_out"][0].startswith('column "raw": lists')


def test_a_comment_may_span_lines_or_be_absent(files):
    files.load(f'time,level,note\r\n{A},1.5,"checked\r\nvalve, pump, fan"\r\n{B},1.75\r\n')
    assert files.read_values() == {"level": [1.5, 1.75]}


def test_final_cells_that_only_the_first_row_has(files):
    files.load(f"time,temp,Serial Number\n{format_minute(0)},4.5,0123\n{A},4\n{B},3.5\n")
    assert files.read_values()["temp"] == [4.5, 4, 3.5]


def test_a_column_of_zones_needs_timezone_and_stays_out_of_the_series(files):
    content = "time,flow,z,flow_cd\n2024-03-01 05:00,1,EST,P\n2024-04-01 06:00,2,EDT,P\n"
    assert "--timezone" in files.expect_error(content)
    files.load(content, "--timezone", "America/New_York")
    assert files.read_points()["flow"] == [(A, 1), ("2024-04-01T10:00:00Z", 2)]


def test_a_short_table_below_a_long_preamble(files):
    preamble = (
        "Version\t2\nDate\t2025/04/14\n***End***\t\nChannels\t2\t\t\nSamples\t3\t3\t\nX0\t0.0\t0.0\t\n***End***\n"
    )
    files.load(f"{preamble}X_Value\tLoad\tComment\n0.0\t1.25\n0.5\t1.5\ttouched\n1.0\t1.75\n")
    assert files.read_points() == {"Load": [(0, 1.25), (0.5, 1.5), (1, 1.75)]}


def test_a_soil_temperature_is_not_taken_for_the_time(files):
    files.load("TIMESTAMP_START,TS_1\n202403011000,8.25\n")
    assert files.read_points() == {"TS_1": [(A, 8.25)]}


def test_texts_beyond_the_limits_are_counted(files):
    report = files.load(build_column([*(f"E{number}" for number in range(1001)), "x" * 101, "E0"]), "--value", "level")
    assert (report["points"], report["left_out"][0][:7]) == (1001, "2 texts")


def test_a_workbook_is_read_by_sheet(files):
    workbook = openpyxl.Workbook()
    for row in (
        ["Boiler log"],
        [],
        ["time", "temp", "on"],
        [datetime(2024, 3, 1, 10), 1.234, True],
        [datetime(2024, 3, 2), 7],
    ):
        workbook.active.append(row)
    workbook.create_sheet("Read me", 0).append(["Exported by", "the logger"])
    workbook.active = 1
    workbook.save(path := files.directory / "log.xlsx")
    files.load(path)
    assert files.read_points() == {"temp": [(A, 1.234), ("2024-03-02T00:00:00Z", 7)], "on": [(A, 1)]}
    sheet = workbook.create_sheet("North")
    for row in (["date", "time", "value"], [datetime(2024, 3, 1).date(), datetime(2024, 3, 1, 10, 1).time(), 5]):
        sheet.append(row)
    workbook.save(path)
    assert "--sheet" in files.expect_error(path) and "'North'" in files.expect_error(path, "--sheet", "South")
    files.load(path, "--sheet", "north")
    assert files.read_points()["log North"] == [(B, 5)]
    assert "workbook" in files.expect_error(path.read_bytes()[:200])


def test_a_merged_cell_identifies_the_sensor_in_each_of_its_rows(files):
    workbook = openpyxl.Workbook()
    for row in (["room", "time", "value"], ["attic", A, 1], [None, B, 2], ["cellar", A, 3]):
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A3")
    workbook.save(path := files.directory / "rooms.xlsx")
    files.load(path)
    assert files.read_values() == {"attic": [1, 2], "cellar": [3]}


def test_standard_input_may_be_compressed_and_needs_a_name_for_a_generic_column(files):
    command = ["import", "-", "--group", files.group]
    run_cli(files.domain, *command, stdin=gzip.compress(f"time,temp\n{A},1\n".encode()))
    assert "--prefix" in run_cli(files.domain, *command, stdin=f"time,value\n{A},2\n", exit_code=1).stderr
    run_cli(files.domain, *command, "--prefix", "north", stdin=f"time,value\n{A},2\n")
    assert files.read_values() == {"temp": [1], "north": [2]}


def test_a_name_that_the_locale_cannot_print_does_not_fail_the_command(files):
    command = [*COMMAND, "import", files.write(f"time,Kühlraum °C\n{A},4.5\n"), "--group", files.group]
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([*command, *files.server_options], env=ascii_locale, check=True, capture_output=True)
    assert files.read_values() == {"Kühlraum °C": [4.5]}

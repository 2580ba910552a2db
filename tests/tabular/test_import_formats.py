"""Files as people save them give the clean file's points, or an error that names the option that settles it."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from tests.tabular.harness import A, B

CLEAN = f"time,temp,flow\n{A},1.5,1234.5\n{B},-2,7\n"
SEMICOLONS = CLEAN.replace(",", ";")
LAYOUTS = {
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": f"Kühlraum in °C\n{CLEAN}".encode("cp1252"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands gaps": SEMICOLONS.replace(".", ",").replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "spaces and quotes": CLEAN.replace("1.5", '"1.5"').replace(",", ", "),
    "exponents": CLEAN.replace("1.5", "1.500E+00"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "titles": f'"Boiler, north\nside"\n\nExported,{A},\nSerial,1234,\nTime zone,UTC,\n' + CLEAN,
    "units": CLEAN.replace("flow\n", "flow\n,°C,l/s\n"),
    "full units": CLEAN.replace("flow\n", "flow\nUTC,[°C],[l/s]\n"),
    "group names": "When,Boiler,Boiler\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "trailing delimiters": CLEAN.replace(".5\n", ".5,\n").replace("7\n", "7,\n"),
    "two columns": CLEAN.replace("time", "day,clock").replace("T", ",").replace("Z", ""),
    "three columns": CLEAN.replace("time", "day,clock,half").replace("T", ",").replace("Z", ",AM"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_clean_files_points(files, layout):
    files.load(LAYOUTS[layout])
    assert files.read_points() == {"temp": [(A, 1.5), (B, -2)], "flow": [(A, 1234.5), (B, 7)]}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024-03-13 15:30:00.123456789+05:30", "2024-03-13T10:00:00.123456789Z"),
        ("2024/3/13 9:05:00,5 -0100", "2024-03-13T10:05:00.5Z"),
        ("13.03.2024 24:00", "2024-03-14T00:00:00Z"),
        ("3/13/2024 12:05 AM", "2024-03-13T00:05:00Z"),
        ("3/13/24 12:05:01 pm", "2024-03-13T12:05:01Z"),
        ("Mar 1, 2024, 1:05\u202fPM", "2024-03-01T13:05:00Z"),
        ("Fri, 01 Mar 2024 10:00:00 GMT", A),
        ("01-Mar-24 10:00", A),
        ("20240301T100000Z", A),
        ("202403011000", A),
        ("1709287200", A),
        ("1709287200000", A),
        ("1709287200000000", A),
        ("1.7092872E+09", A),
        ("1709287200000000001", "2024-03-01T10:00:00.000000001Z"),
        ("1709287200.000000001", "2024-03-01T10:00:00.000000001Z"),
    ],
)
def test_times_are_read_exactly(files, cell, expected):
    files.load(f'time,temp\n"{cell}",1\n')
    assert files.read_points() == {"temp": [(expected, 1)]}


@pytest.mark.parametrize(
    ("content", "options", "x", "y"),
    [
        ("time,temp\n01/03/2024 10:00,1", ["--time-format", "day-first"], A, 1),
        ("time,temp\n03.01.2024 10:00,1", ["--time-format", "%m.%d.%Y %H:%M"], A, 1),
        ("time,temp\n24/03/01 10:00,1", ["--time-format", "year-first"], A, 1),
        ("time,temp\n2024 061 10h,1", ["--time-format", "%Y %j %Hh"], A, 1),
        ("time,temp\n2024030110,1", ["--time-format", "compact"], A, 1),
        ("time,temp\n45352.4166666667,1", ["--time-format", "excel"], A, 1),
        ("time,temp\n60,1", ["--time-format", "epoch-s"], "1970-01-01T00:01:00Z", 1),
        ("time,temp\n60,1", ["--time-format", "number"], 60, 1),
        ("time_ms,temp\n1709287200,1", ["--time-format", "epoch-s"], A, 1),
        ("volts,temp\n0.1,1", ["--x", "1"], 0.10000000149011612, 1),
        (f"start,end,temp\n{A},{B},1", ["--x", "end"], B, 1),
        ("Time zone: Eastern\ntime,temp\n2024-03-01 05:00,1", ["--timezone", "-05:00"], A, 1),
        ("time,temp\n2024-10-27 02:30,1", ["--repeated-hour", "later"], "2024-10-27T01:30:00Z", 1),
        ("time,temp\n2024-10-27 02:30,1", ["--repeated-hour", "earlier"], "2024-10-27T00:30:00Z", 1),
        ("time,temp\n2024-03-31 02:30,1", ["--timezone", "+01:00"], "2024-03-31T01:30:00Z", 1),
        (f"time;temp\n{A};1.234", ["--decimal", "comma"], A, 1234),
        (f"time\ttemp\n{A}\t1,234", ["--decimal", "comma"], A, 1.234),
        (f'time,temp\n{A},"1,234"', ["--decimal", "point"], A, 1234),
        (f"time;temp;other\n{A};1,5;2.5", ["--decimal", "comma"], A, 1.5),
        (f"time,temp\n{B},<0.5\n{A},1", ["--missing", "<0.5"], A, 1),
        (f"time,temp\nsoon,2\n{A},1", ["--skip-bad-rows"], A, 1),
        (f"when,7\n{A},1", ["--header", "1"], A, 1),
        (f"time,temp\ndatetime,float\n{A},1", ["--header", "1"], A, 1),
        ("time (EST),temp\n2024-03-01 05:00,1", ["--timezone", "America/New_York"], A, 1),
        ("time,tz,temp\n2024-03-01 12:00,+02:00,1", ["--x", "time", "--x", "tz"], A, 1),
        (f"time temp\n{A} 1", ["--delimiter", " "], A, 1),
        (f"time,温度、室内\n{A},1".encode("shift_jis"), ["--encoding", "shift_jis"], A, 1),
    ],
)
def test_what_is_ambiguous_is_rejected_with_the_option_that_resolves_it(files, content, options, x, y):
    zone = ["--timezone", "Europe/Berlin"] if " 02:30" in str(content) else []
    assert options[0] in files.expect_error(content, *zone)
    files.load(content, *zone, *options)
    assert list(files.read_points().values()) == [[(x, y)]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no rows of data"),
        ("time,temp\n", "no rows of data"),
        (f"time,note\n{A},fine\n", "no values"),
        (f"time,temp\n{A},1\n2024-02-30T00:00:00Z,2\n", 'Row 3: the x "2024-02-30'),
        ("time,temp\n1969-12-31T23:59:59Z,2\n", "1970"),
        ("time,temp\n2024-03-01 10:00 EST,2\n", "EST"),
        ("time,temp\n13/01/2024,1\n01/14/2024,2\n", "could be day-first or month-first"),
        ("time,temp\n1709287200,1\n1709287260,1\n1709287320000,2\n", "Row 4"),
        ("day,clock,temp\n2024-03-01,10:00,1\n2024-03-02,,2\n", "Row 3"),
        (f"time,temp\n{A},1,5\n{B},2,5\n", "header in row 1 has 2 cells"),
        (f'time,temp,note\n{A},1,"open\n{B},2,fine\n', "quote"),
        ("x,temp\n16777216,1\n16777217,2\n", "rounded to f32"),
        ("#DIV/0!,0.5\n4.5,1.5\n4.4,2.5\n", "could be the header or data"),
        (pa.table({}), "no rows of data"),
        (f"time,temp\n{A},1\n".encode() * 1000 + b"\x81,1,2\n", "--encoding"),
        (b"PAR1 cut short", "Parquet"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_invalid_file_is_rejected_with_its_cause(files, content, words):
    assert words in files.expect_error(content)


def test_invalid_utf8_after_the_detection_sample_is_rejected(files):
    valid_rows = f"{A},1,{'é' * 500}\n".encode() * 2500
    assert "--encoding" in files.expect_error(b"time,temp,note\n" + valid_rows + f"{B},2,é\n".encode("cp1252"))


def test_a_late_row_settles_the_order_of_day_and_month_and_the_decimal_mark(files, small_chunks):
    rows = [f"01/03/2024 {index // 60}:{index % 60:02};1.234\n" for index in range(1000)]
    files.load(f"time;temp\n{''.join(rows)}13/03/2024 0:00;0,5\n")
    assert files.read_points()["temp"][::1000] == [("2024-03-01T00:00:00Z", 1234), ("2024-03-13T00:00:00Z", 0.5)]


@pytest.mark.parametrize("name", ["America/New_York", "Australia/Lord_Howe", "America/Santiago"])
def test_local_times_agree_with_zoneinfo_through_a_year(files, name):
    start = datetime(random.Random(name).choice([2024, 2045]), 1, 1, tzinfo=UTC)
    moments = [start + timedelta(minutes=30 * step) for step in range(365 * 48)]
    rows = [f"{moment.astimezone(ZoneInfo(name)):%F %T},{index}\n" for index, moment in enumerate(moments)]
    files.load("time,temp\n" + "".join(rows), "--timezone", name, "--repeated-hour", "in-order")
    assert files.read_points()["temp"] == [(f"{moment:%FT%T}Z", index) for index, moment in enumerate(moments)]

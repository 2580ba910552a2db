"""What `import` stores, and that a rejected file changes nothing."""

import gzip
import random
from datetime import date, datetime

import pyarrow as pa
import pytest

from tests.support.cli import run_cli
from tests.tabular.harness import A, B, format_minute


def test_the_command_reports_what_it_stored_and_skipped(files):
    path = files.write(f"time,temp [°C],note\n{A},1.5,checked\n{B},NA,cold\n")
    result = run_cli(files.domain, "import", path, "--group", files.group, "--prefix", "lab ")
    assert result.rows[0][:7] == [f"{files.group}:4F00", "cts_f64", "lab", "temp", "[°C]", "1", "°C"]
    assert 'Skipped 1 empty cell in column "temp [°C]"' in result.stderr
    assert 'Skipped column "note": free text' in result.stderr


def test_columns_that_say_nothing_are_named_after_their_files(files):
    files.load(files.write(f"timestamp,Value,\n{A},1,\n", "north.csv"))
    files.load(files.write(gzip.compress(f"{A},2\n".encode()), "south.csv.gz"))
    files.load(files.write(f"{A},3,4\n", "east.csv"))
    files.load(f"time,temp,temp\n{A},5,6\n")
    names = ["north", "south", "east 2", "east 3", "temp (2)", "temp (3)"]
    assert files.read_points() == {name: [(A, y)] for y, name in enumerate(names, 1)}


def test_floats_are_read_as_python_reads_them(files):
    rng = random.Random(1)
    cells = ["-0.0", "5e-324", "2.2250738585072011e-308", "1.7976931348623157e308", "9007199254740993e0", "+.5", "1."]
    cells += [f"{rng.getrandbits(90)}.{rng.getrandbits(40)}e{rng.randint(-340, 250)}" for _ in range(500)]
    files.load(
        "time,plain,padded\n" + "".join(f"{format_minute(index)},{cell}, {cell}\n" for index, cell in enumerate(cells))
    )
    for points in files.read_points().values():
        assert [float(y).hex() for _, y in points] == [float(cell).hex() for cell in cells]


def test_a_column_is_of_integers_only_where_f64_would_round(files, small_chunks):
    rows = [f"{format_minute(index)},{index},{-index},{index}\n" for index in range(500)]
    report = files.load(f"time,round,signed,unsigned\n{''.join(rows)}{A},{2**60},{1 - 2**63},{2**64 - 1}\n")
    assert [entry["dtype"] for entry in report["series"]] == ["cts_f64", "cts_i64", "cts_u64"]
    stored = files.read_points()
    assert [y for _, y in stored["signed"][-2:]] == ["-499", str(1 - 2**63)]
    assert [y for _, y in stored["unsigned"][-2:]] == ["499", str(2**64 - 1)]


@pytest.mark.parametrize(("long", "other"), [(2**53 + 1, 0.5), (2**63 + 1, -1)])
def test_long_integers_are_rounded_only_on_request(files, long, other):
    content = f"time,count\n{A},{long}\n{B},{other}\n"
    assert "--floats" in files.expect_error(content)
    files.load(content, "--floats")
    assert files.read_points() == {"count": [(A, float(long)), (B, other)]}


def test_a_file_larger_than_the_buffers_gives_what_a_dictionary_would(files, small_chunks):
    rng = random.Random(2)
    rows = [
        (rng.choice("pqr"), format_minute(rng.randrange(900)), rng.randrange(99), rng.randrange(99))
        for _ in range(3000)
    ]
    files.load("site,time,a,b\n" + "".join(",".join(map(str, row)) + "\n" for row in rows), "--by", "site", "--replace")
    expected = {}
    for site, x, a, b in rows:
        expected.setdefault(f"{site} a", {})[x] = a
        expected.setdefault(f"{site} b", {})[x] = b
    assert files.read_points() == {name: sorted(points.items()) for name, points in expected.items()}


@pytest.mark.parametrize(
    ("last_row", "words"),
    [
        (f"{format_minute(0)},7", ["0.0 in row 2 and 7.0 in row 2003", "--by", "--replace"]),
        (f"{A},ERR", ['"ERR" in row 2003', "--missing"]),
        (f"{A},inf", ['"inf" in row 2003', "finite"]),
        (f"{A},1,2", ["Row 2003 has 3 cells", "--skip-bad-rows"]),
        ("Total,12", ['Row 2003: the x "Total"', "--skip-bad-rows"]),
        (",12", ['Row 2003: the x ""']),
        (f'{A},"1,234"', ["Row 2003", "--decimal"]),
    ],
)
def test_an_error_in_the_last_row_stops_all_of_the_file(files, small_chunks, last_row, words):
    content = (
        "time,temp\n" + "".join(f"{format_minute(index)},{index}\n" for index in range(2000)) + f"  \n{last_row}\n"
    )
    message = files.expect_error(content)
    assert all(word in message for word in words), message


def test_bad_rows_and_cells_are_skipped_on_request(files):
    content = f"time,temp\n{A},1\ntime,temp\n{format_minute(1)},ERR\n{format_minute(2)},-9999.0\n{B},2\n2024-03-0\n"
    report = files.load(content, "--skip-bad-rows", "--missing", "ERR", "--missing", "-9999")
    assert files.read_points() == {"temp": [(A, 1), (B, 2)]}
    assert [line.split(":")[0] for line in report["left_out"]] == ["row 7", "row 3", '2 empty cells in column "temp"']


@pytest.mark.parametrize(("first", "second"), [(A, B), ("0.1", "0.25")])
def test_a_stored_value_is_replaced_only_on_request(files, first, second):
    for _ in range(2):
        assert files.load(f"x,temp\n{first},1\n{second},2\n{second},2\n")["points"] == 2
    changed = f"x,new,temp\n{first},5,1\n{second},6,3\n"
    assert "has 2.0 stored there. Pass --replace" in files.expect_error(changed)
    assert files.domain.call("GET", f"/metric/tags/{files.group}:{'4' if first == A else '6'}F01")["name"] is None
    files.load(changed, "--replace")
    assert [y for _, y in files.read_points()["temp"]] == [1, 3]


def test_a_renamed_tag_is_still_checked(files):
    [series] = files.load(f"time,temp\n{A},1\n")["series"]
    files.domain.call("PUT", f"/metric/tags/{series['address']}", {"name": "boiler"})
    assert "--replace" in files.expect_error(f"time,temp\n{A},2\n")


def test_a_key_that_cannot_read_must_give_replace(files):
    key = files.domain.with_claims({"groups": [files.group], "flags": "P"}).key
    assert "--replace" in files.expect_error(f"time,temp\n{A},1\n", "--key", key)
    assert files.load(f"time,temp\n{A},1\n", "--key", key, "--replace")["points"] == 1


def test_a_dry_run_changes_nothing(files):
    before = files.read_state()
    assert files.load(f"time,temp\n{A},1\n", "--dry-run")["points"] == 1
    assert files.read_state() == before


@pytest.mark.parametrize(("column", "one", "other"), [("station_id", "07", "7"), ("Sensor", "NA", "EU")])
def test_stations_whose_times_never_meet_are_not_merged(files, column, one, other):
    content = f"time,{column},temp\n{A},{one},1\n{B},{other},2\n{format_minute(0)},{one},3\n"
    assert f"--by {column}" in files.expect_error(content)
    files.load(content, "--by", column)
    assert files.read_points() == {f"{one} temp": [(format_minute(0), 3), (A, 1)], f"{other} temp": [(B, 2)]}


def test_stations_keep_their_spelling_and_may_have_a_second_label(files):
    content = f"time,site,site_name,temp\n{A},a,North,1\n{B},a,North,2\n{A},A,South,3\n"
    assert '"a" and "A" are spelled differently' in files.load(content, "--by", "site")["notes"][-1]
    assert files.read_points() == {"a temp": [(A, 1), (B, 2)], "A temp": [(A, 3)]}


def test_many_columns_need_a_range_of_groups(files):
    content = f"time,{','.join(f'c{index}' for index in range(300))}\n{A},{','.join(map(str, range(300)))}\n"
    assert "range of Groups" in files.expect_error(content)
    following = f"{int(files.group, 16) + 1:04X}"
    last = files.load(content, "--group", f"{files.group}-{following}")["series"][-1]
    assert (last["address"], files.domain.read_points(last["address"])) == (f"{following}:4F2B", [(A, 299)])


def test_parquet_keeps_its_types(files):
    table = pa.table(
        {
            "at": pa.array([1_709_287_200_000_000_001, 1_709_287_260 * 10**9], pa.timestamp("ns", "Asia/Tokyo")),
            "count": pa.array([2**64 - 1, None], pa.uint64()),
            "level": pa.array([float("nan"), 0.1], pa.float32()),
            "lists": [[1], [2]],
        }
    )
    files.load(table)
    count = [("2024-03-01T10:00:00.000000001Z", str(2**64 - 1))]
    assert files.read_points() == {"count": count, "level": [(B, 0.10000000149011612)]}


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (datetime(2024, 3, 1, 11), A),
        (date(2024, 3, 1), "2024-02-29T23:00:00Z"),
        (1_709_287_200, A),
        (1_709_287_200.0, A),
    ],
)
def test_parquet_times_of_other_types(files, x, expected):
    files.load(pa.table({"time": [x], "temp": [1]}), "--timezone", "Europe/Berlin")
    assert files.read_points() == {"temp": [(expected, 1)]}

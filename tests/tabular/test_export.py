"""`export`, and its way back through `import`."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from metric_broker.client import Client, UnreachableError
from metric_broker.model.dtypes import DTYPES
from metric_broker.model.times import MAX_TIME
from tests.support.cli import run_cli
from tests.tabular.harness import A, B, FileHarness


@pytest.fixture
def destination(domain, tmp_path):
    return FileHarness(domain, tmp_path)


def generate_values(numpy_type, rng):
    """The type's extremes, and some of any bits."""
    some = np.frombuffer(rng.bytes(20 * numpy_type.itemsize), numpy_type)
    if numpy_type.kind != "f":
        return np.append(np.array([np.iinfo(numpy_type).min, np.iinfo(numpy_type).max], numpy_type), some)
    info = np.finfo(numpy_type)
    return np.append(np.array([info.min, info.max, info.smallest_subnormal, -0.0], numpy_type), some[np.isfinite(some)])


@pytest.fixture(scope="module")
def every_dtype(shared_domain):
    rng = np.random.default_rng(3)
    with Client(shared_domain.url, shared_domain.name, shared_domain.key) as client:
        for code, dtype in DTYPES.items():
            y = generate_values(dtype.y.numpy, rng)
            x = np.append([0, MAX_TIME], rng.integers(MAX_TIME, size=30))
            x = x if dtype.x.is_time else generate_values(dtype.x.numpy, rng)
            count = min(len(x), len(y))
            client.publish_arrays(f"000C:{code:02X}00", y[:count], None if dtype.x.is_server_time else x[:count])


def export_by_query(files, group, path):
    report = files.domain.http.post("/metric/query/raw?format=csv", json={"groups": [group]})
    path.write_bytes(report.raise_for_status().content)


@pytest.mark.parametrize("name", ["all.csv", "all.parquet", "query.csv"])
def test_all_105_dtypes_come_back_bit_for_bit(every_dtype, files, destination, name):
    path = files.directory / name
    if name == "query.csv":
        export_by_query(files, "000C", path)
    else:
        assert files.run("export", "000C", "-o", path)["series"] == 105
    series = destination.run("import", path)["series"]
    assert len(series) == 105
    assert all(entry["address"] == entry["from"] for entry in series)
    body = {"groups": ["000C"]}
    assert repr(destination.domain.call("POST", "/metric/query/raw", body)) == repr(
        files.domain.call("POST", "/metric/query/raw", body)
    )
    assert destination.run("import", path)["series"] == series


def test_without_w_server_times_go_to_cts_tags_unless_they_are_still_there(every_dtype, files, destination):
    files.run("export", "000C", "--tags", "0000-4FFF", "-o", path := files.directory / "times.parquet")
    claim = {"groups": ["000C"], "flags": "PS"}
    report = destination.run("import", path, "--key", destination.domain.with_claims(claim).key)
    assert "lacks W" in report["notes"][-1]
    assert len({entry["address"] for entry in report["series"]}) == 75
    for entry in report["series"]:
        assert entry["dtype"] == f"cts_{DTYPES[int(entry['from'][5:7], 16)].y.name}"
        assert repr(destination.domain.read_points(entry["address"])) == repr(files.domain.read_points(entry["from"]))
    report = files.run("import", path, "--key", files.domain.with_claims(claim).key)
    assert all(entry["address"] == entry["from"] for entry in report["series"])


def write_lines(domain, group, lines):
    headers = {"Authorization": f"Token {domain.key}"}
    domain.http.post(f"{domain.url}/api/v2/write?bucket={group}", content=lines, headers=headers).raise_for_status()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_sender_continues_its_series_on_another_server(files, own_server, suffix):
    group, other = files.group, FileHarness(own_server.open_default_domain(), files.directory)
    write_lines(files.domain, group, "tank,site=a\\ b level=2,temp=1.5 1709287200000000000\n")
    write_lines(files.domain, group, 'pump state="OFF" 1709287200000000000\npump state="=ON;" 1709287260000000000')
    with files.connect() as client:
        client.set_tag(f"{group}:4F01", name="renamed", unit="°C", max_gap="10m", interpolation="previous")
        client.set_discrimination("valve", {1: "OPEN"})
        client.set_tag(f"{group}:1007", discrimination="valve", labels={"line": "1"})
        client.publish(f"{group}:1007", 1)
    files.run("export", group, "-o", path := files.directory / f"out.{suffix}")
    other.run("import", path)
    for domain in (files.domain, other.domain):
        write_lines(domain, group, 'tank,site=a\\ b temp=3 1709287320000000000\npump state="OFF" 1709287320000000000')
    other.group = group
    assert other.list_series() == files.list_series()
    assert other.read_points() == files.read_points()
    assert other.read_values()["pump state"] == ["OFF", "=ON;", "OFF"]


def test_an_export_joins_the_series_and_states_that_a_sender_has_already_started(files, destination):
    destination.group = group = files.group
    write_lines(files.domain, group, 'm a=1,b=2,state="OFF" 1709287200000000000')
    write_lines(destination.domain, group, 'm b=4,a=3,state="ON" 1709287260000000000')
    files.run("export", group, "-o", path := files.directory / "out.csv")
    for _ in range(2):
        destination.run("import", path)
        assert destination.read_values() == {"m a": [1, 3], "m b": [2, 4], "m state": ["OFF", "ON"]}
    assert files.run("export", "m_b", "-o", path)["series"] >= 1
    assert "m a" not in path.read_text()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_names_come_back_and_stay_text_in_a_spreadsheet(files, destination, suffix):
    names = ["=SUM(A1)", "'=quoted", 'a;=1,"b"\nc,d,e,f', " NA ", "Kühlraum"]
    for number, name in enumerate(names):
        files.domain.publish(f"{files.group}:4F0{number}", [A], [-1.5])
        files.domain.call("PUT", f"/metric/tags/{files.group}:4F0{number}", {"name": name})
    path = files.directory / f"out.{suffix}"
    files.run("export", files.group, "-o", path)
    if suffix == "csv":
        with path.open(newline="", encoding="utf-8") as file:
            assert list(csv.reader(file))[:2] == [
                ["x", "address", "name", "y", "settings"],
                [A, f"{files.group}:4F00", "'=SUM(A1)", "-1.5", ""],
            ]
    assert [entry["name"] for entry in destination.run("import", path)["series"]] == names
    assert [entry["name"] for entry in destination.domain.call("GET", "/metric/series")["series"]] == names


def test_a_range_goes_to_standard_output(files):
    files.domain.publish(f"{files.group}:4E01", [A, B], [1, 2])
    files.domain.publish(f"{files.group}:4E02", [A, B], [3, 4])
    files.domain.publish(f"{files.group}:6E01", [0.5], [5])
    printed = run_cli(files.domain, "export", files.group, "--tags", "4E01,6E01", "--from", B).stdout
    assert printed == f"x,address,name,y,settings\r\n{B},{files.group}:4E01,,2,\r\n"


def test_parquet_has_plain_columns_where_those_hold_every_value(files):
    files.domain.publish(f"{files.group}:4E01", [A], [1.5])
    files.domain.publish(f"{files.group}:4801", [A], [-3])
    files.run("export", files.group, "-o", path := files.directory / "out.parquet")
    table = pyarrow.parquet.read_table(path)
    assert table.schema.types == [pa.timestamp("ns", "UTC"), pa.string(), pa.string(), pa.float64(), pa.string()]
    assert sorted(table["y"].to_pylist()) == [-3, 1.5]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_export_of_nothing_imports_as_nothing(files, suffix):
    assert files.run("export", files.group, "-o", path := files.directory / f"out.{suffix}")["points"] == 0
    assert files.run("import", path)["points"] == 0


def test_a_broken_export_leaves_the_old_file(files, monkeypatch):
    files.domain.publish(f"{files.group}:4E01", [A], [1])
    original = Client.raw_batches

    def fail_after_batches(*arguments, **options):
        yield from original(*arguments, **options)
        raise UnreachableError("The response was interrupted")

    monkeypatch.setattr(Client, "raw_batches", fail_after_batches)
    path = files.write("old")
    run_cli(files.domain, "export", files.group, "-o", path, exit_code=1)
    assert [entry.read_text() for entry in files.directory.iterdir()] == ["old"]


def test_states_in_a_querys_csv_are_read_by_the_tags_discrimination(files):
    address = f"{files.group}:4001"
    content = f"x,address,name,y\n{A},{address},,'=HOT\n{B},{address},,9\n"
    assert "discrimination" in files.expect_error(content)
    files.domain.call("PUT", "/metric/discriminations/heat", {"items": {"1": "=HOT", "2": "3"}})
    files.domain.call("PUT", f"/metric/tags/{address}", {"discrimination": "heat"})
    assert "key 2 or 3" in files.expect_error(content.replace(",9", ",3"))
    files.load(content)
    with files.connect() as client:
        assert client.raw(address).to_arrow()["y"].to_pylist() == [1, 9]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("x;address;name;y\n{x};{address};flow;1,5\n", "flow"),
        ("x, address, name, y, remark\n{x}, {address}, flow, 1.5, checked\n", "flow"),
        ("Y,Address,X\n1.5,{address},{x}\n", None),
    ],
)
def test_an_export_that_was_edited_still_goes_back(files, content, name):
    files.load(content.format(x=A, address=f"{files.group}:4E07"))
    assert files.read_points() == {name: [(A, 1.5)]}


def test_an_export_does_not_land_on_another_sensor(files):
    [series] = files.load(f"time,temp\n{A},1\n")["series"]
    assert '"temp" here, and "flow" in the file' in files.expect_error(
        f"x,address,name,y\n{B},{series['address']},flow,2\n"
    )


@pytest.mark.parametrize(
    ("tag", "y"), [("4401", 256), ("4B01", 2**63 + 1), ("4701", -(2**53) - 1), ("4D01", 1e5), ("4801", 0.5)]
)
def test_a_y_that_its_dtype_cannot_hold_is_rejected(files, tag, y):
    assert "Row 3" in files.expect_error(f"x,address,name,y\n{A},{files.group}:4F01,,1\n{A},{files.group}:{tag},,{y}\n")


def test_nothing_is_stored_if_one_group_is_forbidden(files):
    key = files.domain.with_claims({"groups": [files.group], "flags": "PS"}).key
    content = f"x,address,name,y\n{A},{files.group}:4F01,,1\n{A},FFFF:4F01,,1\n"
    assert "Missing P claim on Group FFFF" in files.expect_error(content, "--key", key, "--replace")

"""Dumps and annotated CSV land on the sources that live line protocol continues."""

import gzip
import random
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

from metric_broker.client import parse_time
from metric_broker.tabular.readers import annotated_csv, line_protocol
from tests.support.requirements import require_program
from tests.support.server import find_free_port, wait_until
from tests.tabular.harness import A, B

NS_A, NS_B = parse_time(A), parse_time(B)
# Debian does not package influx_inspect. This is what its version 1.6.7 exported after `fill_influxdb`.
RECORDED_DUMP = Path(__file__).with_name("influx_inspect_export.lp.gz")
INFLUXDB_CONFIGURATION = """
reporting-enabled = false
bind-address = "127.0.0.1:{backup_port}"
[meta]
dir = "{directory}/meta"
[data]
dir = "{directory}/data"
wal-dir = "{directory}/wal"
cache-snapshot-write-cold-duration = "1s"
[monitor]
store-enabled = false
[http]
bind-address = "127.0.0.1:{port}"
[ifql]
enabled = false
"""


@pytest.fixture
def influxdb(tmp_path):
    port, path = find_free_port(), tmp_path / "influxdb.conf"
    path.write_text(INFLUXDB_CONFIGURATION.format(port=port, backup_port=find_free_port(), directory=tmp_path))
    command = [require_program("influxd"), "run", "-config", path]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):

        def is_ready():
            try:
                return http.get("/ping").is_success
            except httpx.TransportError:
                return False

        try:
            wait_until(is_ready)
            yield http
        finally:
            process.kill()


def generate_lines(seed):
    """Every type, escapes in every part of a line, and points that replace earlier ones."""
    rng = random.Random(seed)
    keys = ["tank,site=north", r"boiler\ room,site=a\,b,z\=1=°C", "pump"]
    texts = ["RUNNING", "", r"say \"hi\", a\\b", "two\nlines=1 5", "Störung"]
    for _ in range(60):
        value = rng.choice([rng.uniform(-1e6, 1e6), 1e-300, -9999])
        fields = rf"temp={value!r},flow\ rate={rng.randint(-(2**63), 2**63 - 1)}i,on={rng.choice('tf')}"
        yield f'{rng.choice(keys)} {fields},state="{rng.choice(texts)}" {NS_A + rng.randrange(40) * 123_456_789}'


def fill_influxdb(http, wait_for_snapshot):
    for seed, database in enumerate(["plant", "lab"] * 2):
        if seed == 2:
            wait_for_snapshot()
        http.post("/query", params={"q": f"CREATE DATABASE {database}"}).raise_for_status()
        http.post("/write", params={"db": database}, content="\n".join(generate_lines(seed))).raise_for_status()


def write_lines(files, bucket, lines):
    key = files.domain.with_claims({"groups": [files.group], "flags": "P"}).key
    url = f"{files.domain.url}/api/v2/write?bucket={bucket}"
    files.domain.http.post(url, content=lines, headers={"Authorization": f"Token {key}"}).raise_for_status()


def test_every_point_of_an_influxdb_arrives_and_senders_continue_it(files, influxdb, tmp_path):
    dump = RECORDED_DUMP
    if shutil.which("influx_inspect"):
        fill_influxdb(influxdb, lambda: wait_until(lambda: len(list(tmp_path.rglob("*.tsm"))) == 2))
        dump, directories = tmp_path / "dump", ["-datadir", tmp_path / "data", "-waldir", tmp_path / "wal"]
        subprocess.run(["influx_inspect", "export", *directories, "-compress", "-out", dump], check=True)
    else:
        fill_influxdb(influxdb, lambda: None)
    expected = {}
    for database in ("plant", "lab"):
        params = {"db": database, "epoch": "ns", "q": "SELECT * FROM /.*/ GROUP BY *"}
        for table in influxdb.get("/query", params=params).json()["results"][0]["series"]:
            labels = frozenset({"db": database, **{k: v for k, v in table.get("tags", {}).items() if v}}.items())
            for index, field in enumerate(table["columns"][1:], 1):
                expected[f"{table['name']}_{field}", labels] = [(row[0], row[index]) for row in table["values"]]

    report = files.load(dump)
    stored = {}
    for series in files.domain.call("POST", "/metric/query/raw", {"groups": [files.group]})["series"]:
        values = map(int, series["y"]) if series["dtype"] == "cts_i64" else series["y"]
        points = list(zip(map(parse_time, series["x"]), values, strict=True))
        stored[series["metric"], frozenset(series["labels"].items())] = points
    assert len(expected) == 24
    assert stored == expected
    assert any('database lab, write with bucket = "lab"' in note for note in report["notes"])
    for database in ("plant", "lab"):
        write_lines(files, database, "\n".join(generate_lines(9)))
    assert len(files.domain.call("GET", "/metric/series", groups=files.group)["series"]) == 24


@pytest.mark.parametrize("block_bytes", [17, 64, 1000])
def test_a_dump_gives_what_a_live_write_does_wherever_its_blocks_end(files, small_chunks, monkeypatch, block_bytes):
    monkeypatch.setattr(line_protocol, "BLOCK_BYTES", block_bytes)
    lines = "\n".join(generate_lines(block_bytes))
    files.load(files.write(gzip.compress(f"# DDL\nCREATE DATABASE a\n# DML\n{lines}".encode()), "dump"))
    imported = files.read_points()
    files.domain.call("POST", "/metric/purge", {"target": files.group})
    write_lines(files, files.group, lines)
    assert imported == files.read_points()
    assert f"Row {lines.count(chr(10)) + 2}: field" in files.expect_error(f"{lines}\nm rate=nan {NS_A}\n")


def test_retention_policies_stay_apart_and_internal_statistics_are_skipped(files):
    sections = [("plant", "hourly", 1), ("plant", "autogen", 2), ("_internal", "monitor", 3)]
    dump = "# DML\n" + "".join(
        f"# CONTEXT-DATABASE:{database}\n# CONTEXT-RETENTION-POLICY:{policy}\ntank temp={y} {NS_A}\n"
        for database, policy, y in sections
    )
    assert "_internal" in files.load(dump, "--bucket", "telegraf")["left_out"][0]
    write_lines(files, "telegraf", f"tank temp=4 {NS_B}")
    results = files.domain.call("POST", "/metric/query/raw", {"groups": [files.group]})["series"]
    assert {series["labels"]["db"]: series["y"] for series in results} == {"telegraf/hourly": [1], "telegraf": [2, 4]}
    assert "would merge" in files.expect_error(dump.replace("_internal", "lab"), "--bucket", "telegraf")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"m rate=nan,level=2 {NS_B}", 'field "rate" has the value "nan"'),
        ("m level=2", "no time"),
        ("m level=2 1709287260", "--time-format epoch-s"),
        (f'm state="open {NS_B}', "quote"),
    ],
)
def test_an_invalid_line_is_an_error_unless_it_is_to_be_skipped(files, line, cause):
    dump = f"m level=1 {NS_A}\r\n{line}\r\n"
    message = files.expect_error(dump)
    assert "Row 2" in message and cause in message
    assert files.load(dump, "--skip-bad-rows")["left_out"] == ["row 2: not valid line protocol"]
    assert files.read_values()["m level"][0] == 1


def test_a_dump_in_seconds_is_checked_against_stored_values(files):
    files.load("m level=1 1709287200\n", "--time-format", "epoch-s")
    assert files.read_points() == {"m level": [(A, 1)]}
    assert "--replace" in files.expect_error(f"m level=2 {NS_A}\n")


ANNOTATED_CSV = f"""#group,false,false,true,true,false,false,true,true,true
#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,dateTime:RFC3339,double,string,string,string
#default,_result,,,,,,,,
,result,table,_start,_stop,_time,_value,_field,_measurement,site
,,0,{A},{B},{A},41.5,temp,tank,"a, b"
,,0,{A},{B},{B},NaN,temp,tank,"a, b"
,,1,{A},{B},{A},7,temp,tank,

#datatype,string,long,dateTime:RFC3339,string,string,string
#group,false,false,false,false,true,true
,result,table,_time,_value,_field,_measurement
,,2,{A},RUNNING,state,pump

#group,false,false,false,true,true,false,false,false,false
#datatype,string,long,dateTime:RFC3339Nano,string,string,long,unsignedLong,boolean,string
#default,_result,,,,,,,,
,result,table,_time,_measurement,line,total,starts,on,mode
,,3,{A},meter,1,-9007199254740993,18446744073709551615,true,AUTO
,,3,{B},meter,1,5,,false,
"""
EQUIVALENT_LINES = f"""tank,site=a\\,\\ b temp=41.5 {NS_A}
tank temp=7 {NS_A}
pump state="RUNNING" {NS_A}
meter,line=1 total=-9007199254740993i,starts=18446744073709551615u,on=t,mode="AUTO" {NS_A}
meter,line=1 total=5i,on=f {NS_B}"""


@pytest.mark.parametrize("bucket", [None, "plant"])
def test_annotated_csv_with_several_tables_equals_its_line_protocol(files, monkeypatch, bucket):
    monkeypatch.setattr(annotated_csv, "CHUNK_ROWS", 2)
    report = files.load(ANNOTATED_CSV.replace("\n", "\r\n"), *(["--bucket", bucket] if bucket else []))
    assert report["left_out"] == ["row 6: a value that is not finite"]
    imported = files.list_series(), files.read_points()
    files.domain.call("POST", "/metric/purge", {"target": files.group})
    write_lines(files, bucket or files.group, EQUIVALENT_LINES)
    assert imported == (files.list_series(), files.read_points())


def test_annotated_csv_that_a_spreadsheet_saved_again_is_read_and_one_without_types_is_not(files):
    rows = [",result,table,_time,_value,_field,_measurement", f",,0,{A},41.5,temp,tank"]
    assert "#datatype" in files.expect_error("\n".join(rows))
    rows.insert(0, "#datatype,string,long,dateTime:RFC3339,double,string,string")
    files.load("sep=;\n" + "\n  \n".join('"{}"'.format(row.replace(",", '";"')) for row in rows))
    assert files.read_points() == {"tank temp": [(A, 41.5)]}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("41.5", "warm", 'Row 5: "warm"'),
        (",_measurement,site", ",m,site", "no column _measurement"),
        (",7,", ",", "Row 7"),
    ],
)
def test_invalid_annotated_csv_is_rejected_with_its_row(files, old, new, cause):
    assert cause in files.expect_error(ANNOTATED_CSV.replace(old, new))

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from metric_broker.cli.commands import demo
from metric_broker.client import Client, Failure, PublishError, UnreachableError, parse_time
from tests.support.server import COMMAND, Server, find_free_port, wait_until

TEN = "2026-11-02T10:00:00Z"


@pytest.fixture
def env(domain):
    variables = {"URL": domain.url, "DOMAIN": domain.name, "KEY": domain.key}
    return os.environ | {f"METRIC_BROKER_{name}": value for name, value in variables.items()}


def test_a_key_is_printed_alone_listed_and_revoked(run):
    key = run("key", "create", "[bold]plant", "--claim", "000C,0064-00C7:PS", "--expires", "+90d").stdout.strip()
    [row] = [row for row in run("key", "list").rows if row[1] == "[bold]plant"]
    assert row[2] == "000C,0064-00C7:PS"
    token = run("token", "--key", key, "--ttl", "5m", "--claim", "000C:S").stdout.strip()
    assert "Missing P claim" in run("pub", "000C:3E01", "1", "--key", token, exit_code=1).stderr
    run("key", "revoke", row[0])
    run("series", "--key", key, exit_code=1)


def test_pub_keeps_negative_and_64_bit_values(run, domain):
    assert run("pub", "000C:4F01", "-1.5", "--x", TEN).stdout.split() == ["000C:4F01", TEN, "-1.5"]
    lines = run("pub", "000C:3701", "-", "--json", stdin="18446744073709551615\n\n3.0\n").stdout.splitlines()
    printed = [(point["x"], point["y"]) for point in map(json.loads, lines)]
    assert printed == domain.read_points("000C:3701")
    assert [y for _, y in printed] == ["18446744073709551615", "3"]


def test_pub_by_name_continues_the_series_that_import_started(run):
    run("import", "-", "--group", "0020", stdin=f"time,shed_temp\n{TEN},1.5\n")
    run("pub", "shed_temp", "-", "--group", "0020", stdin="2.5\n-3.5\n")
    run("pub", "mistyped", "2,5", "--group", "0020", exit_code=1)
    assert run("pub", "attic_temp", "4", "--group", "0020").stdout.split()[0] == "0020:4F01"
    assert [(row[0], row[-1]) for row in run("query", "shed_temp").rows] == [
        ("0020:4F00", y) for y in ("1.5", "2.5", "-3.5")
    ]
    assert [row[-1] for row in run("query", "attic_temp").rows] == ["4.0"]


def test_the_commands_that_a_first_start_prints_reach_that_server(tmp_path):
    with Server(tmp_path / "my data", "--domain", "acme") as server:
        wait_until(lambda: "Console:" in server.log.read_text())
        lines = [line for line in server.log.read_text().splitlines() if line.startswith("  ") and " demo " not in line]
        env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        process = subprocess.run(["sh", "-ec", "\n".join(lines)], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.split()[::2] == ["0020:4F00", "23.5"], process.stderr


def test_sub_prints_as_it_receives_and_stops_on_ctrl_c(run, env, domain):
    domain.publish("000C:4F01", [TEN], [1.5])
    command = [*COMMAND, "sub", "000C", "--since", "latest", "--json"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as sub:
        first = json.loads(sub.stdout.readline())
        domain.publish("000C:4F01", [TEN], [2.5])
        second = json.loads(sub.stdout.readline())
        sub.send_signal(signal.SIGINT)
        assert "Traceback" not in sub.communicate(timeout=20)[1]
    assert [(entry["kind"], entry["y"]) for entry in (first, second)] == [("initial", 1.5), ("change", 2.5)]
    assert run("sub", "000C", "--since", first["seq"], "--count", "1").stdout.split() == ["000C:4F01", TEN, "2.5"]


def test_a_name_cannot_hold_terminal_escapes(run, domain):
    domain.publish("000C:4F01", [TEN], [1.5])
    domain.call("PUT", "/metric/tags/000C:4F01", {"name": "\x1b[2J[red]°C"})
    assert run("series").rows == [["000C:4F01", "cts_f64", r"\x1b[2J[red]°C", "1", TEN, TEN]]


def test_the_options_choose_the_kind_of_query(run, domain):
    domain.publish("000C:4F01", [TEN, "2026-11-02T12:00:00Z"], [10, 30])

    def query_values(*options):
        return [[float(value) for value in row[3:]] for row in run("query", "000C:4F01", *options).rows]

    assert query_values("--desc", "--limit", "1") == [[30]]
    assert query_values("--at", "2026-11-02T11:00:00Z") == [[20]]
    assert query_values("--from", TEN, "--until", "2026-11-02T11:00:00Z", "--points", "3") == [[10], [15], [20]]
    assert query_values("--from", "2026-11-02", "--until", "2026-11-03", "--functions", "min,count") == [[10, 2]]


def test_a_table_says_that_it_is_truncated_and_json_is_complete(run, domain):
    domain.publish("000C:6F01", range(1500), range(1500))
    result = run("query", "000C")
    assert len(result.rows) == 1000
    assert "first 1000" in result.stderr
    assert json.loads(run("query", "000C", "--from", "-1", "--json").stdout)["series"][0]["y"] == list(range(1500))


def test_purge_deletes_nothing_without_a_yes(run, domain):
    domain.publish("000C:4F01", [TEN, "2026-11-03T10:00:00Z"], [1, 2])
    run("purge", "000C", exit_code=1)
    run("purge", "000C", stdin="n\n", exit_code=1)
    run("purge", "000C", "--until", "", "--yes", exit_code=1)
    run("purge", "000C", "--max-deleted", "1", "--yes", exit_code=1)
    assert run("purge", "000C", "--until", "2026-11-03", stdin="y\n").stdout == "Deleted 1 point.\n"
    assert json.loads(run("purge", "000C:4F01", "--yes", "--json").stdout) == {"deleted": 1}


def test_demo_leaves_used_tags_alone_and_finds_its_own_again(run, domain):
    domain.publish("00DE:4F00", [TEN], [1])
    first = json.loads(run("demo", "--history", "1h", "--for", "1s", "--json").stdout)["series"]
    assert json.loads(run("demo", "--history", "0s", "--for", "0s", "--json").stdout)["series"] == first
    assert domain.read_points("00DE:4F00") == [(TEN, 1)]
    points = {entry["name"]: [y for _, y in domain.read_points(entry["address"])] for entry in first}
    assert min(map(len, points.values())) > 360
    assert len(run("latest", '{site="demo"}').rows) == len(first)
    assert {"OFF", "RUNNING"} <= set(points["demo pump"])
    assert points["demo energy"] == sorted(points["demo energy"], key=int)


def test_demo_outlasts_an_outage_and_publishes_the_seconds_that_it_missed(run, domain, monkeypatch):
    original, calls = Client.publish_frame, itertools.count()

    def fail_first_call(client, *arguments):
        if next(calls) == 0:  # As after `retry_seconds` without a server.
            raise PublishError(0, [Failure(UnreachableError("Cannot reach it"), np.zeros(1), np.zeros(1, int))])
        return original(client, *arguments)

    monkeypatch.setattr(Client, "publish_frame", fail_first_call)
    # The deadline passes after two publishes, however slow the machine is.
    monkeypatch.setattr(
        demo, "time", SimpleNamespace(**vars(time) | {"monotonic_ns": itertools.count(0, 10**9).__next__})
    )
    assert "Retrying" in run("demo", "--history", "0s", "--for", "3s").stderr
    seconds = [parse_time(x) // 10**9 for x, _ in domain.read_points("00DE:4F00")]
    assert len(seconds) >= 2 and seconds == list(range(seconds[0], seconds[-1] + 1))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["pub", "12:3E01", "1"], "4 + 4 hex digits"),
        (["pub", "shed_temp", "1"], "pass --group"),
        (["pub", "000C:3E01", "1", "--group", "0020"], "either an address"),
        (["pub", 'temp{site="A"}', "1", "--group", "0020"], "plain name"),
        (["pub", "000C:3E01", "23,5"], "must be a number"),
        (["pub", "000C:3B01", "9007199254740993.5"], "must be an integer"),
        (["query", "000C:4F01", "--from", "1793613600"], "must be a time"),
        (["query", "000C", "--from", "yesterday"], "--from must be like"),
        (["query", "000C", "--every", "1h"], "pass --from"),
        (["key", "create", "idle"], "--claim"),
        (["series", "--url", "localhost:8750"], "url must look like"),
        (["token", "--ttl", "365d"], "--ttl must be from 1s to 30d, not 365d"),
        (["query", "000C", "--from", "2026-02-30"], "--from (2026-02-30) is not a valid date"),
        (["query", "000C", "--from", "2026-10-25 02:30", "--timezone", "Europe/Berlin"], "+02:00 or +01:00"),
        (["query", "000C", "--from", "-1d", "--timezone", "Berlin"], "--timezone must be like"),
        (["query"], "either a selection or --expr"),
        (["tag", "set", "000C:4F01", "--label", "site"], "NAME=VALUE"),
        (["tag", "set", "000C:4F01"], "at least one option"),
        (["group", "set", "000C", "--retention-days", "1y"], "--retention-days must be"),
    ],
)
def test_an_error_is_one_line_that_names_its_cause(run, arguments, cause):
    result = run(*arguments, exit_code=1)
    [line] = result.stderr.splitlines()
    assert cause in line
    assert result.stdout == ""


def test_a_server_that_is_not_running_is_named(run):
    url = f"http://127.0.0.1:{find_free_port()}"
    error = run("series", "--url", url, exit_code=1).stderr
    assert f"Cannot reach {url}" in error and "metric-broker serve" in error


def test_with_no_options_a_command_reaches_the_local_server(server):
    env = {name: value for name, value in os.environ.items() if not name.startswith("METRIC_BROKER_")}
    env["METRIC_BROKER_PORT"] = str(server.port)
    process = subprocess.run([*COMMAND, "key", "list"], env=env, cwd=server.data.parent, capture_output=True, text=True)
    assert "admin" in process.stdout

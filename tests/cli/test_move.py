"""`move`: nothing is lost or scaled twice, wherever it is interrupted."""

import itertools

import pytest

from metric_broker.client import BadRequestError, OutcomeUnknownError, move
from metric_broker.client.transport import Transport

DAY = 86_400 * 10**9
START = 1_793_577_600 * 10**9  # 2026-11-02
TIMES = [START - 10**9, START, START + 10**9, START + 2 * 10**9, START + DAY]
ONE_DAY = ["--from", "2026-11-02", "--until", "2026-11-03"]


def backfill(client, address, values, times=TIMES):
    client.publish_together(zip(itertools.repeat(address), values, times), backfill=True)


def read_values(client, address):
    return [y for series in client.query("raw", address)["series"] for y in series["y"]]


@pytest.fixture
def fail_at_write(monkeypatch):
    """Setting `countdown` to n makes the nth write take effect and lose its response, as a crash after it would."""
    monkeypatch.setattr(move, "BATCH_POINTS", 2)

    class Fault:
        countdown = -1

    original = Transport.request_json

    def request_json(transport, method, path, *arguments, **params):
        response = original(transport, method, path, *arguments, **params)
        Fault.countdown -= method != "GET" and not path.startswith("/metric/query/")
        if Fault.countdown == 0:
            Fault.countdown = -1
            raise OutcomeUnknownError("Interrupted")
        return response

    monkeypatch.setattr(Transport, "request_json", request_json)
    return Fault


@pytest.mark.parametrize(("target_tag", "write_count"), [("1F02", 4), ("1F01", 7)], ids=["to another Tag", "in place"])
def test_a_rerun_after_a_crash_at_any_write_loses_nothing_and_scales_once(
    run, client, fail_at_write, target_tag, write_count
):
    for crash_at in range(1, write_count + 1):
        source, target = f"{crash_at:04X}:1F01", f"{crash_at:04X}:{target_tag}"
        backfill(client, source, [10, 20, 30, 40, 50])
        command = ["move", source, target, *ONE_DAY, "--scale", "0.5", "--offset", "1", "--yes"]
        fail_at_write.countdown = crash_at
        run(*command, exit_code=1)
        run(*command)
        if source == target:
            assert read_values(client, source) == [10, 11, 16, 21, 50]
        else:
            assert (read_values(client, source), read_values(client, target)) == ([10, 50], [11, 16, 21])
        assert {entry["address"] for entry in client.series(source[:4])} == {source, target}


def test_the_same_rescale_is_repeated_only_on_request(run, client):
    backfill(client, "000C:4B01", [2**60 + 1, 2], TIMES[:2])
    command = ["move", "000C:4B01", "000C:4B01", "--scale", "2", "--yes"]
    assert run(*command).stdout == "Moved 2 points.\n"
    backfill(client, "000C:4B01", [3], TIMES[2:3])
    assert "Skipping 2 points" in run(*command).stderr
    assert read_values(client, "000C:4B01") == [str(2**61 + 2), "4", "6"]
    run(*command, "--again")
    assert read_values(client, "000C:4B01")[1:] == ["8", "12"]


def test_large_integers_are_never_rounded(run, client):
    backfill(client, "000C:4B01", [-(10 * 2**58 + 10), 30], TIMES[:2])
    run("move", "000C:4B01", "000C:4B01", "--scale", "0.1", "--yes")
    expected = [str(-(2**58 + 1)), "3"]
    assert read_values(client, "000C:4B01") == expected
    halve = ["move", "000C:4B01", "000C:4B02", "--scale", "0.5", "--until", "2026-11-02", "--yes"]
    assert "scales to a fraction" in run(*halve, exit_code=1).stderr
    assert "would round the integer" in run("move", "000C:4B01", "000C:4F01", "--yes", exit_code=1).stderr
    assert read_values(client, "000C:4B01") == expected
    run("move", "000C:4B01", "000C:4D01", "--from", "2026-11-02", "--yes")
    assert read_values(client, "000C:4D01") == [3]


def test_nothing_changes_without_confirmation_or_if_one_point_does_not_fit(run, client):
    backfill(client, "000C:4F01", [1, 2, 300])
    backfill(client, "000C:4F02", [9], TIMES[2:3])
    assert "Move 3 points of 000C:4F01 to 000C:4F03?" in run("move", "000C:4F01", "000C:4F03", exit_code=1).stderr
    for target, cause in [("4401", "0 to 255"), ("4F02", "--replace"), ("0F01", "share an x"), ("6F01", "as x")]:
        assert cause in run("move", "000C:4F01", f"000C:{target}", "--yes", exit_code=1).stderr
    assert run("move", "000C:4F01", "000C:4F01", "--yes").stdout == "Moved 0 points.\n"
    assert [entry["count"] for entry in client.series()] == [3, 1]
    run("move", "000C:4F01", "000C:4F02", "--replace", stdin="y\n")
    assert (read_values(client, "000C:4F01"), read_values(client, "000C:4F02")) == ([], [1, 2, 300])


@pytest.fixture
def publish_before_purge(client, monkeypatch):
    """The points in this list are published just before the next purge."""
    late_points, original = [], Transport.request_json

    def request_json(transport, method, path, *arguments, **params):
        if path == "/metric/purge" and late_points:
            client.publish_together(late_points)
            late_points.clear()
        return original(transport, method, path, *arguments, **params)

    monkeypatch.setattr(Transport, "request_json", request_json)
    return late_points


def test_a_point_that_arrives_during_the_move_is_not_lost(run, client, publish_before_purge):
    backfill(client, "000C:4F01", [1, 3], [START, START + 2])
    publish_before_purge += [("000C:4F01", 2, START + 1), ("000C:4F01", 4, START + 3)]
    run("move", "000C:4F01", "000C:4F02", "--yes")
    assert (read_values(client, "000C:4F01"), read_values(client, "000C:4F02")) == ([4], [1, 2, 3])


@pytest.mark.parametrize(("dtype", "xs"), [("4E", [START, START + 1]), ("58", [-0.5, 2])], ids=["cts_f32", "f16_i8"])
def test_a_value_that_is_overwritten_just_before_the_purge_is_moved(run, client, publish_before_purge, dtype, xs):
    source, target = f"000C:{dtype}01", f"000C:{dtype}02"
    backfill(client, source, [-1, 2], xs)
    publish_before_purge.append((source, 7, xs[1]))
    run("move", source, target, "--yes")
    assert (read_values(client, source), read_values(client, target)) == ([], [-1, 7])
    entries = client.audit("000C", op="purge:error")
    assert [(entry["code"], entry["detail"]["deleted"]) for entry in entries] == [("conflict", 0)]
    assert "checksum" not in entries[0]["detail"]


def test_a_value_that_reaches_the_target_during_the_move_is_kept(run, client, publish_before_purge, monkeypatch):
    monkeypatch.setattr(move, "BATCH_POINTS", 1)
    backfill(client, "000C:4F01", [1, 2], TIMES[:2])
    publish_before_purge.append(("000C:4F02", 9, TIMES[1]))
    assert "--replace" in run("move", "000C:4F01", "000C:4F02", "--yes", exit_code=1).stderr
    assert (read_values(client, "000C:4F01"), read_values(client, "000C:4F02")) == ([2], [1, 9])


def test_a_rescale_keeps_a_value_that_was_overwritten_after_staging(run, client, fail_at_write):
    backfill(client, "000C:1F01", [1, 2], TIMES[:2])
    command = ["move", "000C:1F01", "000C:1F01", "--scale", "10", "--yes"]
    fail_at_write.countdown = 4
    run(*command, exit_code=1)
    backfill(client, "000C:1F01", [7], TIMES[1:2])
    assert run(*command).stdout == "Moved 1 point.\n"
    assert read_values(client, "000C:1F01") == [10, 7]


def test_a_purge_with_a_checksum_needs_an_address(client):
    with pytest.raises(BadRequestError, match="checksum needs an address"):
        client.purge("000C", checksum="0" * 64)


def test_text_states_move_by_their_text(run, client):
    sources = [{"source": "a", "metric": "wrong", "texts": ["RUNNING", "OFF"]}, {"source": "b", "texts": ["OFF"]}]
    (source, source_codes), (target, target_codes) = client.allocate_states("000C", sources)
    backfill(client, source, [source_codes["RUNNING"], source_codes["OFF"]])
    backfill(client, target, [target_codes["OFF"]], TIMES[3:])
    assert "holds states" in run("move", source, target, "--scale", "2", "--yes", exit_code=1).stderr
    backfill(client, "000E:4000", [1], TIMES[:1])
    assert "have no texts" in run("move", "000E:4000", target, "--yes", exit_code=1).stderr
    run("move", "wrong", target, "--yes")
    assert read_values(client, target) == ["RUNNING", "OFF", "OFF"]
    run("move", target, "000D:4107", "--yes")
    assert read_values(client, "000D:4107") == ["RUNNING", "OFF", "OFF"]

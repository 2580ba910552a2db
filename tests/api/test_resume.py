"""`since`: a subscriber gets every measurement once and in order, or is told that it can't."""

import itertools
import random
import shutil
import threading
from contextlib import suppress

import numpy as np
from websockets.exceptions import WebSocketException

from metric_broker.client.codec import Measurement, Position, Request
from metric_broker.model.ops import SINCE_LATEST, MeasKind, OpType, ServerOp
from tests.support.server import Server
from tests.support.websocket import WebSocketTestClient, build_bulk_message, connect_slow_client


def build_sub(since, group="000C", **fields):
    return {"op": "sub-group", "group": group, "since": since, **fields}


def get_current_seq(domain):
    return domain.call("GET", "/metric/info")["seq"]


def publish(domain, *ys, address="000C:6F01"):
    domain.publish(address, ys, ys)
    return get_current_seq(domain)


def receive_until_closing_op(client):
    measurements = []
    while (message := client.receive())[0]["op"] == "meas":
        assert len(message) <= 1000
        measurements += message
    (closing,) = message
    return measurements, closing


def resume(domain, *ops):
    with WebSocketTestClient(domain, "json") as client:
        client.send(*ops)
        measurements, closing = receive_until_closing_op(client)
    return [meas["y"] for meas in measurements], closing


def publish_bulk(domain, point_count, group=12, start=0):
    with WebSocketTestClient(domain, "bytes") as publisher:
        for first in range(start, start + point_count, 1000):
            publisher.socket.send(
                build_bulk_message(group, 0x4F00, np.arange(first, first + 1000), np.arange(first, first + 1000))
            )
        publisher.drain()


def test_a_cursor_replays_what_came_after_it_through_the_same_filters(domain):
    cursor = publish(domain, 1)
    publish(domain, 2, 3)
    publish(domain, 4, address="000D:6F01")
    publish(domain, 5, address="000D:6F02")
    done = {"op": "replay_done", "seq": publish(domain, 6)}
    by_address = [{"op": "sub", "address": address, "since": cursor} for address in ("000C:6F01", "000D:6F02")]
    assert resume(domain, build_sub(cursor), *by_address) == ([2, 3, 5, 6], done)
    assert resume(domain, build_sub("0")) == ([1, 2, 3, 6], done)
    assert resume(domain, build_sub(done["seq"])) == resume(domain, build_sub("now")) == ([], done)


def test_a_cursor_may_lie_inside_a_message(domain):
    last = publish(domain, 1, 2, 3)
    assert resume(domain, build_sub(str(int(last) - 2)))[0] == [2, 3]


def test_a_subscriber_that_has_received_nothing_resumes_with_no_gap(domain):
    with WebSocketTestClient(domain, "json") as client:
        assert client.request(build_sub("now", ack=True)) == [{"op": "sub-group:ok", "group": "000C"}]
        assert client.receive() == [{"op": "replay_done", "seq": "0"}]
    publish(domain, 1)
    assert resume(domain, build_sub("0"))[0] == [1]


def test_replay_needs_the_claim(domain):
    publish(domain, 1)
    publish(domain, 2, address="000D:6F01")
    with WebSocketTestClient(domain.with_claims({"groups": ["000D"], "flags": "S"}), "json") as client:
        (error,) = client.request(build_sub("0"), build_sub("0", "000D"))
        assert (error["code"], error["since"]) == ("forbidden", "0")
        assert [meas["y"] for meas in receive_until_closing_op(client)[0]] == [2]


def test_latest_and_snapshot_give_the_max_x_not_the_newest_point(domain):
    publish(domain, 5)
    domain.call("POST", "/metric/retention/run")
    publish(domain, 7, address="000C:6F02")
    seq = publish(domain, 3)
    with WebSocketTestClient(domain, "json") as client:
        client.send(build_sub("latest"))
        client.send({"op": "pub", "address": "000C:6F01", "x": 9, "y": 9})
        measurements, closing = receive_until_closing_op(client)
        assert [(item["y"], item["kind"], item["seq"]) for item in measurements] == [
            (5, "initial", seq),
            (7, "initial", seq),
        ]
        assert closing == {"op": "replay_done", "seq": seq}
        assert [(item["y"], item["kind"]) for item in client.receive()] == [(9, "change")]
    snapshot = domain.call("GET", "/metric/snapshot")
    assert (snapshot["seq"], [item["y"] for item in snapshot["series"]]) == (get_current_seq(domain), [[9], [7]])


def test_bytes_get_op_22_only_after_a_since(domain):
    with WebSocketTestClient(domain, "bytes") as client:
        client.request(Request(OpType.SUB_GROUP, 12, ack=True))
        seq = int(publish(domain, 1))
        assert client.receive() == [Measurement(12, 0x6F01, 1, 1)]
        assert client.request(Request(OpType.SUB, 12, 0x6F01, since=SINCE_LATEST)) == [
            Measurement(12, 0x6F01, 1, 1, seq, MeasKind.INITIAL)
        ]
        assert client.receive() == [Position(ServerOp.REPLAY_DONE, seq)]
        seq = int(publish(domain, 2))
        assert client.receive() == [Measurement(12, 0x6F01, 2, 2, seq)]
        assert client.request(Request(OpType.SUB_GROUP, 13, since=seq + 1)) == [Position(ServerOp.REPLAY_LOST, seq, 0)]


def test_a_since_that_differs_or_shares_a_message_with_a_pub_is_rejected(domain):
    with WebSocketTestClient(domain, "json") as client:
        assert [(item["group"], item["code"]) for item in client.request(build_sub("now"), build_sub("0", "000D"))] == [
            ("000D", "bad_request")
        ]
        assert client.receive()[0]["op"] == "replay_done"
        replies = client.request(build_sub("now", "000E"), {"op": "pub", "address": "000E:3E01", "y": 1, "ack": True})
        assert [item["op"] for item in replies] == ["sub-group:error", "pub:ok"]
        for since in (5, "-1", "", "soon", None, str(2**64)):
            assert client.request(build_sub(since))[0]["code"] == "bad_request"
        assert client.drain() == []


def test_several_resuming_messages_each_get_their_own_stream(domain):
    publish(domain, 1)
    publish(domain, 2, address="000D:6F01")
    with WebSocketTestClient(domain, "json") as client:
        client.send(build_sub("0", "000D"))
        client.send(build_sub("0"))
        assert [[meas["y"] for meas in receive_until_closing_op(client)[0]] for _ in range(2)] == [[2], [1]]


def test_a_cursor_that_was_never_issued_is_lost_and_the_subscription_is_live(domain):
    first, last = publish(domain, 1), publish(domain, 2)
    for cursor in (1, int(first) + 1, int(last) + 1, 2**63 + 5):
        assert resume(domain, build_sub(str(cursor))) == ([], {"op": "replay_lost", "oldest_seq": "0", "seq": last})
    with WebSocketTestClient(domain, "json") as client:
        assert client.request(build_sub("1"))[0]["op"] == "replay_lost"
        publish(domain, 3)
        assert client.receive()[0]["y"] == 3


def test_a_cursor_from_before_a_purge_is_lost_for_that_group_alone(domain):
    cursor = publish(domain, 1)
    publish(domain, 2)
    publish(domain, 3, address="000D:6F01")
    domain.call("POST", "/metric/purge", {"target": "000C:6F01"})
    purge_seq, last = get_current_seq(domain), publish(domain, 4)
    assert resume(domain, build_sub(cursor)) == ([], {"op": "replay_lost", "oldest_seq": purge_seq, "seq": last})
    assert resume(domain, build_sub(purge_seq))[0] == [4]
    assert resume(domain, build_sub(cursor, "000D"))[0] == [3]


def test_a_cursor_from_before_the_window_is_lost_and_oldest_seq_works(new_server):
    with new_server("--replay-mb", "1") as server:
        domain = server.open_default_domain()
        cursor = publish(domain, 1)
        for start in range(0, 200_000, 20_000):
            publish_bulk(domain, 20_000, start=start)
        for _ in ("in the head", "sealed and restarted"):
            _, lost = resume(domain, build_sub(cursor))
            assert lost["op"] == "replay_lost"
            assert lost["oldest_seq"] == domain.call("GET", "/metric/info")["oldest_seq"]
            ys, closing = resume(domain, build_sub(lost["oldest_seq"]))
            assert (closing["op"], ys) == ("replay_done", list(range(200_000 - len(ys), 200_000)))
            assert 50_000 < len(ys) < 150_000
            domain.call("POST", "/metric/retention/run")
            server.kill()
            server.start()


def test_a_slow_replay_is_paced_and_ends_lost_when_a_purge_overtakes_it(domain):
    publish_bulk(domain, 300_000)
    with connect_slow_client(domain, "json") as client:
        first = client.request(build_sub("0"))
        domain.call("POST", "/metric/purge", {"target": "000C"})
        remaining, closing = receive_until_closing_op(client)
        assert [meas["y"] for meas in first + remaining] == list(range(len(first + remaining)))
        assert (closing["op"], closing["seq"]) == ("replay_lost", get_current_seq(domain))
        assert len(remaining) < 200_000


def test_latest_never_sends_a_point_that_a_purge_is_removing(domain):
    publish_bulk(domain, 400_000)
    before = get_current_seq(domain)
    purging = threading.Thread(target=domain.call, args=("POST", "/metric/purge", {"target": "000C"}))
    with WebSocketTestClient(domain, "json") as client:
        purging.start()
        closing = {"seq": before}
        while closing["seq"] == before:
            client.send(build_sub("latest"))
            measurements, closing = receive_until_closing_op(client)
    purging.join()
    assert measurements == []


def test_requesting_latest_repeatedly_without_reading_closes_with_1013(domain):
    with connect_slow_client(domain, "bytes") as client:
        for group in range(16):
            client.exchange(build_bulk_message(group, 0x4F00 + np.arange(256), np.arange(256), 1.0))
        for _ in range(1000):
            client.send(*(Request(OpType.SUB_GROUP, group, since=SINCE_LATEST) for group in range(16)))
        assert client.wait_for_close()[0] == 1013


def test_a_cursor_from_a_rolled_back_or_wiped_directory_is_lost(tmp_path):
    with Server(tmp_path / "data") as server:
        domain = server.open_default_domain()
        kept_cursor = publish(domain, 1)
        assert server.run_command("backup", str(tmp_path / "copy")).returncode == 0
        lost_cursor = publish(domain, 2)
        server.kill()
        shutil.rmtree(server.data)
        (tmp_path / "copy").rename(server.data)
        server.start()
        for ys in ((), (3, 4, 5)):
            publish(domain, *ys)
            assert resume(domain, build_sub(lost_cursor))[1]["op"] == "replay_lost"
        assert resume(domain, build_sub(kept_cursor))[0] == [3, 4, 5]
        server.kill()
        shutil.rmtree(server.data)
        domain = server.start().open_default_domain()
        for ys in ((), (6,)):
            publish(domain, *ys)
            assert resume(domain, build_sub(kept_cursor))[1]["op"] == "replay_lost"


def test_random_drops_under_load_and_a_kill_lose_and_repeat_nothing(own_server):
    domain, rng, stop = own_server.open_default_domain(), random.Random(4), threading.Event()
    groups, xs = (1, 2, 3), itertools.count(0, 50)

    def publish_until_stopped():
        while not stop.wait(0.01):
            with suppress(OSError, WebSocketException), WebSocketTestClient(domain, "bytes") as client:
                while not stop.wait(0.001):
                    x = next(xs) + np.arange(50)
                    client.exchange(build_bulk_message(x % 4, 0x4F00, x, x))

    def receive_from_cursor(cursor, messages):
        with WebSocketTestClient(domain, "bytes") as client:
            client.send(*(Request(OpType.SUB_GROUP, group, since=cursor) for group in groups))
            for _ in range(messages) if messages else itertools.count():
                for op in client.receive():
                    assert (
                        op.seq >= cursor + isinstance(op, Measurement)
                        and getattr(op, "op", None) != ServerOp.REPLAY_LOST
                    )
                    cursor = op.seq
                    if isinstance(op, Measurement):
                        received.append(op.x)
                    elif not messages:
                        return cursor
        return cursor

    received, cursor, publishers = [], 0, [threading.Thread(target=publish_until_stopped) for _ in range(2)]
    for publisher in publishers:
        publisher.start()
    try:
        for round_number in range(40):
            cursor = receive_from_cursor(cursor, rng.randint(1, 40))
            if round_number == 20:
                own_server.kill()
                own_server.start()
    finally:
        stop.set()
        for publisher in publishers:
            publisher.join()
    receive_from_cursor(cursor, None)
    stored = [int(y) for group in groups for _, y in domain.read_points(f"000{group}:4F00")]
    assert len(stored) > 2000
    assert sorted(received) == sorted(stored)

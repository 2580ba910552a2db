"""The bytes WebSocket: exact frames, errors and close codes."""

import random
import struct
import time
from contextlib import suppress

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from metric_broker.client.codec import Measurement, Reply, Request
from metric_broker.model.dtypes import DTYPES
from metric_broker.model.errors import ErrorCode
from metric_broker.model.ops import OpType
from metric_broker.model.times import format_time, parse_time
from tests.support.websocket import WebSocketTestClient

hexes = bytes.fromhex
GOOD_PUB = hexes("0100 02 0C00 014F 00404FF41032E418 0000000000803740")
GOOD_PUB_OK = hexes("0100 11 0C00 014F 00404FF41032E418 0000000000803740")


@pytest.fixture
def client(domain):
    with WebSocketTestClient(domain, "bytes") as connected:
        yield connected


@pytest.mark.parametrize(
    ("sent", "reply"),
    [
        ("0100 06 0C00", "0100 15 0C00"),
        ("0100 04 0C00 013E", "0100 13 0C00 013E"),
        ("0100 08 0C00 013E", "0100 17 0C00 013E"),
        ("0100 0A 0C00", "0100 19 0C00"),
        ("0100 02 0C00 0754 003C 03", "0100 11 0C00 0754 003C 03"),
        ("0100 02 0C00 0754 0080 03", "0100 11 0C00 0754 0000 03"),  # x -0.0 is x 0.0
        ("0100 02 0C00 013E 0000C07F", "0100 12 0C00 013E 0000C07F 0200"),
        ("0100 01 0C00 013E 0100807F", "0100 12 0C00 013E 0100807F 0200"),  # a signalling NaN, and no ack
        ("0100 01 0C00 013D 00FC", "0100 12 0C00 013D 00FC 0200"),
        ("0100 01 0C00 0754 007C 03", "0100 12 0C00 0754 007C 03 0200"),
        ("0100 01 0C00 0144 0000000000000080 03", "0100 12 0C00 0144 0000000000000080 03 0200"),
        ("0100 01 0C00 013C 07", "0100 12 0C00 013C 07 0200"),
        ("0100 01 0C00 017E 0000BC41", "0100 12 0C00 017E 0000BC41 0200"),
        ("0100 03 0C00 013C", "0100 14 0C00 013C 0200"),
        ("0100 07 0C00 013C", "0100 18 0C00 013C 0200"),
        ("0100 0B 0C00 01F0 0500000000000000", "0100 1C 0C00 01F0 0500000000000000 0200"),
        ("0300 01 0C00 013E 0000BC41 03 0C00 013C 0A 0D00", "0200 14 0C00 013C 0200 19 0D00"),
    ],
)
def test_an_op_gets_exactly_its_reply(client, sent, reply):
    assert client.exchange(hexes(sent)) == hexes(reply)


def test_the_claim_is_checked_after_the_dtype_and_before_the_value(domain):
    with WebSocketTestClient(domain.with_claims({"groups": ["000D"], "flags": "PS"}), "bytes") as client:
        assert client.exchange(hexes("0100 02 0C00 013E 0000C07F")) == hexes("0100 12 0C00 013E 0000C07F 0100")
        assert client.exchange(hexes("0100 02 0C00 013C 07")) == hexes("0100 12 0C00 013C 07 0200")
        assert client.exchange(hexes("0100 05 0C00")) == hexes("0100 16 0C00 0100")
        assert client.exchange(hexes("0100 0D 0C00 0500000000000000")) == hexes("0100 1E 0C00 0500000000000000 0100")
        assert client.exchange(hexes("0100 0A 0C00")) == hexes("0100 19 0C00")


def test_ops_that_succeed_without_ack_get_no_reply(client):
    client.socket.send(hexes("0200 01 0C00 013E 0000BC41 05 0C00"))
    assert client.drain() == []


def _list_edge_values(numpy_type, rng):
    if numpy_type.kind != "f":
        info = np.iinfo(numpy_type)
        return [int(info.min), int(info.max), 0, 1, *(rng.randint(info.min, info.max) for _ in range(4))]
    info = np.finfo(numpy_type)
    return [
        float(numpy_type.type(v))
        for v in (-0.0, info.min, info.max, info.smallest_subnormal, info.tiny, 0.1, -7.3, 1e3)
    ]


def test_all_105_dtypes_come_back_bit_for_bit_live_and_sealed(domain, client):
    rng, sent = random.Random(1), {}
    client.request(Request(OpType.SUB_GROUP, 12, ack=True))
    with WebSocketTestClient(domain, "json") as twin:
        twin.request({"op": "sub-group", "group": "000C", "ack": True})
        for dtype in DTYPES.values():
            xs = (
                [0, 2**63 - 1, *rng.sample(range(2**62), 6)]
                if dtype.x.is_time
                else _list_edge_values(dtype.x.numpy, rng)
            )
            values = zip(xs, _list_edge_values(dtype.y.numpy, rng), strict=True)
            pubs = [Request(OpType.PUB, 12, dtype.code << 8 | i, x, y, ack=True) for i, (x, y) in enumerate(values)]
            replies, delivered, as_json = client.request(*pubs), client.receive(), twin.receive()
            for pub, reply, meas, other in zip(pubs, replies, delivered, as_json, strict=True):
                assert repr(reply.y) == repr(meas.y) == repr(pub.y)
                assert reply.x == meas.x == (reply.x if dtype.x.is_server_time else pub.x)
                x = format_time(reply.x) if dtype.x.is_time else reply.x
                y = str(pub.y) if dtype.y.is_string_in_json else pub.y
                sent[meas.address] = repr(([x], [y]))
                assert (other["address"], repr(([other["x"]], [other["y"]]))) == (meas.address, sent[meas.address])
    assert len(sent) == 105 * 8
    for _ in ("in the head", "sealed"):
        stored = domain.call("POST", "/metric/query/raw", {"groups": ["000C"]})["series"]
        assert {value["address"]: repr((value["x"], value["y"])) for value in stored} == sent
        domain.call("POST", "/metric/retention/run")


@pytest.mark.parametrize(("x_digit", "precision"), [(0, 60 * 10**9), (1, 10**9), (2, 10**6), (3, 1)])
def test_server_time_is_now_rounded_down(client, x_digit, precision):
    before = time.time_ns()
    (reply,) = client.request(Request(OpType.PUB, 12, x_digit << 12 | 0xE01, y=1, ack=True))
    assert before - before % precision <= reply.x <= time.time_ns()
    assert reply.x % precision == 0


def test_sns_pubs_on_one_tag_get_the_next_free_nanosecond(domain, client):
    replies = client.request(*(Request(OpType.PUB, 12 + i % 2, 0x3E01, y=i, ack=True) for i in range(1000)))
    assert [reply.x - replies[0].x for reply in replies] == [i // 2 for i in range(1000)]
    assert [(parse_time(x), y) for x, y in domain.read_points("000D:3E01")] == [
        (reply.x, reply.y) for reply in replies[1::2]
    ]


def test_replaced_points_are_each_delivered_and_the_last_is_kept(domain, client):
    client.send(Request(OpType.SUB, 12, 0x4F01), *(Request(OpType.PUB, 12, 0x4F01, 5, y) for y in (1.0, 2.0)))
    assert client.drain() == [[Measurement(12, 0x4F01, 5, 1.0), Measurement(12, 0x4F01, 5, 2.0)]]
    assert domain.read_points("000C:4F01") == [(format_time(5), 2.0)]


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (b"", 1007),
        (hexes("01"), 1007),
        (hexes("0000"), 1007),
        (hexes("0200 01 0D00 013E 0000BC41 FF"), 1007),
        (hexes("0200 01 0D00 013E 0000BC41 11 0D00"), 1007),
        (hexes("0200 01 0D00 013E 0000BC41"), 1007),
        (hexes("0100 01 0D00 013E 0000BC"), 1007),
        (hexes("0100 01 0D00 013E 0000BC41 00"), 1007),
        (struct.pack("<H", 1001) + hexes("01 0D00 013E 0000BC41") * 1001, 1009),
        (bytes(2**20 + 1), 1009),
        ([bytes(2**19)] * 3, 1009),
        ("[]", 1003),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_malformed_message_closes_after_earlier_ones_get_replies_and_changes_nothing(domain, client, message, code):
    with WebSocketTestClient(domain, "bytes") as bystander:
        client.socket.send(GOOD_PUB)
        with suppress(ConnectionClosed):
            client.socket.send(message)
            client.socket.send(hexes("0100 02 0D00 013E 0000BC41"))
        assert client.wait_for_close() == (code, [[Reply(OpType.PUB, 12, 0x4F01, 1793613600 * 10**9, 23.5)]])
        assert bystander.exchange(GOOD_PUB) == GOOD_PUB_OK
    assert [value["address"] for value in domain.call("GET", "/metric/series")["series"]] == ["000C:4F01"]


def test_a_fragmented_message_is_one_message(client):
    assert client.exchange([GOOD_PUB[:1], b"", GOOD_PUB[1:9], GOOD_PUB[9:]]) == GOOD_PUB_OK
    assert client.socket.ping(b"there?").wait(10)


@pytest.mark.parametrize(
    ("frame", "code"),
    [("C2 80", 1002), ("80 80", 1002), ("88 82 00000000 03EE", 1002), ("88 82 00000000 0BB8", 3000)],
    ids=["reserved bit", "continuation of nothing", "close with 1006", "close with 3000"],
)
def test_a_frame_gets_the_close_code_that_rfc_6455_asks_for(client, frame, code):
    client.socket.socket.sendall(hexes(frame).ljust(6, b"\0"))
    assert client.wait_for_close() == (code, [])


def test_what_was_sent_before_hanging_up_is_stored(domain):
    with WebSocketTestClient(domain, "bytes") as client:
        for x in range(200):
            client.send(Request(OpType.PUB, 12, 0x4F01, x, 1.0))
    assert client.socket.close_code == 1000
    assert len(domain.read_points("000C:4F01")) == 200


def test_replies_keep_message_order(client):
    for x in range(500):
        client.send(
            Request(OpType.PUB, 12, 0x4F01, x, 1.0, ack=True) if x % 3 else Request(OpType.UNSUB_GROUP, x, ack=True)
        )
    assert [reply.x or reply.group for _ in range(500) for reply in client.receive()] == list(range(500))


def test_a_connection_holds_100000_subscriptions(client):
    for group in range(400):
        client.send(*(Request(OpType.SUB, group, 0x3E00 + i) for i in range(250)))
    again, over = Request(OpType.SUB, 0, 0x3E00, ack=True), Request(OpType.SUB_GROUP, 7, ack=True)
    replies = client.request(again, over, Request(OpType.UNSUB, 0, 0x3E00), over)
    assert [reply.error for reply in replies] == [None, ErrorCode.LIMIT, None]

"""The JSON WebSocket, and `POST /data`, which takes the same values."""

import bisect
import gzip
import json

import pytest

from tests.support.websocket import WebSocketTestClient

T = "2026-11-02T10:00:00Z"
NOT_OPS = {"op": "error", "code": "bad_request", "message": "A message must be a non-empty JSON array of op objects"}


@pytest.fixture
def client(domain):
    with WebSocketTestClient(domain, "json") as connected:
        yield connected


def pub(address, **values):
    return {"op": "pub", "address": address, **values, "ack": True}


ACCEPTED = [
    ("000c:4e01", T, 0.1, T, 0.10000000149011612),
    ("000C:4D01", T, 65519, T, 65504),
    ("000C:4D01", T, 1e-10, T, 0),
    ("000C:4F01", "2026-11-02T11:00:00.500+01:00", -0.0, "2026-11-02T10:00:00.5Z", -0.0),
    ("000C:4F01", "1969-12-31T23:00:00-01:00", 5e-324, "1970-01-01T00:00:00Z", 5e-324),
    ("000C:4701", "2262-04-11T23:47:16.854775807Z", "18446744073709551615", ..., ...),
    ("000C:4B01", T, "-009223372036854775808", T, "-9223372036854775808"),
    ("000C:4401", T, 3.0, T, 3),
    ("000C:5D01", 0.1, 1.5, 0.0999755859375, 1.5),
]
REFUSED = [
    ("000C:3701", {"y": 42}, "y must be a decimal string (u64)"),
    ("000C:3701", {"y": "18446744073709551616"}, "18446744073709551615"),
    ("000C:3701", {"y": "-1"}, "from 0"),
    ("000C:3B01", {"y": "+1"}, "decimal string"),
    ("000C:3D01", {"y": 65520}, "65504"),
    ("000C:3E01", {"y": 3.5e38}, "finite"),
    ("000C:3401", {"y": 256}, "from 0 to 255"),
    ("000C:3401", {"y": "1"}, "whole number"),
    ("000C:3A01", {"y": 1.5}, "whole number"),
    ("000C:3E01", {"y": True}, "y must be a number"),
    ("000C:3E01", {}, "y must be a number"),
    ("000C:3E01", {"x": T, "y": 1}, "x must be left out"),
    ("000C:4E01", {"y": 1}, "x must be"),
    ("000C:4E01", {"x": 5, "y": 1}, "x must be"),
    ("000C:4E01", {"x": "2026-02-29T10:00:00Z", "y": 1}, "real date"),
    ("000C:4E01", {"x": "2262-04-11T23:47:16.854775808Z", "y": 1}, "between 1970"),
    ("000C:5E01", {"x": T, "y": 1}, "x must be a number"),
    ("000C:3C01", {"y": 1}, "invalid dtype"),
    ("12:3E01", {"y": 1}, 'address must be an address: 4 + 4 hex digits, e.g. "000C:3E01"'),
    (802305, {"y": 1}, "address must be"),
]


def test_values_come_back_as_stored_on_the_socket_and_over_rest(domain, client):
    for address, x, y, stored_x, stored_y in ACCEPTED:
        stored = {
            "address": address.upper(),
            "x": x if stored_x is ... else stored_x,
            "y": y if stored_y is ... else stored_y,
        }
        assert client.request(pub(address, x=x, y=y)) == [{"op": "pub:ok", **stored}]
        reply = domain.http.post("/metric/data", json={"measurements": [{"address": address, "x": x, "y": y}]})
        assert (reply.status_code, reply.json()) == (201, {"measurements": [stored]})


def test_an_invalid_value_is_echoed_with_its_cause_and_over_rest_stores_nothing(domain, client):
    for address, values, cause in REFUSED:
        (error,) = client.request(pub(address, **values))
        assert cause in error.pop("message")
        assert error == {"op": "pub:error", "address": address, **values, "code": "bad_request"}
        measurements = [{"address": "000D:3E01", "y": 1}, {"address": address, **values}]
        reply = domain.http.post("/metric/data", json={"measurements": measurements})
        assert reply.status_code == 422
        assert reply.json()["message"].startswith("measurements[1]: ") and cause in reply.json()["message"]
    assert domain.call("GET", "/metric/series")["series"] == []


def test_an_echo_is_as_written(client):
    reply = client.exchange(
        '[{"op":"pub","address":"000c:3f01","y":1e999,"extra":1},{"op":"sub-group","group":[1.50, {}]}]'
    )
    assert '"address":"000c:3f01","y":1e999,"code"' in reply
    assert '{"op":"sub-group:error","group":[1.50, {}],"code":"bad_request"' in reply


def test_the_claim_comes_after_structure_and_before_values(domain):
    with WebSocketTestClient(domain.with_claims({"groups": ["000C"], "flags": "PS"}), "json") as client:
        hot, bad_ack = client.request(pub("0063:3E01", y="hot"), {**pub("0063:3E01", y=1), "ack": "yes"})
    message = "Missing P claim on Group 0063"
    assert hot == {"op": "pub:error", "address": "0063:3E01", "y": "hot", "code": "forbidden", "message": message}
    assert (bad_ack["code"], "ack" in bad_ack) == ("bad_request", False)


def test_a_message_that_is_no_list_of_ops_gets_one_error_and_takes_no_effect(domain, client):
    good = json.dumps(pub("000C:3E01", y=1))
    for message in (
        "",
        "{",
        "[]",
        "[ ]",
        "{}",
        "3",
        f"[{good},3]",
        f"[{good}]x",
        f"[{good},]",
        "[" * 100_000,
        '[{"y":NaN}]',
    ):
        assert json.loads(client.exchange(message)) == [NOT_OPS], message[:50]
    (error,) = client.request(*[pub("000C:3E01", y=1)] * 1001)
    assert (error["op"], error["code"]) == ("error", "limit")
    assert domain.read_points("000C:3E01") == []


def test_deep_nesting_is_rejected_at_every_depth(client):
    def error(depth):
        (reply,) = json.loads(client.exchange(f'[{{"op":"pub","address":"000C:3E01","y":{"[" * depth}{"]" * depth}}}]'))
        assert reply["op"] == ("pub:error" if depth == 64 else "error")
        return reply["code"]

    assert (error(64), error(65)) == ("bad_request", "limit")
    # The stack's size decides where the parser gives up. Just short of that, a second parse could overflow.
    edge = bisect.bisect(range(520_000), False, lo=65, key=lambda depth: error(depth) != "limit")
    assert {error(depth) for depth in range(edge - 50, edge + 50)} <= {"limit", "bad_request"}


def test_an_unknown_op_gets_its_reply_in_order(client):
    first, unknown, missing, last = client.request(pub("000C:3E01", y=1), {"op": "publish"}, {}, pub("000C:3E01", y=2))
    message = 'Unknown op "publish"; expected one of "pub", "sub", "sub-group", "unsub", "unsub-group"'
    assert unknown == {"op": "error", "code": "unknown_op", "received_op": "publish", "message": message}
    assert (first["y"], missing["code"], last["y"]) == (1, "unknown_op", 2)


def test_spacing_escapes_and_unknown_fields_make_no_difference(client):
    message = r"""[ { "note" : {"y": ["}", "\"é"]}, "y" : 1 , "\u006fp": "pub", "ack"	: true,
        "address": "000C:4E01", "x": "2026-11-02T11:00:00\u002B01:00" } ]"""
    assert json.loads(client.exchange(message)) == [{"op": "pub:ok", "address": "000C:4E01", "x": T, "y": 1}]


def test_a_binary_frame_closes_with_1003_and_invalid_utf8_with_1007(domain, client):
    client.socket.send(b"[]")
    assert client.wait_for_close() == (1003, [])
    with WebSocketTestClient(domain, "json") as other:
        other.socket.send(b'[{"op":"\xff"}]', text=True)
        assert other.wait_for_close() == (1007, [])


def test_rest_rejects_what_is_not_a_list_of_measurements(domain):
    one = {"address": "000C:3E01", "y": 1}
    for body, code, cause in [
        ({}, "bad_request", "measurements"),
        ({"measurements": []}, "bad_request", "1 or more"),
        ({"measurements": [one], "ack": True}, "bad_request", "`ack`"),
        ({"measurements": [{**one, "time": T}]}, "bad_request", "`time`"),
        ({"measurements": [one] * 1001}, "limit", "1000"),
    ]:
        reply = domain.http.post("/metric/data", json=body)
        assert (reply.status_code, reply.json()["code"]) == (422, code)
        assert cause in reply.json()["message"]
    assert domain.http.post("/metric/data?dry_run=1", json={"measurements": [one]}).status_code == 422
    assert domain.read_points("000C:3E01") == []


def test_rest_publishes_reach_subscribers_and_may_be_gzipped(domain, client):
    client.request({"op": "sub", "address": "000C:3E01", "ack": True})
    body = gzip.compress(b'{"measurements":[{"address":"000C:3E01","y":2}]}')
    (stored,) = domain.http.post("/metric/data", content=body, headers={"Content-Encoding": "gzip"}).json()[
        "measurements"
    ]
    (meas,) = client.receive()
    assert meas == {"op": "meas", **stored, "seq": domain.call("GET", "/metric/info")["seq"], "kind": "change"}

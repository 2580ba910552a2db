"""Subscribers that never read take bounded memory, and delay nobody."""

from contextlib import ExitStack

import numpy as np

from metric_broker.client.codec import Request
from metric_broker.model.ops import OpType
from tests.support.websocket import WebSocketTestClient, build_bulk_message, connect_slow_client


def read_unread_bytes(domain):
    lines = domain.http.get(f"{domain.url}/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("metric_broker_unread_bytes "))


def test_twenty_subscribers_that_never_read_are_closed_with_1013_and_a_healthy_one_misses_nothing(domain):
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect_slow_client(domain, "json")) for _ in range(20)]
        for client in stalled:
            client.request({"op": "sub-group", "group": "0001", "ack": True})
        healthy, publisher = (stack.enter_context(WebSocketTestClient(domain, "bytes")) for _ in range(2))
        healthy.request(Request(OpType.SUB_GROUP, 1, ack=True))
        max_unread_bytes = 0
        for start in range(0, 250_000, 1000):
            message = build_bulk_message(1, 0x4F00, np.arange(start, start + 1000), 0.5, ack_last=False)
            publisher.socket.send(message)
            assert healthy.socket.recv(30)[3:] == message[3:].replace(b"\x01\x01\x00\x00\x4f", b"\x21\x01\x00\x00\x4f")
            if start % 10_000 == 0:
                max_unread_bytes = max(max_unread_bytes, read_unread_bytes(domain))
        assert 20 * 2**23 < max_unread_bytes <= 20 * (2**24 + 2**18)
        assert read_unread_bytes(domain) < 20 * 2**19
        code, messages = stalled[0].wait_for_close()
        assert code == 1013
    with WebSocketTestClient(domain, "json") as resumed:
        resumed.send({"op": "sub-group", "group": "0001", "since": messages[-1][-1]["seq"]})
        remaining_count = sum(
            len(message)
            for message in iter(
                resumed.receive, [{"op": "replay_done", "seq": domain.call("GET", "/metric/info")["seq"]}]
            )
        )
    assert 1000 * len(messages) + remaining_count == 250_000

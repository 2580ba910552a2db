"""The server's system calls, traced and made to fail with strace."""

import json
import re
from contextlib import suppress
from functools import partial

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from metric_broker.client.codec import Request, decode_message, encode_message
from metric_broker.model.errors import CloseCode
from metric_broker.model.ops import OpType
from tests.durability.resource_usage import is_healthy
from tests.durability.traffic import COUNTER_TAG, Publisher, Workers, open_socket
from tests.support.server import wait_until
from tests.support.strace import trace_server

SYNCS = "fsync,fdatasync"
ONE_POINT_BODY = {"measurements": [{"address": "0010:3E00", "y": 1}]}


def list_system_calls(trace, marker):
    """Return, in order, each write of the marker to the WAL, finished fsync of the WAL, and send of the marker."""
    calls, syncing = [], set()
    for line in trace.splitlines():
        thread, call = line.split(maxsplit=1)
        if re.match(r"f(data)?sync\(\d+<[^>]*-wal>", call):
            syncing.add(thread)
        if thread in syncing and re.search(r"\) += 0\b", call):
            syncing.remove(thread)
            calls.append("sync")
        elif marker in call and re.match(r"pwrite64\(\d+<[^>]*-wal>", call):
            calls.append("write")
        elif re.match(r"\w+\(\d+<socket:", call) and (marker in call or str(encode_marker(marker)) in call):
            calls.append("send")
    return calls


def encode_marker(marker):
    return int.from_bytes(marker.encode(), "little")


def test_the_fsync_comes_before_the_ack_and_before_delivery(server, domain):
    markers = [f"MARKER{number:02}" for number in range(12)]
    # A slow fsync gives an early ack every chance to show.
    expressions = (f"trace=pwrite64,write,writev,sendto,sendmsg,{SYNCS}", f"inject={SYNCS}:delay_enter=20000")
    with (
        open_socket(domain) as in_bytes,
        connect(domain.build_socket_url("json"), proxy=None) as in_json,
        open_socket(domain) as subscriber,
    ):
        subscriber.send(encode_message([Request(OpType.SUB_GROUP, 1, ack=True)]))
        subscriber.recv(20)
        with trace_server(server, *expressions) as trace:
            for number, y in enumerate(map(encode_marker, markers)):
                measurement = {"address": "0001:3B00", "y": str(y)}
                if number % 3 == 0:
                    in_bytes.send(encode_message([Request(OpType.PUB, 1, 0x3B00, y=y, ack=True)]))
                    assert decode_message(in_bytes.recv(20))[0].error is None
                elif number % 3 == 1:
                    in_json.send(json.dumps([{"op": "pub", "ack": True, **measurement}]))
                    assert "pub:ok" in in_json.recv(20)
                else:
                    domain.call("POST", "/metric/data", {"measurements": [measurement]})
                assert decode_message(subscriber.recv(20))[0].y == y
            assert is_healthy(server)
    for marker in markers:
        calls = list_system_calls(trace.read_text(), marker)
        before_any_send = calls[: calls.index("send")]
        assert calls.count("send") == 2
        assert "write" in before_any_send and before_any_send[-1] == "sync", calls


def assert_recovers_and_survives_a_kill(server, domain, publisher):
    wait_until(partial(is_healthy, server))
    assert publisher.publish(domain, 2)
    publisher.check_stored(domain)
    server.kill()
    server.start()
    publisher.check_stored(domain)


def test_a_failed_write_is_rejected_and_neither_stored_nor_delivered(server, domain):
    publisher = Publisher(1)
    assert publisher.publish(domain)
    publisher.check_stored(domain)
    with open_socket(domain) as subscriber:
        subscriber.send(encode_message([Request(OpType.SUB, 1, COUNTER_TAG, ack=True)]))
        subscriber.recv(20)
        for error in ("EIO", "ENOSPC"):
            with trace_server(server, "trace=pwrite64", f"inject=pwrite64:error={error}"):
                assert not publisher.publish(domain)
                response = domain.http.post("/metric/data", json=ONE_POINT_BODY)
                assert (response.status_code, "retry-after" in response.headers) == (503, True)
                assert not is_healthy(server)
                publisher.check_stored(domain)
            assert publisher.publish(domain)
            assert decode_message(subscriber.recv(20))[0].y == publisher.sent - 1
    assert_recovers_and_survives_a_kill(server, domain, publisher)
    assert domain.read_points("0010:3E00") == []


def test_a_failed_fsync_is_neither_acked_nor_rejected(server, domain):
    publisher = Publisher(1)
    assert publisher.publish(domain)
    with trace_server(server, f"trace={SYNCS}", f"inject={SYNCS}:error=EIO"):
        with pytest.raises(ConnectionClosed) as closed:
            publisher.publish(domain)
        assert closed.value.rcvd.code == CloseCode.OUTCOME_UNKNOWN
        with pytest.raises(httpx.TransportError):
            domain.http.post("/metric/data", json=ONE_POINT_BODY)
        assert not is_healthy(server)
    assert_recovers_and_survives_a_kill(server, domain, publisher)


def test_a_disk_that_fails_intermittently_loses_nothing_acked(server, domain):
    publisher, close_codes = Publisher(1), []

    def publish(stop):
        while not stop.is_set():
            publisher.stream(domain, stop)
            close_codes.append(publisher.close_code)

    def seal(stop):
        while not stop.wait(0.05):
            with suppress(httpx.TransportError):
                domain.http.post("/metric/retention/run")

    faults = ("inject=pwrite64:error=EIO:when=97+97", f"inject={SYNCS}:error=EIO:when=23+23")
    with Workers(publish, seal) as workers, trace_server(server, f"trace=pwrite64,{SYNCS}", *faults):
        wait_until(lambda: workers.stop.is_set() or min(len(publisher.rejected), len(close_codes)) >= 5, timeout=120)
    assert publisher.acked
    assert_recovers_and_survives_a_kill(server, domain, publisher)

"""Past a stated limit the error is clear, and others are served as before."""

import gzip
import socket
from contextlib import ExitStack

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from metric_broker.model import limits
from tests.support.server import Server, wait_until
from tests.support.websocket import WebSocketTestClient, build_bulk_message, connect_slow_client


def exchange_bytes(server, request):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(request)
        return connection.recv(10_000)


def test_a_body_over_the_limit_is_rejected_packed_or_not(server, domain):
    head = f"POST /api/{domain.name}/metric/data HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {domain.key}\r\n"
    assert exchange_bytes(server, f"{head}Content-Length: {2**40}\r\n\r\n".encode()).startswith(b"HTTP/1.1 413")
    packed = gzip.compress(bytes(limits.BODY_BYTES + 1), 1)
    for content, headers in ((packed, {"Content-Encoding": "gzip"}), (iter([bytes(2**20)] * 33), {})):
        response = domain.http.post("/metric/data", content=content, headers=headers)
        assert (response.status_code, response.json()["code"]) == (413, "limit")


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/metric/data", b'{"measurements":' + b"[" * 1_000_000, "nested too deeply"),
        ("/metric/data", b'{"measurements":[{"y":%b%b}]}' % (b"[" * 10_000, b"]" * 10_000), "over 64 levels"),
        ("/metric/data", b'{"measurements":[{"address":"000C:3E01","y":1,"\xff":1}]}', "utf-8"),
        ("/metric/data", b"measurements=1", "malformed"),
        ("/keys", b'{"name":"%b"}' % (b"n" * 1001), "`name`"),
        ("/metric/query/raw", b'{"groups":[%b]}' % b",".join([b'"000C"'] * 10_001), "limit of 10000"),
    ],
    ids=["past the stack", "depth", "not UTF-8", "not JSON", "name", "selection"],
)
def test_an_invalid_body_is_a_422_that_names_the_cause(domain, path, body, cause):
    response = domain.http.post(path, content=body)
    assert response.status_code == 422 and cause in response.json()["message"]


def test_endless_headers_are_rejected(server):
    assert exchange_bytes(server, b"GET /health HTTP/1.1\r\nX: " + b"a" * 70_000).startswith(b"HTTP/1.1 431")


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    small_limits = {"CONNECTIONS": 8, "HANDSHAKE_SECONDS": 1, "UNREAD_BYTES_IN_TOTAL": 2**22, "QUERIES_AT_ONCE": 1}
    constants = {f"model.limits.{name}": value for name, value in small_limits.items()}
    with Server(tmp_path_factory.mktemp("tight") / "data", constants=constants) as running:
        yield running


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\n"])
def test_an_idle_handshake_is_dropped(limited_server, sent):
    assert exchange_bytes(limited_server, sent) == b""


def test_a_connection_over_the_limit_gets_503(limited_server):
    domain = limited_server.open_default_domain()
    with ExitStack() as stack:
        clients = [stack.enter_context(WebSocketTestClient(domain, "json")) for _ in range(8)]
        with pytest.raises(InvalidStatus, match="503"):
            stack.enter_context(WebSocketTestClient(domain, "json"))
        assert clients[0].drain() == []


def test_when_all_buffers_are_full_the_connection_with_the_most_unread_is_closed(limited_server):
    domain = limited_server.create_domain("buffers")
    with (
        connect_slow_client(domain, "json") as heavy,
        connect_slow_client(domain, "json") as light,
        WebSocketTestClient(domain, "bytes") as device,
    ):
        heavy.request({"op": "sub-group", "group": "0001", "ack": True})
        light.request({"op": "sub", "address": "0001:4F00", "ack": True})
        for start in range(0, 120_000, 1000):
            device.exchange(build_bulk_message(1, 0x4F00 + np.arange(1000) % 4, np.arange(start, start + 1000), 1.0))
        assert heavy.wait_for_close()[0] == 1013
        assert sum(len(light.receive()) for _ in range(120)) == 30_000


def test_a_query_over_the_number_at_once_is_told_to_retry(limited_server):
    domain, everything = limited_server.create_domain("queries"), {"groups": ["0001"]}
    with WebSocketTestClient(domain, "bytes") as device:
        for start in range(0, 600_000, 1000):
            device.exchange(build_bulk_message(1, 0x4F00, np.arange(start, start + 1000), 1.0))
    with domain.http.stream("POST", "/metric/query/raw?format=csv", json=everything):
        rejected = domain.http.get("/metric/series")
        assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
    wait_until(lambda: domain.http.get("/metric/series").is_success)

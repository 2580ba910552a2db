"""HTTP as real clients speak it: upgrade offers, cut bodies, slow readers and many large bodies."""

import asyncio
import gzip
import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import httpx
import pytest

from metric_broker.server.http.bodies import MemoryBudget
from tests.support.queries import expect_error, publish_noise
from tests.support.requirements import require_program
from tests.support.server import Server, wait_until

H2C_HEADERS = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQAoAAA"}


def build_head(domain, request_line, headers):
    fields = {"Host": "x", "Authorization": f"Bearer {domain.key}", **headers}
    return "\r\n".join(
        [f"{request_line} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    ).encode()


def connect(server, receive_buffer_bytes=None):
    connection = socket.socket()
    connection.settimeout(30)
    if receive_buffer_bytes:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
    connection.connect(("127.0.0.1", server.port))
    return connection


def read_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_write_that_offers_h2c_is_stored_and_keeps_its_connection(domain, is_chunked):
    with connect(domain.server) as connection:
        for second in (1, 2):
            body = b"tank level=%d 179000000%d" % (second, second)
            framing = {"Transfer-Encoding": "chunked"} if is_chunked else {"Content-Length": len(body)}
            head = build_head(domain, "POST /write?db=0001&precision=s", H2C_HEADERS | framing)
            message = head + (b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if is_chunked else body)
            for part in [message] if second == 1 else [head, message[len(head) :]]:
                connection.sendall(part)
            assert read_response(connection).status == 204
    assert [y for _, y in domain.read_points("0001:4F00")] == [1, 2]


def test_a_token_requested_with_curls_http2_option_has_only_the_requested_claims(domain):
    claims = [{"groups": ["0001"], "flags": "S", "audit_flags": ""}]
    command = [require_program("curl"), "-sS", "--http2", "-H", f"Authorization: Bearer {domain.key}"]
    output = subprocess.check_output([*command, "-d", json.dumps({"claims": claims}), f"{domain.http.base_url}tokens"])
    response = domain.http.get("/me", headers={"Authorization": f"Bearer {json.loads(output)['token']}"})
    assert response.json()["claims"] == claims


def test_a_body_that_is_cut_short_changes_nothing(domain):
    body = b"tank level=1 1790000001\n"
    with connect(domain.server) as connection:
        connection.sendall(
            build_head(domain, "POST /write?db=0001&precision=s", {"Content-Length": 2 * len(body)}) + body
        )
        connection.shutdown(socket.SHUT_WR)
        assert not connection.recv(100).startswith(b"HTTP/1.1 2")
    assert domain.call("GET", "/metric/series")["series"] == []


def test_firefoxs_websocket_handshake_is_accepted(domain):
    headers = {"Connection": "keep-alive, Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": 13}
    headers["Sec-WebSocket-Key"] = "dGhlIHNhbXBsZSBub25jZQ=="
    with connect(domain.server) as connection:
        connection.sendall(build_head(domain, f"GET /api/{domain.name}/metric/connect/json", headers))
        assert connection.recv(1000).startswith(b"HTTP/1.1 101")


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/tokens", {"ttl_seconds": 31536000}, "`ttl_seconds` must be at most 2592000; received 31536000"),
        ("/tokens", {"ttl_seconds": "1h"}, '`ttl_seconds` must be of type integer; received "1h"'),
        ("/tokens", {"claims": [{"flags": 7}]}, "`claims[0].flags` must be of type string; received 7"),
        ("/tokens", {"ttl": 1}, "Object contains unknown field `ttl`: this route takes ttl_seconds, claims"),
        ("/metric/query/raw", {"groups": ["0001"], "order": "up"}, '`order` must be one of asc, desc; received "up"'),
    ],
)
def test_a_validation_error_names_the_field_the_value_and_what_is_allowed(domain, path, body, message):
    response = domain.http.post(path, json=body)
    assert (response.status_code, response.json()["message"]) == (422, message)


def test_a_parameter_error_names_the_value(domain):
    assert expect_error(domain, "GET", "/series?limit=0") == 'limit must be greater than or equal to 1; received "0"'


def test_unknown_routes_and_methods_get_json_errors(domain):
    assert expect_error(domain, "GET", "/nothing", status=404, code="not_found").startswith("Not Found")
    response = domain.http.get("/metric/data")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


@pytest.fixture(scope="module")
def small_server(tmp_path_factory):
    limits = {"STALLED_READER_SECONDS": 1, "RECEIVED_BODY_BYTES": 2**22}
    constants = {f"model.limits.{name}": value for name, value in limits.items()}
    with Server(tmp_path_factory.mktemp("small") / "data", constants=constants) as running:
        yield running


def test_a_slow_reader_keeps_its_download_and_a_stalled_one_loses_it(small_server):
    domain, body = small_server.create_domain("downloads"), b'{"groups": ["0001"]}'
    publish_noise(domain, "0001:4F00", 300_000)
    head = build_head(domain, "POST /api/downloads/metric/query/raw?format=csv", {"Content-Length": len(body)})
    with connect(small_server, 4096) as slow, connect(small_server, 4096) as stalled:
        slow.sendall(head + body)
        stalled.sendall(head + body)
        download, received = read_response(slow), b""
        for _ in range(40):  # 40 KB/s: far less in a timeout than frees the server's socket for another write
            received += download.read(4096)
            time.sleep(0.1)
        assert (received + download.read()).count(b"\n") == 300_001
        with pytest.raises(Exception, match=r"IncompleteRead|reset"):
            read_response(stalled).read()


def test_a_domain_over_its_budget_for_bodies_must_retry_while_others_are_served(small_server):
    busy, other = small_server.create_domain("busy"), small_server.create_domain("other")
    body = b"# padding\n" * 150_000 + b"tank level=1\n"

    def write(domain):
        return domain.http.post(f"{domain.url}/write?db=0001", content=body)

    def write_beside_unfinished_body():
        """The two bodies race for the budget. If the unfinished one loses, the next call sends another."""
        unfinished = connections.enter_context(connect(small_server))
        unfinished.sendall(build_head(busy, "POST /write?db=0001", {"Content-Length": len(body) + 1}) + body)
        return write(busy)

    with ExitStack() as connections:
        wait_until(lambda: write_beside_unfinished_body().headers.get("retry-after"))
        assert write(other).status_code == 204
    wait_until(lambda: write(busy).status_code == 204)


def test_concurrent_gzipped_bodies_wait_for_their_turn_and_are_all_stored(domain):
    padding = gzip.compress((b"#" * 1023 + b"\n") * 4096, 1)

    def write(index):
        body = padding + gzip.compress(b"tank level=%d %d\n" % (index, 1_790_000_000 + index))
        headers = {"Authorization": f"Bearer {domain.key}", "Content-Encoding": "gzip"}
        return client.post(f"{domain.url}/write?db=0001&precision=s", content=body, headers=headers).status_code

    with httpx.Client(timeout=60, verify=False) as client, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(write, range(12))) == [204] * 12
    assert [y for _, y in domain.read_points("0001:4F00")] == list(range(12))


def test_the_budget_is_never_exceeded_and_a_cancelled_waiter_leaks_nothing():
    async def check():
        budget = MemoryBudget(100)
        await budget.reserve("a", 50)
        await budget.reserve("b", 40)
        cancelled, first, second = (asyncio.create_task(budget.reserve(domain, 30)) for domain in "cac")
        await asyncio.sleep(0)
        cancelled.cancel()
        budget.release("b", 40)
        await second
        assert not first.done()
        budget.release("a", 50)
        await first
        assert (budget.try_reserve("d", 41), budget.try_reserve("d", 40)) == (False, True)

    asyncio.run(check())

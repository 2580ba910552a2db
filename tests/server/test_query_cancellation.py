"""A query that would never end, on a real server: it stops at a disconnect or its deadline, and blocks no Domain."""

import json
import select
import socket
from contextlib import ExitStack

from tests.support.queries import build_query_body, expect_error, format_offset
from tests.support.server import Server, wait_until

COUNTER = "000C:4F01"
# With a lookback of 0, the search for the reading before a dropout goes back a nanosecond at a time.
ENDLESS_LOOKBACK = {"query.operators.counters._FIRST_LOOKBACK": 0}
ENDLESS_QUERY = build_query_body(COUNTER, format_offset(1), until=format_offset(9), functions=["increase"])


def publish_dropout(domain):
    domain.publish(COUNTER, [format_offset(0), format_offset(2)], [0, 5])


def send_endless_query(server, domain):
    body = json.dumps(ENDLESS_QUERY)
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(
        f"POST /api/{domain.name}/metric/query/aggregate HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {domain.key}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection


def test_abandoned_queries_free_their_slots_and_never_block_another_domain(tmp_path):
    constants = {**ENDLESS_LOOKBACK, "model.limits.QUERIES_AT_ONCE": 6, "model.limits.QUERY_SECONDS": 3600}
    with Server(tmp_path / "data", constants=constants) as server:
        busy, other = server.open_default_domain(), server.create_domain("other")
        publish_dropout(busy)
        with ExitStack() as stack:
            connections = [stack.enter_context(send_endless_query(server, busy)) for _ in range(7)]
            [rejected], _, _ = select.select(connections, [], [], 30)
            assert rejected.recv(100).startswith(b"HTTP/1.1 503")
            assert busy.http.get("/metric/series").status_code == 503
            for path in ("/series", "/snapshot?select=a", "/prometheus/api/v1/query?query=a"):
                assert other.http.get(f"/metric{path}").status_code == 200
        wait_until(lambda: busy.http.get("/metric/series").is_success)
        assert "Traceback" not in server.log.read_text()


def test_a_query_ends_at_its_deadline(tmp_path):
    with Server(tmp_path / "data", constants={**ENDLESS_LOOKBACK, "model.limits.QUERY_SECONDS": 0.2}) as server:
        domain = server.open_default_domain()
        publish_dropout(domain)
        assert "query_seconds=0.2" in expect_error(domain, "POST", "/query/aggregate", ENDLESS_QUERY, code="limit")

"""A commit that gets no response is looked up, never guessed."""

import struct

import pytest

from tests.cluster.nodes import connect_via, get_health
from tests.cluster.proxy import CommitFault, TcpProxy
from tests.support.server import Server, wait_until
from tests.support.websocket import WebSocketTestClient

ADDRESS, Y = "000C:6F01", 1234.56789
PUB = {"op": "pub", "address": ADDRESS, "x": 1, "y": Y, "ack": True}


@pytest.fixture(scope="module")
def proxy(postgres):
    with TcpProxy(postgres.port) as running:
        yield running


@pytest.fixture(scope="module")
def node(pair, postgres, proxy, tmp_path_factory):
    """A third node, which reaches the database through the proxy."""
    url = pair[0].database.replace(f":{postgres.port}/", f":{proxy.port}/")
    with Server(tmp_path_factory.mktemp("proxied") / "data", database=url) as running:
        yield running


@pytest.mark.parametrize(
    ("fault", "is_stored"),
    [(CommitFault.DROP_REQUEST, False), (CommitFault.DROP_RESPONSE, True), (CommitFault.DELAY_REQUEST, True)],
)
def test_the_reply_to_an_unanswered_commit_says_what_became_of_it(node, proxy, domain, fault, is_stored):
    proxied = connect_via(node, domain)
    with WebSocketTestClient(proxied, "json") as publisher, WebSocketTestClient(proxied, "json") as subscriber:
        subscriber.request({"op": "sub-group", "group": "000C", "ack": True})
        proxy.inject_commit_fault(struct.pack("<d", Y), fault)
        (reply,) = publisher.request(PUB)
        assert proxy.fault is None
        assert (reply["op"], reply.get("code")) == (("pub:ok", None) if is_stored else ("pub:error", "internal"))
        assert [meas["y"] for message in subscriber.drain() for meas in message] == [Y] * is_stored
    assert proxied.read_points(ADDRESS) == domain.read_points(ADDRESS) == [(1, Y)] * is_stored


def test_a_commit_that_cannot_be_looked_up_is_never_reported_as_not_stored(node, proxy, domain):
    proxied = connect_via(node, domain)
    with WebSocketTestClient(proxied, "json") as publisher, WebSocketTestClient(proxied, "json") as subscriber:
        subscriber.request({"op": "sub-group", "group": "000C", "ack": True})
        proxy.inject_commit_fault(struct.pack("<d", Y), CommitFault.DROP_RESPONSE_AND_STAY_DOWN)
        publisher.send(PUB)
        wait_until(lambda: get_health(node).status_code == 503, timeout=8)
        assert publisher.wait_for_close() == (1011, [])
        assert domain.read_points(ADDRESS) == [(1, Y)]
        proxy.is_down = False
        assert [meas["y"] for meas in subscriber.receive()] == [Y]
        assert subscriber.drain() == []

"""Whichever node a client reaches, it finds the same broker."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.nodes import connect_via, read_gauge
from tests.cluster.traffic import Traffic
from tests.support.postgres import execute
from tests.support.server import Domain, wait_until
from tests.support.websocket import WebSocketTestClient

ADDRESS = "000C:6F01"


@pytest.fixture
def views(pair, domain):
    """One Domain: on the node that holds its lease, and on the other."""
    return domain, connect_via(pair[1], domain)


@pytest.fixture(params=["from the lease holder", "to the lease holder"])
def ordered_views(views, request):
    return views if request.param == "from the lease holder" else views[::-1]


def test_nodes_that_start_together_create_one_domain_with_one_key(pair):
    (creator,) = [node for node in pair if (node.data / "admin.key").exists()]
    assert execute(creator.database, "SELECT count(*) FROM domains WHERE name = 'default'") == [(1,)]
    for node in pair:
        assert connect_via(node, creator.open_default_domain()).call("GET", "/me")["admin"]


def test_subscribers_of_all_nodes_get_one_order(pair, domain):
    with Traffic(domain, pair) as traffic:
        traffic.wait_for_acks()
        traffic.check(*pair)


def test_a_read_sees_what_another_node_has_just_acked(ordered_views):
    writer, reader = ordered_views
    for number in range(20):
        writer.publish(ADDRESS, [0], [number])
        assert reader.read_points(ADDRESS) == [(0, number)]


def test_server_times_of_two_nodes_never_collide(views):
    def publish(view):
        for _ in range(10):
            view.call("POST", "/metric/data", {"measurements": [{"address": "000C:3F01", "y": 1}] * 50})

    with ThreadPoolExecutor() as executor:
        list(executor.map(publish, views))
    assert len(views[0].read_points("000C:3F01")) == 1000


def test_a_cursor_of_one_node_works_on_the_other(ordered_views):
    first, second = ordered_views
    first.publish(ADDRESS, [1], [1])
    cursor = first.call("GET", "/metric/snapshot")["seq"]
    first.publish(ADDRESS, [2], [2])
    first.call("POST", "/metric/retention/run")
    with WebSocketTestClient(second, "json") as subscriber:
        (meas,) = subscriber.request({"op": "sub-group", "group": "000C", "since": cursor})
        assert meas["y"] == 2
        assert subscriber.receive() == [{"op": "replay_done", "seq": meas["seq"]}]
    windows = [view.call("GET", "/metric/info") for view in ordered_views]
    assert [(info["oldest_seq"], info["seq"]) for info in windows] == [("0", meas["seq"])] * 2


def test_settings_and_tokens_hold_on_the_other_node_at_once(ordered_views):
    writer, reader = ordered_views
    writer.call("PUT", f"/metric/tags/{ADDRESS}", {"name": "Kjøler ❄"})
    assert reader.call("GET", f"/metric/tags/{ADDRESS}")["name"] == "Kjøler ❄"
    token = writer.call("POST", "/tokens", {})["token"]
    assert reader.http.get("/me", headers={"Authorization": f"Bearer {token}"}).status_code == 200


def test_nodes_that_allocate_at_once_give_each_source_one_tag(views):
    def allocate(view):
        bodies = [{"groups": ["000C"], "dtype": "cts_f64", "sources": [f"sensor {number}"]} for number in range(10)]
        return [view.call("POST", "/metric/tags/allocate", body)["addresses"][0] for body in bodies]

    with ThreadPoolExecutor() as executor:
        first, second = executor.map(allocate, views)
    assert first == second
    assert len(set(first)) == 10


def test_a_purge_holds_on_the_other_node_at_once(ordered_views):
    purger, reader = ordered_views
    reader.publish(ADDRESS, [1, 2], [1, 2])
    reader.call("POST", "/metric/retention/run")
    reader.publish(ADDRESS, [3, 4], [3, 4])
    cursor = reader.call("GET", "/metric/info")["seq"]
    assert purger.call("POST", "/metric/purge", {"target": ADDRESS, "from": 2, "until": 4}) == {"deleted": 2}
    assert reader.read_points(ADDRESS) == [(1, 1), (4, 4)]
    assert reader.call("GET", "/metric/series")["series"][0]["count"] == 2
    assert reader.call("GET", "/metric/audit")["entries"][0]["op"] == "purge:ok"
    with WebSocketTestClient(reader, "json") as subscriber:
        assert subscriber.request({"op": "sub-group", "group": "000C", "since": cursor})[0]["op"] == "replay_lost"


def test_a_sweep_follows_the_settings_that_another_node_made(ordered_views):
    setter, sweeper = ordered_views
    setter.publish(ADDRESS, [1, 2, 3], [1, 2, 3])
    setter.call("PUT", "/metric/groups/000C", {"retention_days": 30, "max_points": 1})
    assert sweeper.call("POST", "/metric/retention/run") == {"deleted": 2}
    assert setter.read_points(ADDRESS) == [(3, 3)]


def test_a_revocation_closes_connections_on_the_other_node(ordered_views):
    admin, other = ordered_views
    created = admin.call("POST", "/keys", {"name": "device", "claims": [{"groups": ["000C"], "flags": "P"}]})
    device = Domain(other.server, other.name, created["key"])
    with WebSocketTestClient(device, "json") as client:
        admin.call("DELETE", f"/keys/{created['id']}")
        assert device.http.get("/me").status_code == 401
        assert client.wait_for_close() == (1008, [])


def test_a_node_frees_the_points_that_another_has_sealed(pair, views):
    lease_holder, follower = views
    follower.publish(ADDRESS, range(500), range(500))
    before = read_gauge(pair[1], "unsealed_points")
    lease_holder.call("POST", "/metric/retention/run")
    wait_until(lambda: read_gauge(pair[1], "unsealed_points") == before - 500)
    assert len(follower.read_points(ADDRESS)) == 500

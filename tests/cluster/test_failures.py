"""Nodes and databases die, freeze and come back under load."""

from concurrent.futures import ThreadPoolExecutor

import psycopg

from tests.cluster.nodes import (
    assert_no_corruption,
    connect_via,
    create_leased_domain,
    freeze_node,
    get_health,
    has_lease,
    run_nodes,
)
from tests.cluster.traffic import Traffic
from tests.support.postgres import execute
from tests.support.queries import seal
from tests.support.server import wait_until
from tests.support.websocket import WebSocketTestClient

_WAITING_FOR_BLOCKS = "SELECT 1 FROM pg_locks WHERE relation = 'blocks'::regclass AND NOT granted"


def test_killing_a_node_loses_no_acked_point_and_moves_maintenance(postgres, tmp_path):
    with run_nodes(tmp_path, postgres.create_database()) as (killed_node, survivor):
        domain = connect_via(survivor, create_leased_domain(killed_node))
        with Traffic(domain, [killed_node, survivor]) as traffic:
            traffic.wait_for_acks()
            seal(domain)
            traffic.wait_for_acks()
            killed_node.kill()
            traffic.wait_for_acks()
            killed_node.start()
            seal(domain)
            traffic.wait_for_acks()
            traffic.check(killed_node, survivor)
        assert has_lease(killed_node, domain) != has_lease(survivor, domain)
        assert_no_corruption(survivor.database)


def test_a_node_that_froze_while_sealing_corrupts_nothing_when_it_resumes(postgres, tmp_path):
    url = postgres.create_database(password="has no special rights")
    with run_nodes(tmp_path, url) as (frozen_node, other), ThreadPoolExecutor() as executor:
        domain = connect_via(other, create_leased_domain(frozen_node))
        domain.publish("000B:6F01", [1, 2, 3], [1, 2, 3])
        with Traffic(domain, [frozen_node, other]) as traffic, psycopg.connect(url) as blocker:
            traffic.wait_for_acks()
            # This stops the seal inside its transaction, where it holds the lease's row.
            blocker.execute("LOCK blocks IN SHARE MODE")
            sealing = executor.submit(seal, domain)
            wait_until(lambda: execute(url, _WAITING_FOR_BLOCKS))
            with freeze_node(frozen_node):
                blocker.rollback()
                sealing.result()
                assert has_lease(other, domain)
                assert domain.call("POST", "/metric/purge", {"target": "000B"}) == {"deleted": 3}
                traffic.wait_for_acks()
            wait_until(lambda: not has_lease(frozen_node, domain))
            traffic.wait_for_acks()
            traffic.check(frozen_node, other)
        assert domain.read_points("000B:6F01") == connect_via(frozen_node, domain).read_points("000B:6F01") == []
        assert_no_corruption(url)


def test_while_the_database_is_down_pubs_fail_and_health_reveals_no_detail(own_postgres, tmp_path):
    pub = {"op": "pub", "address": "000C:6F01", "ack": True}
    with run_nodes(tmp_path, own_postgres.create_database()) as nodes:
        domain = create_leased_domain(nodes[0])
        other = connect_via(nodes[1], domain)
        with (
            WebSocketTestClient(domain, "json") as publisher,
            WebSocketTestClient(other, "json") as subscriber,
            WebSocketTestClient(other, "json") as resumer,
        ):
            subscriber.request({"op": "sub-group", "group": "000C", "ack": True})
            own_postgres.stop()
            (reply,) = publisher.request({**pub, "x": 1, "y": 1})
            assert (reply["op"], reply["code"]) == ("pub:error", "internal")
            # The cursor may come from a node that is ahead, so it must not be reported as lost.
            resumer.send({"op": "sub-group", "group": "000C", "since": "1"})
            assert resumer.wait_for_close() == (1013, [])
            wait_until(lambda: all(get_health(node).status_code == 503 for node in nodes))
            for response in (get_health(nodes[1]), domain.http.get("/metric/series")):
                assert (response.status_code, response.json()["code"]) == (503, "internal")
                assert "database" in response.text and "127.0.0.1" not in response.text

            own_postgres.start()
            wait_until(lambda: all(get_health(node).status_code == 200 for node in nodes))
            assert publisher.request({**pub, "x": 2, "y": 2})[0]["op"] == "pub:ok"
            assert [meas["y"] for meas in subscriber.receive()] == [2]
        assert domain.read_points("000C:6F01") == [(2, 2)]


def test_a_node_behind_the_trimmed_journal_reloads_and_makes_its_subscribers_resume(postgres, tmp_path):
    with run_nodes(tmp_path, postgres.create_database(), "--replay-mb", "0") as (other, frozen_node):
        domain = create_leased_domain(other)
        lagging = connect_via(frozen_node, domain)
        sub = {"op": "sub-group", "group": "000C"}
        with WebSocketTestClient(lagging, "json") as subscriber:
            subscriber.request({**sub, "since": "now"})
            domain.publish("000C:6F01", [1], [1])
            cursor = subscriber.receive()[0]["seq"]
            with freeze_node(frozen_node):
                domain.publish("000C:6F01", [2], [2])
                seal(domain)
                domain.publish("000C:6F01", [3], [3])
            assert subscriber.wait_for_close() == (1013, [])
        assert lagging.read_points("000C:6F01") == [(1, 1), (2, 2), (3, 3)]
        with WebSocketTestClient(lagging, "json") as subscriber:
            assert subscriber.request({**sub, "since": cursor})[0]["op"] == "replay_lost"
            domain.publish("000C:6F01", [4], [4])
            assert subscriber.receive()[0]["y"] == 4

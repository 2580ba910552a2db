"""Nodes follow a promotion or a restore of the database by themselves."""

from contextlib import contextmanager

import psutil
import pytest

from tests.cluster.nodes import assert_no_corruption, connect_via, create_leased_domain, get_health, run_nodes
from tests.cluster.traffic import Traffic
from tests.support.postgres import execute
from tests.support.queries import seal
from tests.support.server import Domain, Server, wait_until
from tests.support.websocket import WebSocketTestClient

ADDRESS = "000C:6F01"
SUBSCRIPTION = {"op": "sub-group", "group": "000C"}


@contextmanager
def freeze_postgres(postgres):
    """The kernel still accepts connections and acknowledges packets, so no TCP timeout fires."""
    postmaster = psutil.Process(int((postgres.data / "postmaster.pid").read_text().split()[0]))
    postmaster.suspend()
    processes = [postmaster]
    try:
        for child in postmaster.children():
            child.suspend()
            processes.append(child)
        yield
    finally:
        for process in processes:
            process.resume()


@contextmanager
def stop_postgres(postgres):
    postgres.stop()
    yield


@contextmanager
def keep_postgres_running(_):
    """Without its synchronous standby it still answers reads, but every commit hangs."""
    yield


def add_host(url, postgres, *, first):
    return (
        url.replace("@", f"@127.0.0.1:{postgres.port},")
        if first
        else f",127.0.0.1:{postgres.port}/".join(url.rsplit("/", 1))
    )


@pytest.mark.parametrize("fail_primary", [stop_postgres, freeze_postgres, keep_postgres_running])
def test_promoting_the_synchronous_standby_loses_no_acked_point(own_postgres, tmp_path, fail_primary):
    primary, url = own_postgres, own_postgres.create_database()
    with primary.create_standby() as standby:
        primary.require_standby()
        # The nodes must skip a standby that comes first, and leave a primary that comes first.
        url = add_host(url, standby, first=fail_primary is stop_postgres)
        with run_nodes(tmp_path, url) as nodes:
            domain = create_leased_domain(nodes[0])
            with Traffic(domain, nodes) as traffic:
                traffic.wait_for_acks()
                seal(domain)
                traffic.wait_for_acks()
                with fail_primary(primary):
                    standby.promote()
                    traffic.wait_for_acks()
                    traffic.check(*nodes)
        primary.stop()
        assert_no_corruption(url)


def test_several_hosts_without_a_synchronous_standby_are_rejected(postgres, tmp_path):
    node = Server(tmp_path / "data", database=add_host(postgres.create_database(), postgres, first=True))
    result = node.run_command("serve", "--port", str(node.port))
    assert result.returncode == 1
    assert "synchronous_standby_names" in result.stderr and "--allow-async-failover" in result.stderr


def check_rollback(nodes, take_snapshot, roll_back):
    """Both nodes must discard all that happened between the two calls, with no restart."""
    domain = create_leased_domain(nodes[0])
    other = connect_via(nodes[1], domain)
    domain.publish(ADDRESS, [1, 2], [1, 2])
    domain.call("PUT", f"/metric/tags/{ADDRESS}", {"name": "kept"})
    kept_cursor = other.call("GET", "/metric/info")["seq"]
    take_snapshot()

    domain.call("POST", "/metric/purge", {"target": ADDRESS, "until": 2})
    domain.call("PUT", f"/metric/tags/{ADDRESS}", {"name": "lost"})
    lost_key, lost_domain = other.with_claims(admin=True), create_leased_domain(nodes[1], "lost")
    lost_token = Domain(nodes[1], domain.name, domain.call("POST", "/tokens", {})["token"])
    assert all(view.call("GET", "/me") for view in (lost_key, lost_token))
    with WebSocketTestClient(other, "json") as subscriber, WebSocketTestClient(lost_domain, "json") as lost_client:
        subscriber.request({**SUBSCRIPTION, "since": "now"})
        domain.publish(ADDRESS, [3], [3])
        lost_cursor = subscriber.receive()[0]["seq"]
        seal(domain)
        roll_back()
        assert (subscriber.wait_for_close()[0], lost_client.wait_for_close()[0]) == (1013, 1008)

    wait_until(lambda: all(get_health(node).status_code == 200 for node in nodes))
    for view in (other, domain):
        assert view.read_points(ADDRESS) == [(1, 1), (2, 2)]
        assert view.call("GET", f"/metric/tags/{ADDRESS}")["name"] == "kept"
    assert [view.http.get("/me").status_code for view in (lost_key, lost_token, lost_domain)] == [401] * 3
    other.publish(ADDRESS, [4], [4])
    seal(other)
    assert domain.read_points(ADDRESS) == [(1, 1), (2, 2), (4, 4)]
    with WebSocketTestClient(other, "json") as subscriber:
        assert subscriber.request({**SUBSCRIPTION, "since": lost_cursor})[0]["op"] == "replay_lost"
        assert [meas["y"] for meas in subscriber.request({**SUBSCRIPTION, "since": kept_cursor})] == [4]
    assert_no_corruption(nodes[0].database)


def test_nodes_reload_after_the_promotion_of_an_asynchronous_standby(own_postgres, tmp_path):
    primary, url = own_postgres, own_postgres.create_database()
    with primary.create_standby() as standby:

        def disconnect_standby():
            ((position,),) = execute(url, "SELECT pg_current_wal_lsn()")
            wait_until(lambda: execute(url, "SELECT 1 FROM pg_stat_replication WHERE replay_lsn >= %s", position))
            standby.stop()

        def promote_standby():
            primary.stop()
            standby.start().promote()

        with run_nodes(tmp_path, add_host(url, standby, first=False), "--allow-async-failover") as nodes:
            check_rollback(nodes, disconnect_standby, promote_standby)


def test_nodes_reload_after_a_restore_under_their_open_connections(postgres, tmp_path):
    url, dump = postgres.create_database(), postgres.directory / f"{tmp_path.name}.dump"
    with run_nodes(tmp_path, url) as nodes:
        check_rollback(
            nodes,
            lambda: postgres.run("pg_dump", "--format=custom", "--file", dump, url),
            lambda: postgres.run("pg_restore", "--clean", "--single-transaction", "--dbname", url, dump),
        )

import json
import time
from contextlib import ExitStack, closing

import httpx
import pytest
from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from metric_broker.model import limits
from metric_broker.model.times import DAY, MINUTE, parse_time
from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.metadata.registry import Registry
from tests.support.server import Domain, Server, wait_until

X = "2026-11-02T10:00:00Z"


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("public") / "data", "--public-playground") as running:
        yield running


def request_sandbox(server, credential=None, **params):
    headers = {"Authorization": f"Bearer {credential}"} if credential else {}
    return httpx.post(f"{server.url}/playground/sandbox", headers=headers, params=params, timeout=60, verify=False)


class Visitor(Domain):
    def __init__(self, server, credential=None, **params):
        response = request_sandbox(server, credential, **params)
        assert response.status_code == 201, response.text
        self.sandbox = response.json()
        super().__init__(server, self.sandbox["domain"], self.sandbox["token"])
        self.group = self.sandbox["group"]
        self.address = f"{self.group}:4F01"

    def get_remaining_points(self):
        return self.http.get(f"{self.url}/playground/sandbox").json()["points_left"]

    def connect(self):
        return connect(self.build_socket_url("json"), max_size=None)

    def replace_one_point(self, times):
        """Return the code of each reply, which is None for `pub:ok`."""
        pub, codes = {"op": "pub", "address": self.address, "x": X, "y": 1, "ack": True}, []
        with self.connect() as socket:
            for start in range(0, times, 1000):
                codes += [op.get("code") for op in exchange_ops(socket, [pub] * min(1000, times - start))]
        return codes


def exchange_ops(socket, ops):
    socket.send(json.dumps(ops))
    return json.loads(socket.recv(20))


def query_database(server, sql):
    with closing(DataDirectory(server.data).open_database()) as database:
        return database.query(sql)


def expire_sandbox(visitor):
    key_id, directory = int(visitor.group, 16), DataDirectory(visitor.server.data)
    with (
        closing(directory.open_database()) as database,
        Registry(database, time.time_ns).edit_domain("playground") as edit,
    ):
        key = edit.domain.keys[key_id]
        edit.put(key_id, replace(key, expires_at=key.expires_at - DAY - MINUTE))


def test_a_sandbox_needs_a_credential_unless_the_playground_is_public(server, domain, public):
    response = request_sandbox(server)
    assert (response.status_code, "--public-playground" in response.json()["message"]) == (401, True)
    assert request_sandbox(server, "mbk_wrong").status_code == 401
    visitor = Visitor(server, domain.with_claims({"groups": ["000C"], "flags": "S"}).key)
    assert request_sandbox(server, visitor.key).status_code == 403
    assert request_sandbox(public).status_code == 201
    assert [httpx.get(f"{item.url}/playground/terms").json()["public"] for item in (server, public)] == [False, True]


def test_a_sandbox_is_one_group_of_the_visitors_own_for_a_day(public):
    mine, other = Visitor(public, group="000C"), Visitor(public, group="000C")
    assert mine.group == "000C" != other.group
    assert abs(parse_time(mine.sandbox["expires_at"], "") - time.time_ns() - DAY) < MINUTE
    mine.publish(mine.address, [X], [23.5])
    assert mine.read_points(mine.address) == [(X, 23.5)]
    with other.connect() as socket:
        ops = [{"op": "sub-group", "group": "000C"}, {"op": "pub", "address": mine.address, "x": X, "y": 0}]
        assert [op["code"] for op in exchange_ops(socket, ops)] == ["forbidden", "forbidden"]
    assert httpx.get(f"{public.url}/api/default/me", headers=mine.http.headers).status_code == 401


def test_a_visitor_can_store_nothing_but_points(public):
    visitor = Visitor(public)
    for method, path, body in [
        ("POST", "/tokens", {}),
        ("POST", "/keys", {}),
        ("POST", "/metric/tags/allocate", {"groups": [visitor.group], "dtype": "cts_f64", "sources": ["a"]}),
        ("PUT", f"/metric/tags/{visitor.address}", {"name": "a"}),
        ("PUT", f"/metric/groups/{visitor.group}", {"name": "a"}),
        ("PUT", "/metric/discriminations/a", {"items": {}}),
        ("POST", "/metric/purge", {"target": visitor.group}),
    ]:
        assert visitor.http.request(method, path, json=body).status_code == 403, path
    assert not any(
        '"admin":true' in body for (body,) in query_database(public, "SELECT body FROM documents WHERE domain > 1")
    )


def test_a_visitor_cannot_allocate_tags_through_line_protocol(public):
    visitor = Visitor(public)
    for path, parameters, options in [
        ("/api/v2/write", {"bucket": visitor.group}, {"headers": {"Authorization": f"Token {visitor.key}"}}),
        ("/write", {"db": visitor.group, "p": visitor.key}, {}),
        ("/write", {"db": visitor.group}, {"auth": ("me", visitor.key)}),
    ]:
        assert httpx.post(public.url + path, params=parameters, content="boiler t=1", **options).status_code == 403
    assert not query_database(public, "SELECT 1 FROM documents WHERE kind = 'tag'")


def test_a_large_body_is_refused_unread(public):
    visitor = Visitor(public)
    assert visitor.http.post("/metric/data", content=b" " * (limits.SANDBOX_BODY_BYTES + 1)).status_code == 413
    assert visitor.http.post("/metric/data", content=iter([b"{}"])).status_code == 413


def test_the_cap_counts_replaced_points_on_every_door_and_spares_other_sandboxes(public):
    visitor = Visitor(public)
    visitor.publish(visitor.address, [X] * 5, [1] * 5)
    assert visitor.replace_one_point(limits.SANDBOX_POINTS - 5) == [None] * (limits.SANDBOX_POINTS - 5)
    assert visitor.replace_one_point(1) == ["limit"]
    response = visitor.http.post("/metric/data", json={"measurements": [{"address": f"{visitor.group}:3E01", "y": 1}]})
    assert (response.status_code, response.json()["code"], visitor.get_remaining_points()) == (422, "limit", 0)
    assert Visitor(public).replace_one_point(1) == [None]


def test_a_rest_call_that_would_cross_the_cap_stores_and_costs_nothing(public):
    visitor = Visitor(public)
    visitor.replace_one_point(limits.SANDBOX_POINTS - 2)
    three = [{"address": f"{visitor.group}:3E01", "y": 1}] * 3
    assert visitor.http.post("/metric/data", json={"measurements": three}).json()["code"] == "limit"
    assert (visitor.read_points(f"{visitor.group}:3E01"), visitor.get_remaining_points()) == ([], 2)


def test_refusals_and_subscription_acks_take_no_disk_and_subscriptions_are_capped(public):
    visitor = Visitor(public)
    size_of_journal = "SELECT max(position) FROM journal"
    before = query_database(public, size_of_journal)[0][0]
    subs = [{"op": "sub", "address": f"{visitor.group}:{0x4000 + n:04X}", "ack": True} for n in range(1000)]
    with visitor.connect() as socket:
        fitting, excess = subs[: limits.SANDBOX_SUBSCRIPTIONS], subs[limits.SANDBOX_SUBSCRIPTIONS :]
        codes = [op.get("code") for part in (fitting, excess) for op in exchange_ops(socket, part)]
        assert len(exchange_ops(socket, [{"op": "pub", "address": "FFFF:3E01", "y": 1}] * 1000)) == 1000
        assert len(exchange_ops(socket, [{"op": "unsub-group", "group": "FFFF", "ack": True}] * 1000)) == 1000
    assert codes == [None] * limits.SANDBOX_SUBSCRIPTIONS + ["limit"] * (1000 - limits.SANDBOX_SUBSCRIPTIONS)
    visitor.replace_one_point(1)  # its ack follows every earlier commit
    assert 0 < query_database(public, size_of_journal)[0][0] - before < 100


def test_a_sandbox_keeps_only_a_few_connections(public):
    visitor = Visitor(public)
    with ExitStack() as stack:
        sockets = [stack.enter_context(visitor.connect()) for _ in range(limits.SANDBOX_CONNECTIONS + 2)]
        wait_until(lambda: [socket.close_code for socket in sockets].count(1013) == 2)
        assert [socket.close_code for socket in sockets].count(None) == limits.SANDBOX_CONNECTIONS


def test_the_playground_keeps_only_so_many_connections_in_all(public):
    visitors = [Visitor(public) for _ in range(limits.PLAYGROUND_CONNECTIONS // limits.SANDBOX_CONNECTIONS + 1)]
    with ExitStack() as stack:
        sockets = [stack.enter_context(item.connect()) for item in visitors * limits.SANDBOX_CONNECTIONS]
        wait_until(lambda: [socket.close_code for socket in sockets].count(None) == limits.PLAYGROUND_CONNECTIONS)


def test_a_wiped_group_shows_the_next_visitor_nothing(public):
    first = Visitor(public)
    with first.connect() as socket:
        exchange_ops(socket, [{"op": "sub-group", "group": first.group, "since": "now", "ack": True}])
        cursor = json.loads(socket.recv(20))[0]["seq"]
        first.replace_one_point(10)
        expire_sandbox(first)
        with pytest.raises(ConnectionClosed, match="1008"):
            while True:
                socket.recv(20)
    number = int(first.group, 16)
    wait_until(lambda: not query_database(public, f"SELECT 1 FROM tokens WHERE domain > 1 AND key_id = {number}"))
    assert not query_database(
        public, f"SELECT 1 FROM blocks WHERE {number} BETWEEN first_address >> 16 AND last_address >> 16"
    )

    second = Visitor(public, group=first.group)
    assert (second.group, second.get_remaining_points()) == (first.group, limits.SANDBOX_POINTS)
    assert first.http.get("/me").status_code == 401
    assert second.call("GET", "/metric/series")["series"] == second.read_points(second.address) == []
    for since, ending in (("0", "replay_lost"), (cursor, "replay_lost"), ("latest", "replay_done")):
        with second.connect() as socket:
            assert [
                op["op"] for op in exchange_ops(socket, [{"op": "sub-group", "group": second.group, "since": since}])
            ] == [ending]


def test_the_caps_outlive_a_crash(tmp_path):
    with Server(tmp_path / "data", "--public-playground") as server:
        earlier = Visitor(server)
        earlier.replace_one_point(7)
        expire_sandbox(earlier)
        wait_until(lambda: not query_database(server, "SELECT 1 FROM tokens"))
        visitor = Visitor(server, group=earlier.group)
        visitor.replace_one_point(limits.SANDBOX_POINTS - 10)
        assert len({Visitor(server).group for _ in range(limits.SANDBOXES - 1)}) == limits.SANDBOXES - 1
        visitor.replace_one_point(7)  # in the head, where the others have been sealed
        server.kill()
        server.start()
        assert visitor.replace_one_point(3) + visitor.replace_one_point(1) == [None, None, None, "limit"]
        response = request_sandbox(server).json()
        assert (response["code"], "The next is free at" in response["message"]) == ("limit", True)


def test_a_sandbox_whose_journal_is_gone_counts_as_full_after_a_restart(tmp_path):
    with Server(tmp_path / "data", "--public-playground", "--replay-mb", "0") as server:
        visitor = Visitor(server)
        assert visitor.replace_one_point(1) == [None]
        server.kill()
        server.run_command("compact", "--replay-mb", "0")
        server.start()
        assert visitor.replace_one_point(1) == ["limit"]


def test_nodes_share_their_sandboxes(postgres_server, tmp_path):
    credential = postgres_server.create_domain("lender").key
    with Server(tmp_path / "data", database=postgres_server.database) as other_node:
        first, second = Visitor(postgres_server, credential), Visitor(other_node, credential)
        assert first.group != second.group
        first.publish(first.address, [X], [23.5])
        assert Domain(other_node, first.name, first.key).read_points(first.address) == [(X, 23.5)]

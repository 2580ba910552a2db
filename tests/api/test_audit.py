"""The audit log, as `GET /audit` shows it before and after a seal."""

import math
import struct

from metric_broker.model.times import parse_time
from tests.support.queries import expect_error, format_offset, seal
from tests.support.server import Domain, wait_until
from tests.support.websocket import WebSocketTestClient

ADDRESS = "000C:4F01"


def build_pub(address=ADDRESS, second=0, **fields):
    return {"op": "pub", "address": address, "x": format_offset(second), "y": 1, "ack": True, **fields}


def read_entries(domain, **parameters):
    return domain.call("GET", "/metric/audit", **parameters)["entries"]


def wait_for_entries(domain, count):
    """Return the `count` entries other than changes of keys, oldest first. They must read the same when sealed."""

    def drop_key_changes(entries):
        return [entry for entry in entries if not entry["op"].startswith("key:")]

    wait_until(lambda: len(drop_key_changes(read_entries(domain))) >= count)
    entries = read_entries(domain)
    seal(domain)
    assert (read_entries(domain), len(drop_key_changes(entries))) == (entries, count)
    return drop_key_changes(entries)[::-1]


def summarize_entries(entries):
    return [
        tuple(entry[field] for field in ("op", "group", "address", "x", "code") if field in entry) for entry in entries
    ]


def test_every_ok_and_error_is_logged_and_nothing_else(domain):
    device = domain.with_claims({"groups": ["000C"], "flags": "PS"})
    ops = [
        build_pub(),
        build_pub(second=1, y="hot", ack=False),
        build_pub("000D:4F01", 2),
        build_pub("000C:7F01"),
        build_pub("000C:6F01", x=-1.5),
        build_pub(x="yesterday"),
        build_pub("nowhere"),
        {"op": "sub", "address": ADDRESS, "ack": True},
        {"op": "unsub", "address": ADDRESS, "ack": True},
        {"op": "sub-group", "group": "000D"},
        {"op": "unsub-group", "group": "000C", "ack": True},
        {"op": "pub", "address": "000C:3E01", "y": 1, "ack": True},
    ]
    with WebSocketTestClient(device, "json") as client:
        client.send(build_pub(second=9, ack=False), {"op": "unsub", "address": ADDRESS})
        assert client.request({"op": "dance"})[0]["code"] == "unknown_op"
        client.exchange("not JSON")
        replies = [client.request(op)[0] for op in ops]
    entries = wait_for_entries(domain, len(ops))
    assert summarize_entries(entries) == [
        ("pub:ok", "000C", ADDRESS, format_offset(0)),
        ("pub:error", "000C", ADDRESS, format_offset(1), "bad_request"),
        ("pub:error", "000D", "000D:4F01", format_offset(2), "forbidden"),
        ("pub:error", "000C", "000C:7F01", "bad_request"),
        ("pub:ok", "000C", "000C:6F01", -1.5),
        ("pub:error", "000C", ADDRESS, "bad_request"),
        ("pub:error", None, "bad_request"),
        ("sub:ok", "000C", ADDRESS),
        ("unsub:ok", "000C", ADDRESS),
        ("sub-group:error", "000D", "forbidden"),
        ("unsub-group:ok", "000C"),
        ("pub:ok", "000C", "000C:3E01", replies[-1]["x"]),
    ]
    assert {(entry["key"], entry["key_name"]) for entry in entries} == {(device.call("GET", "/me")["id"], "limited")}


def test_an_x_that_is_no_x_is_left_out_of_its_entry(domain):
    unauthorized = domain.with_claims({"groups": ["000D"], "flags": "P"})
    xs = {0x4401: struct.pack("<Q", 2**64 - 1), 0x6401: struct.pack("<f", math.nan), 0x5401: b"\0\x7c"}
    for sender in (domain, unauthorized):
        with WebSocketTestClient(sender, "bytes") as client:
            for tag, x in xs.items():
                client.exchange(struct.pack("<HBHH", 1, 2, 0xC, tag) + x + b"\1")
        with WebSocketTestClient(sender, "json") as client:
            client.request(
                build_pub("000C:7F01", ack="yes"),
                build_pub("000C:5F01", x=1e9),
                build_pub("000C:3E01"),
                build_pub(x="1969-01-01T00:00:00Z"),
            )
    assert [entry for entry in wait_for_entries(domain, 14) if "x" in entry or "code" not in entry] == []


def test_rest_logs_pubs_purges_and_changes_of_settings(domain):
    token = Domain(domain.server, domain.name, domain.call("POST", "/tokens", {})["token"])
    token.publish(ADDRESS, [format_offset(0)], [1])
    invalid = [
        {"address": ADDRESS, "x": format_offset(1), "y": 1},
        {"address": ADDRESS, "x": format_offset(2), "y": "hot"},
    ]
    expect_error(domain, "POST", "/data", {"measurements": invalid})
    expect_error(domain, "PUT", "/groups/000C", {"max_points": 1})
    for method, path, body in [
        ("PUT", "/groups/000C", {"name": "plant"}),
        ("DELETE", f"/tags/{ADDRESS}", None),
        ("PUT", "/defaults", {"retention_days": 9}),
        ("PUT", "/discriminations/heat", {"items": {}}),
        ("POST", "/purge", {"target": ADDRESS}),
        ("POST", "/purge", {"target": "000C"}),
    ]:
        domain.call(method, f"/metric{path}", body)
    entries = wait_for_entries(domain, 9)
    assert summarize_entries(entries) == [
        ("pub:ok", "000C", ADDRESS, format_offset(0)),
        ("pub:error", "000C", ADDRESS, format_offset(2), "bad_request"),
        ("settings:error", "000C", "bad_request"),
        ("settings:ok", "000C"),
        ("settings:ok", "000C", ADDRESS),
        ("settings:ok", None),
        ("settings:ok", None),
        ("purge:ok", "000C", ADDRESS),
        ("purge:ok", "000C"),
    ]
    assert {entry["key"] for entry in entries} == {domain.call("GET", "/me")["id"]}


def test_audit_flags_decide_the_groups_and_the_ops_shown(domain):
    with WebSocketTestClient(domain, "json") as client:
        for group in ("000C", "000D"):
            client.request(
                build_pub(f"{group}:4F01"), {"op": "unsub-group", "group": group, "ack": True}, build_pub("nowhere")
            )
            domain.call("POST", "/metric/purge", {"target": group})
    wait_for_entries(domain, 8)
    auditor = domain.with_claims({"groups": ["000C"], "audit_flags": "P"}, {"groups": ["000D"], "audit_flags": "SW"})
    expected = [("purge:ok", "000D"), ("unsub-group:ok", "000D"), ("pub:ok", "000C", ADDRESS, format_offset(0))]
    assert (summarize_entries(read_entries(auditor)), summarize_entries(read_entries(auditor, groups="000D"))) == (
        expected,
        expected[:2],
    )
    assert {entry["group"] for entry in read_entries(domain, groups="000C")} == {"000C"}
    assert "000E" in expect_error(auditor, "GET", "/audit?groups=000C-000E", None, 403, "forbidden")
    expect_error(domain.with_claims({"groups": ["000C"], "flags": "PSW"}), "GET", "/audit", None, 403, "forbidden")


def test_pages_and_ranges_give_each_entry_once_newest_first(domain):
    with WebSocketTestClient(domain, "json") as client:
        for round_number in range(4):
            client.request(
                *(
                    build_pub(f"000{'CD'[n % 2]}:4F01", 10 * round_number + n, y=1 if n % 3 else "hot")
                    for n in range(10)
                )
            )
            if round_number == 1:
                seal(domain)
    all_entries = read_entries(domain)
    times = [parse_time(entry["at"]) for entry in all_entries]
    assert times == sorted(times, reverse=True)
    assert [entry["x"] for entry in all_entries if entry["group"] == "000C"] == [
        format_offset(n) for n in range(38, -1, -2)
    ]
    entries, page_parameters = [], {}
    for _ in range(6):
        response = domain.call("GET", "/metric/audit", limit=7, **page_parameters)
        entries, page_parameters = entries + response["entries"], {"page": response["next"]}
        domain.publish(ADDRESS, [format_offset(99)], [1])
        if len(entries) == 14:
            seal(domain)
    assert (entries, page_parameters) == (all_entries, {"page": None})
    assert read_entries(domain, **{"from": all_entries[29]["at"], "until": all_entries[0]["at"]}) == all_entries[10:30]
    assert (
        read_entries(domain, until="1970-01-01T00:00:00Z")
        == read_entries(domain, **{"from": "2262-04-11T23:00:00Z"})
        == []
    )
    for invalid in (
        "page=7",
        "limit=0",
        "from=yesterday",
        "group=000C",
        f"from={format_offset(1)}&until={format_offset(0)}",
    ):
        assert invalid.split("=")[0] in expect_error(domain, "GET", f"/audit?{invalid}")


def test_a_flood_of_errors_is_counted_in_few_entries(domain):
    unauthorized = domain.with_claims({"groups": ["000D"], "flags": "P"})
    with WebSocketTestClient(unauthorized, "bytes") as client:
        for _ in range(200):
            client.exchange(struct.pack("<H", 1000) + struct.pack("<BHHB", 1, 0xC, 0x3401, 1) * 1000)
    domain.publish(ADDRESS, [format_offset(0)], [1])

    def read_entries_if_complete():
        entries = read_entries(domain, op="pub", limit=100_000)
        return sum(entry.get("count", 1) for entry in entries) == 200_001 and entries

    assert len(wait_until(read_entries_if_complete)) < 100_000


def test_entries_outlive_a_crash_and_their_key(own_server):
    domain = own_server.open_default_domain()
    device = domain.with_claims({"groups": ["000C"], "flags": "P"})
    key = device.call("GET", "/me")["id"]
    device.publish(ADDRESS, [format_offset(0)], [1])
    seal(domain)
    device.publish(ADDRESS, [format_offset(1)], [1])
    domain.call("DELETE", f"/keys/{key}")
    own_server.kill()
    own_server.start()
    assert [(entry["key"], entry["key_name"], entry["x"]) for entry in wait_for_entries(domain, 2)] == [
        (key, "limited", format_offset(0)),
        (key, "limited", format_offset(1)),
    ]


def test_changes_of_keys_are_logged_for_admins_with_their_old_and_new_values(domain):
    claims = [{"groups": ["000C"], "flags": "P", "audit_flags": "PSW"}]
    created = domain.call("POST", "/keys", {"name": "pump", "claims": claims})
    device, path = Domain(domain.server, domain.name, created["key"]), f"/keys/{created['id']}"
    assert device.http.put(path, json={"admin": True}).status_code == 403
    assert read_entries(device) == []
    domain.call("PUT", path, {"name": "valve"})
    domain.call("DELETE", path)
    assert domain.http.delete(path).status_code == 404
    assert domain.http.delete(f"/keys/{domain.call('GET', '/me')['id']}").status_code == 409
    entries = read_entries(domain)[::-1]
    assert [(entry["op"], entry.get("code"), entry["key_name"], entry["detail"]["action"]) for entry in entries] == [
        ("key:ok", None, "admin", "create"),
        ("key:error", "forbidden", "valve", "update"),
        ("key:ok", None, "admin", "update"),
        ("key:ok", None, "admin", "revoke"),
        ("key:error", "not_found", "admin", "revoke"),
        ("key:error", "conflict", "admin", "revoke"),
    ]
    fields = {"name": "pump", "admin": False, "claims": claims, "expires_at": None}
    assert entries[0]["detail"] == {"action": "create", "id": created["id"], "new": fields}
    assert (entries[2]["detail"]["old"], entries[2]["detail"]["new"]) == (fields, {**fields, "name": "valve"})
    seal(domain)
    assert read_entries(domain)[::-1] == entries


def test_a_rejected_purge_is_logged_with_its_range_and_cause(domain):
    device = domain.with_claims({"groups": ["000C"], "flags": "P"})
    expect_error(device, "POST", "/purge", {"target": ADDRESS, "until": format_offset(5)}, 403, "forbidden")
    expect_error(domain, "POST", "/purge", {"target": "000C", "from": format_offset(2), "until": format_offset(1)})
    expect_error(domain, "POST", "/purge", {"target": "nowhere", "from": "x" * 5000})
    entries = wait_for_entries(domain, 3)
    assert summarize_entries(entries) == [
        ("purge:error", "000C", ADDRESS, "forbidden"),
        ("purge:error", "000C", "bad_request"),
        ("purge:error", None, "bad_request"),
    ]
    assert entries[0]["detail"] == {"until": format_offset(5), "message": "Missing W claim on Group 000C"}
    assert (entries[2]["detail"]["truncated"], "from" in entries[2]["detail"]) == (True, False)


def test_filters_select_by_op_code_and_key(domain):
    device = domain.with_claims({"groups": ["000C"], "flags": "P"})
    with WebSocketTestClient(device, "json") as client:
        client.request(build_pub(), build_pub(y="hot"), build_pub("000D:4F01"), {"op": "sub", "address": ADDRESS})
    domain.publish(ADDRESS, [format_offset(1)], [1])
    wait_for_entries(domain, 5)
    key_id = device.call("GET", "/me")["id"]
    for parameters, expected_ops in [
        ({"op": "pub"}, ["pub:error", "pub:error", "pub:ok", "pub:ok"]),
        ({"op": "pub:error"}, ["pub:error", "pub:error"]),
        ({"op": "pub:ok", "key": key_id}, ["pub:ok"]),
        ({"code": "forbidden"}, ["pub:error", "sub:error"]),
        ({"op": "key:ok"}, ["key:ok"]),
        ({"op": "pub:ok", "code": "forbidden"}, []),
    ]:
        assert sorted(entry["op"] for entry in read_entries(domain, **parameters)) == expected_ops
    for invalid in ("op=dance", "op=pub:", "op=none", "code=ok", "key=mbk_secret"):
        assert expect_error(domain, "GET", f"/audit?{invalid}").startswith(invalid.split("=")[0])


def test_a_purge_is_logged_once_with_its_range_and_outcome(domain):
    domain.publish(ADDRESS, [format_offset(second) for second in range(5)], range(5))
    bounds = {"from": format_offset(1), "until": format_offset(4)}
    expect_error(domain, "POST", "/purge", {"target": ADDRESS, "max_deleted": 2, **bounds}, 409, "conflict")
    domain.call("POST", "/metric/purge", {"target": ADDRESS, "max_deleted": 3, **bounds})
    domain.call("POST", "/metric/purge", {"target": "000C"})
    entries = wait_for_entries(domain, 8)[5:]
    assert [(entry["op"], entry.get("code"), entry["detail"]) for entry in entries] == [
        ("purge:error", "conflict", {**bounds, "max_deleted": 2, "deleted": 0, "matched": 3}),
        ("purge:ok", None, {**bounds, "max_deleted": 3, "deleted": 3}),
        ("purge:ok", None, {"deleted": 2}),
    ]
    assert read_entries(domain, code="conflict") == entries[:1]

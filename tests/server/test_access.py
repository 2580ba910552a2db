"""Every route and op with every kind of credential. A new route fails here until it has a rule."""

import json
import time

import httpx
import pytest
from websockets.exceptions import InvalidStatus

from metric_broker.forwarding.protocol import Batch, encode_message
from metric_broker.model.ops import CLIENT_OPS, OpType
from metric_broker.model.times import format_time
from tests.support.server import Domain, Server
from tests.support.websocket import WebSocketTestClient

T = "2026-01-01T00:00:00Z"
RANGE = {"groups": ["000C"], "from": T, "until": "2026-01-02T00:00:00Z"}
API, METRIC = "/api/{domain}", "/api/{domain}/metric"
PROMETHEUS = f"{METRIC}/prometheus/api/v1"

INVALID = {"none", "wrong", "revoked", "expired", "revoked key's token"}
ADMINS = {"admin", "admin's token"}
VALID = {*ADMINS, "no claim", "P", "S", "W", "audit", "S token", "other Group"}
EVERYONE = {*INVALID, *VALID, "other Domain"}
P, S, W = {*ADMINS, "P"}, {*ADMINS, "S", "S token"}, {*ADMINS, "W"}

# Who may make each call, and a body or parameters that concern Group 000C.
RULES = {
    ("POST", f"{METRIC}/data"): (P, {"measurements": [{"address": "000C:3E01", "y": 1}]}),
    ("POST", f"{METRIC}/purge"): (W, {"target": "000C:3E02"}),
    ("POST", f"{METRIC}/retention/run"): ({"admin"}, None),
    ("POST", f"{METRIC}/retention/preview"): (S, {"groups": ["000C"], "retention_days": 1}),
    ("POST", f"{METRIC}/query/raw"): (S, RANGE),
    ("POST", f"{METRIC}/query/at"): (S, {"groups": ["000C"], "x": T}),
    ("POST", f"{METRIC}/query/resample"): (S, {**RANGE, "points": 2}),
    ("POST", f"{METRIC}/query/aggregate"): (S, {**RANGE, "functions": ["count"]}),
    ("POST", f"{METRIC}/query/expr"): (VALID, {"expr": "metric"}),
    ("POST", f"{METRIC}/query/plot"): (S, {**RANGE, "width": 2}),
    ("GET", f"{METRIC}/series"): (S, "groups=000C"),
    ("GET", f"{METRIC}/snapshot"): (S, "groups=000C"),
    ("GET", f"{METRIC}/info"): (VALID, None),
    ("GET", f"{METRIC}/groups"): (VALID, None),
    ("GET", f"{METRIC}/groups/{{group}}"): (S, None),
    ("PUT", f"{METRIC}/groups/{{group}}"): (W, {"name": "n"}),
    ("DELETE", f"{METRIC}/groups/{{group}}"): (W, None),
    ("GET", f"{METRIC}/defaults"): (VALID, None),
    ("PUT", f"{METRIC}/defaults"): ({"admin"}, {"retention_days": 1_000_000}),
    ("POST", f"{METRIC}/tags/allocate"): (P, {"groups": ["000C"], "dtype": "cts_f64", "sources": ["s"]}),
    ("PUT", f"{METRIC}/tags"): (W, {"tags": [{"address": "000C:3E01", "name": "n"}]}),
    ("GET", f"{METRIC}/tags/{{address}}"): (S, None),
    ("PUT", f"{METRIC}/tags/{{address}}"): (W, {"name": "n"}),
    ("DELETE", f"{METRIC}/tags/{{address}}"): (W, None),
    ("GET", f"{METRIC}/discriminations"): (S | W | {"other Group"}, None),
    ("GET", f"{METRIC}/discriminations/{{name}}"): (S | W | {"other Group"}, None),
    ("PUT", f"{METRIC}/discriminations/{{name}}"): (W, {"items": {}}),
    ("DELETE", f"{METRIC}/discriminations/{{name}}"): (W, None),
    ("GET", f"{METRIC}/dashboards"): (S | {"other Group"}, None),
    ("GET", f"{METRIC}/dashboards/{{name}}"): (S | {"other Group"}, None),
    ("PUT", f"{METRIC}/dashboards/{{name}}"): (W | {"other Group"}, {}),
    ("DELETE", f"{METRIC}/dashboards/{{name}}"): (W | {"other Group"}, None),
    ("GET", f"{METRIC}/rules"): (VALID, None),
    ("GET", f"{METRIC}/rules/{{name}}"): (VALID, None),
    ("PUT", f"{METRIC}/rules/{{name}}"): (W | {"other Group"}, {"expr": "metric > 1"}),
    ("DELETE", f"{METRIC}/rules/{{name}}"): (W | {"other Group"}, None),
    **{("GET", f"{METRIC}/{path}"): (VALID, None) for path in ("alerts", "alerts/history", "channels")},
    ("GET", f"{METRIC}/forwards"): ({"admin"}, None),
    ("POST", f"{METRIC}/forwarded"): (ADMINS, encode_message(Batch(1, "a" * 32, "b" * 32, "000C"))),
    ("GET", f"{METRIC}/audit"): ({*ADMINS, "audit"}, "groups=000C"),
    ("GET", f"{METRIC}/mqtt/mappings"): (VALID, None),
    ("GET", f"{METRIC}/mqtt/mappings/{{name}}"): (VALID, None),
    ("PUT", f"{METRIC}/mqtt/mappings/{{name}}"): (ADMINS, {"topic": "a", "groups": ["000C"]}),
    ("DELETE", f"{METRIC}/mqtt/mappings/{{name}}"): (W | {"other Group"}, None),
    ("GET", f"{METRIC}/mqtt/topics"): (ADMINS, None),
    ("GET", f"{METRIC}/mqtt/clients"): ({"admin"}, None),
    ("POST", f"{API}/keys"): ({"admin"}, {"name": "n"}),
    ("GET", f"{API}/keys"): ({"admin"}, None),
    ("PUT", f"{API}/keys/{{id}}"): ({"admin"}, {"name": "n"}),
    ("DELETE", f"{API}/keys/{{id}}"): ({"admin"}, None),
    ("POST", f"{API}/tokens"): (VALID - {"admin's token", "S token"}, {}),
    ("GET", f"{API}/me"): (VALID, None),
    # These take their Domain from the credential.
    ("POST", "/api/v2/write"): (P | {"other Domain"}, "bucket=000C"),
    ("POST", "/write"): (P | {"other Domain"}, "db=000C"),
    ("POST", "/query"): (VALID | {"other Domain"}, "q=CREATE DATABASE x"),
    ("POST", "/playground/sandbox"): (VALID | {"other Domain"}, None),
    ("GET", "/playground/sandbox"): (set(), None),
    **{("GET", path): (EVERYONE, None) for path in ("/ping", "/health", "/metrics", "/playground/terms")},
    ("HEAD", "/ping"): (EVERYONE, None),
    **{
        (method, f"{PROMETHEUS}/{path}"): (VALID, "query=metric&match[]=metric&start=0&end=1&step=1")
        for method in ("GET", "POST")
        for path in (
            "query",
            "query_range",
            "query_exemplars",
            "rules",
            "alerts",
            "series",
            "labels",
            "label/{name}/values",
            "metadata",
            "status/buildinfo",
        )
    },
}
OWNED_PATHS = (
    "/rules/{name}",
    "/mappings/{name}",
    "/dashboards/{name}",
)
OP_RULES = {OpType.PUB: P, OpType.SUB: S, OpType.SUB_GROUP: S, OpType.UNSUB: VALID, OpType.UNSUB_GROUP: VALID}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It logs at every level."""
    with Server(tmp_path_factory.mktemp("access") / "data", constants={"cli.commands.serve._LOG_LEVEL": 1}) as running:
        yield running


@pytest.fixture(scope="module")
def secrets(server):
    admin = server.open_default_domain()
    keys = {flag: admin.with_claims({"groups": ["000C"], "flags": flag}) for flag in "PSW"}
    everything = {"groups": ["000C"], "flags": "PSW", "audit_flags": "PSW"}
    keys |= {
        "admin": admin,
        "no claim": admin.with_claims(),
        "audit": admin.with_claims({**everything, "flags": ""}),
        "other Group": admin.with_claims({**everything, "groups": ["000D"]}),
        "other Domain": server.create_domain("other"),
        "revoked": admin.with_claims(admin=True),
        "expired": admin.with_claims(admin=True, expires_at=format_time(time.time_ns())),
    }
    owners = {"admin's token": "admin", "S token": "S", "revoked key's token": "revoked"}
    tokens = {name: keys[owner].call("POST", "/tokens", {})["token"] for name, owner in owners.items()}
    admin.call("DELETE", f"/keys/{keys['revoked'].call('GET', '/me')['id']}")
    admin.call("PUT", "/metric/discriminations/name", {"items": {}})
    admin.call("PUT", "/metric/tags/000C:3001", {"discrimination": "name"})
    admin.call("PUT", "/metric/tags/000C:3E01", {"name": "a secret of 000C"})
    admin.call("POST", "/metric/data", RULES["POST", f"{METRIC}/data"][1])
    found = {name: key.key for name, key in keys.items()} | tokens | {"none": "", "wrong": "mbk_" + "x" * 43}
    assert set(found) == EVERYONE
    return found


def test_every_route_has_a_rule(server):
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    assert {(method.upper(), path) for path, methods in paths.items() for method in methods} == set(RULES)


@pytest.mark.parametrize("route", RULES, ids=" ".join)
def test_a_route_admits_exactly_those_whom_its_rule_names(server, secrets, route):
    (method, path), (allowed, parameters) = route, RULES[route]
    url = server.url + path.format(domain="default", group="000C", address="000C:3E02", name="name", id="999")
    arguments = {{str: "params", bytes: "content"}.get(type(parameters), "json"): parameters}
    with httpx.Client(verify=False, timeout=60) as http:
        for name, secret in secrets.items():
            # Only its creator may change an owned document, so each credential has one of its own, or none.
            is_owned = path.endswith(OWNED_PATHS)
            response = http.request(
                method,
                f"{url} of {name}" if is_owned else url,
                headers={"Authorization": f"Bearer {secret}"} if secret else {},
                **arguments,
            )
            if name in allowed:
                # No key has that id, and that discrimination is linked.
                assert response.is_success or response.status_code == (404 if "{id}" in path or is_owned else 409), (
                    name,
                    response.text,
                )
                assert name in S | W | P | {"audit", "other Domain"} or "000C" not in response.text, (
                    name,
                    response.text,
                )
            else:
                is_known = name in VALID and allowed
                assert response.status_code == (403 if is_known else 401), (name, response.text)


@pytest.mark.parametrize("encoding", ["json", "bytes"])
def test_an_op_admits_exactly_those_whom_its_rule_names(server, secrets, encoding):
    for name, secret in secrets.items():
        domain = Domain(server, "default", secret)
        if name not in VALID - {"no claim"}:
            with (
                pytest.raises(InvalidStatus, match="403" if name == "no claim" else "401"),
                WebSocketTestClient(domain, encoding),
            ):
                pass
            continue
        for op in CLIENT_OPS:
            with WebSocketTestClient(domain, encoding) as peer:
                assert _is_forbidden(peer, op) == (name not in OP_RULES[op.op_type]), (name, op)


def _is_forbidden(peer, op):
    if peer.is_json:
        fields = {"address": "000C:3401", "group": "000C", "y": 1, "ack": True} | (
            {"since": "0"} if op.has_since else {}
        )
        return json.loads(peer.exchange(json.dumps([{"op": op.op_type.text, **fields}])))[0].get("code") == "forbidden"
    fields = b"\x0c\0" + b"\x01\x34" * op.op_type.has_tag + b"\1" * (op.op_type == OpType.PUB) + bytes(8 * op.has_since)
    return peer.exchange(b"\1\0" + bytes([op.code + 1]) + fields) == b"\1\0" + bytes([op.error]) + fields + b"\1\0"


def test_no_credential_reaches_the_log(server, secrets):
    for secret in filter(None, secrets.values()):
        httpx.post(f"{server.url}/write?db=000C&u=x&p={secret}", content="m v=1", verify=False)
        httpx.get(f"{server.url}/nothing?token={secret}", verify=False)
    with WebSocketTestClient(server.open_default_domain(), "json") as peer:
        peer.socket.socket.sendall(b"\x83\x80\0\0\0\0")  # an unknown frame type
        assert peer.wait_for_close()[0] == 1002
    log = server.log.read_text()
    assert "Listening on" in log and "opcode" not in log
    assert [name for name, secret in secrets.items() if secret and secret[4:] in log] == []

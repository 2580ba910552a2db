"""Keys, tokens and claims."""

import time

import pytest
from websockets.exceptions import InvalidStatus

from metric_broker.model.errors import UnauthorizedError
from metric_broker.model.times import format_time
from tests.support.server import Domain, wait_until
from tests.support.websocket import WebSocketTestClient

CLAIM = {"groups": ["000C", ["0064", "00C7"]], "flags": "PS", "audit_flags": "P"}


def create_token(domain, **body):
    return Domain(domain.server, domain.name, domain.call("POST", "/tokens", body)["token"])


def get_key_id(domain):
    return domain.call("GET", "/me")["id"]


def get_publish_status(domain, group):
    return domain.http.post("/metric/data", json={"measurements": [{"address": f"{group}:3E01", "y": 1}]}).status_code


def get_handshake_status(domain):
    with pytest.raises(InvalidStatus) as rejected, WebSocketTestClient(domain, "json"):
        pass
    return rejected.value.response.status_code


def test_a_key_is_shown_once_and_listed_with_its_last_use(domain):
    created = domain.http.post("/keys", json={"name": "plant-a", "claims": [CLAIM]})
    assert created.status_code == 201
    listed = domain.call("GET", "/keys")["keys"][1]
    assert {**listed, "key": created.json()["key"]} == created.json()
    assert ("key" in listed, listed["claims"], listed["last_used_at"]) == (False, [CLAIM], None)
    me = Domain(domain.server, domain.name, created.json()["key"]).call("GET", "/me")
    assert (me["name"], me["admin"], me["claims"]) == ("plant-a", False, [CLAIM])
    assert domain.call("GET", "/keys")["keys"][1]["last_used_at"] >= listed["created_at"][:19]


def test_claims_add_up_and_include_both_ends(domain):
    key = domain.with_claims(CLAIM, {"groups": ["FFFF"], "flags": "P"}, {"groups": ["000D"], "flags": "S"})
    allowed = {"000C", "0064", "00C7", "FFFF"}
    for group in [*allowed, "0000", "000B", "000D", "0063", "00C8", "FFFE"]:
        assert get_publish_status(key, group) == (201 if group in allowed else 403), group


def test_a_token_can_do_no_more_than_its_key_can_now(domain):
    key = domain.with_claims(CLAIM)
    full, narrow = create_token(key), create_token(key, claims=[{"groups": [["0064", "0065"]], "flags": "P"}])
    assert [get_publish_status(token, "000C") for token in (full, narrow)] == [201, 403]
    for wider in ({"groups": ["000D"], "flags": "P"}, {**CLAIM, "flags": "W"}, {**CLAIM, "audit_flags": "S"}):
        assert key.http.post("/tokens", json={"claims": [wider]}).status_code == 403
    domain.call("PUT", f"/keys/{get_key_id(key)}", {"claims": [{"groups": ["0064"], "flags": "P"}]})
    assert [get_publish_status(token, group) for token in (full, narrow) for group in ("0064", "0065")] == [
        201,
        403,
    ] * 2


def test_a_tokens_expiry_spares_its_connection_and_revoking_its_key_does_not(domain):
    key = domain.with_claims(CLAIM)
    token = create_token(key, ttl_seconds=2)
    with WebSocketTestClient(token, "json") as client:
        wait_until(lambda: token.http.get("/me").status_code == 401)
        assert client.request({"op": "sub-group", "group": "000C", "ack": True})[0]["op"] == "sub-group:ok"
        assert domain.http.delete(f"/keys/{get_key_id(key)}").status_code == 204
        assert client.wait_for_close() == (1008, [])
    assert (key.http.get("/me").status_code, get_handshake_status(key)) == (401, 401)


def test_an_expired_key_is_closed_with_1008(domain):
    key = domain.with_claims(CLAIM)
    with WebSocketTestClient(key, "bytes") as client:
        domain.call("PUT", f"/keys/{get_key_id(key)}", {"expires_at": format_time(time.time_ns())})
        assert client.wait_for_close() == (1008, [])


def test_the_last_admin_key_without_an_expiry_stays(domain):
    path, expiry = f"/keys/{get_key_id(domain)}", {"expires_at": "2200-01-01T00:00:00Z"}
    expiring_admin = domain.with_claims(admin=True, **expiry)
    for method, body in (("DELETE", None), ("PUT", {"admin": False}), ("PUT", expiry)):
        assert expiring_admin.http.request(method, path, json=body).status_code == 409
    domain.call("PUT", path, {"name": "renamed"})
    domain.call("DELETE", f"/keys/{get_key_id(expiring_admin)}")
    domain.with_claims(admin=True).call("DELETE", path)
    assert domain.http.get("/me").status_code == 401


@pytest.mark.anyio
async def test_a_known_key_or_token_is_checked_without_sql_and_its_revocation_is_immediate(plant, monkeypatch):
    async with plant.run():
        broker = plant.broker
        key_id, _, key = broker.credentials.create_key("plant", name="pump", admin=False, claims=[CLAIM])
        token, _ = broker.credentials.create_token(await broker.authenticate(None, key), 60, None)
        principals = [await broker.authenticate("plant", secret) for secret in (key, token)]
        with monkeypatch.context() as patch:
            patch.setattr(plant.database, "query", None)
            assert [await broker.authenticate(None, secret) for secret in (key, token)] == principals
        broker.credentials.revoke_key("plant", key_id)
        for secret in (key, token):
            with pytest.raises(UnauthorizedError):
                await broker.authenticate("plant", secret)


def test_an_unknown_domain_looks_like_a_wrong_key(domain):
    unknown, wrong = Domain(domain.server, "nowhere", domain.key), Domain(domain.server, domain.name, "mbk_wrong")
    assert unknown.http.get("/me").json() == wrong.http.get("/me").json()
    assert get_handshake_status(unknown) == get_handshake_status(wrong) == wrong.http.get("/me").status_code == 401


def test_a_socket_takes_its_credential_from_a_header_too(domain):
    anonymous = Domain(domain.server, domain.name, "")
    with WebSocketTestClient(anonymous, "json", additional_headers={"Authorization": f"Bearer {domain.key}"}) as client:
        assert client.drain() == []


def test_domain_commands_work_beside_a_running_server(server, domain):
    name = f"{domain.name}-b"
    created = Domain(server, name, server.run_command("domain", "create", name).stdout.removesuffix("\n"))
    limited = created.with_claims(CLAIM)
    for invalid_name in (name, "Plant", "playground"):
        rejected = server.run_command("domain", "create", invalid_name)
        assert (rejected.returncode, rejected.stdout, rejected.stderr.count("\n")) == (1, "", 1)
    with WebSocketTestClient(created, "json") as client:
        new_admin = Domain(server, name, server.run_command("domain", "reset-key", name).stdout.removesuffix("\n"))
        assert [view.http.get("/me").status_code for view in (created, new_admin, limited)] == [401, 200, 200]
        assert client.wait_for_close() == (1008, [])


def test_every_origin_may_call_errors_included(domain):
    origin = {"Origin": "https://dashboard.example"}
    preflight = {**origin, "Access-Control-Request-Method": "PUT", "Access-Control-Request-Headers": "authorization"}
    assert "authorization" in domain.http.options("/keys/1", headers=preflight).headers["access-control-allow-headers"]
    for path, extra_headers in (("/me", {}), ("/me", {"Authorization": ""}), ("/nothing", {})):
        assert domain.http.get(path, headers={**origin, **extra_headers}).headers["access-control-allow-origin"] == "*"

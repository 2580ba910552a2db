"""A connection never keeps a claim that its key has lost."""

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.server import Domain
from tests.support.websocket import WebSocketTestClient

BOTH_GROUPS = {"groups": ["000C", "000D"], "flags": "PS"}
SUBSCRIBE = {"op": "sub-group", "group": "000C", "ack": True}


def set_claims(domain, credential, *claims):
    domain.call("PUT", f"/keys/{credential.call('GET', '/me')['id']}", {"claims": list(claims)})


def create_token(key, **fields):
    return Domain(key.server, key.name, key.call("POST", "/tokens", fields)["token"])


@pytest.mark.parametrize("encoding", ["json", "bytes"])
@pytest.mark.parametrize(
    "narrowed", [{"groups": ["000D"], "flags": "PS"}, {"groups": ["000C", "000D"], "flags": "S"}], ids=["group", "flag"]
)
def test_narrowing_a_key_closes_its_connections_and_those_of_its_tokens(domain, encoding, narrowed):
    key = domain.with_claims(BOTH_GROUPS)
    with WebSocketTestClient(key, encoding) as direct, WebSocketTestClient(create_token(key), encoding) as with_token:
        set_claims(domain, key, narrowed)
        assert direct.wait_for_close() == with_token.wait_for_close() == (1013, [])


def test_nothing_is_delivered_on_a_lost_claim(domain):
    key = domain.with_claims(BOTH_GROUPS)
    with WebSocketTestClient(key, "json") as client:
        assert client.request(SUBSCRIBE)[0]["op"] == "sub-group:ok"
        set_claims(domain, key, {"groups": ["000D"], "flags": "PS"})
        domain.call("POST", "/metric/data", {"measurements": [{"address": "000C:3E01", "y": 1}]})
        assert client.wait_for_close() == (1013, [])
    with WebSocketTestClient(key, "json") as client:
        assert client.request(SUBSCRIBE)[0]["op"] == "sub-group:error"


def test_a_connection_stays_open_while_its_key_covers_it(domain):
    key = domain.with_claims(BOTH_GROUPS)
    token = create_token(key, claims=[{"groups": ["000C"], "flags": "S"}])
    with WebSocketTestClient(key, "json") as direct, WebSocketTestClient(token, "json") as with_token:
        set_claims(domain, key, BOTH_GROUPS, {"groups": ["000E"], "flags": "P"})
        assert direct.request(SUBSCRIBE)[0]["op"] == "sub-group:ok"
        set_claims(domain, key, {"groups": ["000C"], "flags": "S"})
        assert direct.wait_for_close() == (1013, [])
        assert with_token.request(SUBSCRIBE)[0]["op"] == "sub-group:ok"


def test_a_key_with_no_claim_left_cannot_reconnect(domain):
    key = domain.with_claims(BOTH_GROUPS)
    with WebSocketTestClient(key, "json") as client:
        set_claims(domain, key)
        assert client.wait_for_close() == (1013, [])
    with pytest.raises(InvalidStatus, match="403"):
        WebSocketTestClient(key, "json").__enter__()


def test_demoting_an_admin_key_closes_its_connections(domain):
    key = domain.with_claims(BOTH_GROUPS, admin=True)
    with WebSocketTestClient(key, "json") as client:
        domain.call("PUT", f"/keys/{key.call('GET', '/me')['id']}", {"admin": False})
        assert client.wait_for_close() == (1013, [])

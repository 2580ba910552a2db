"""Topic claims, for messages, wills, retained messages, shared subscriptions and queues."""

import pytest

from tests.support.mqtt import encode_publish
from tests.support.server import Domain, wait_until

SITE_A = {"topics": ["site-a/#"], "flags": "PS"}
BOTH_SITES = {"topics": ["site-a/#", "site-b/#"], "flags": "PS"}


def get_key_path(key):
    return f"/keys/{key.call('GET', '/me')['id']}"


def create_token(key, **fields):
    return Domain(key.server, key.name, key.call("POST", "/tokens", fields)["token"])


@pytest.mark.parametrize(("version", "wrong_password", "not_authorized"), [(4, 4, 5), (5, 0x86, 0x87)])
def test_a_client_needs_a_credential_with_a_topic_claim(domain, connect, version, wrong_password, not_authorized):
    wrong, groups_only = Domain(domain.server, domain.name, "mbk_mistyped"), {"groups": ["000C"], "flags": "PSW"}
    assert connect(to=wrong, version=version).connect_code == wrong_password
    assert connect(to=domain.with_claims(groups_only), version=version).connect_code == not_authorized
    key = domain.with_claims(SITE_A)
    assert connect(to=key, version=version, will=("site-b/x", "", 0, False, b"")).connect_code == not_authorized
    assert connect(to=create_token(key), version=version).connect_code == 0
    assert "mbk_" not in domain.server.log.read_text()


def test_a_forbidden_message_is_never_acked_as_stored(domain, connect):
    observer, key = connect(), domain.with_claims(SITE_A, {"topics": ["#"], "flags": "S"})
    observer.subscribe("#")
    client, old_client = connect(to=key), connect(to=key, version=4)
    assert [client.publish("site-b/x", "no", qos, retain=True) for qos in (0, 1, 2)] == [None, 0x87, 0x87]
    assert client.publish("site-a/x", "yes") == 0
    old_client.send(*(encode_publish(f"site-{site}", site, 1, version=4) for site in "aba"))
    old_client.wait_for_close()
    assert len(old_client.last_packets) == 1
    observer.subscribe("#")
    assert observer.drain_payloads() == ["yes", "a"]

    def count_audited():
        entries = domain.call("GET", "/metric/audit", op="pub:error", code="forbidden")["entries"]
        return sum(entry.get("count", 1) for entry in entries)

    wait_until(lambda: count_audited() == 4)


def test_a_subscription_gets_only_what_the_claims_cover(domain, connect):
    admin = connect()
    for topic in ("site-a/temp", "site-b/temp", "$SYS/temp"):
        admin.publish(topic, "retained", retain=True)
    client = connect(to=domain.with_claims({"topics": ["site-a/#", "$SYS/#"], "flags": "S"}))
    assert client.subscribe("+/temp", "site-b/#", "$share/g/site-b/#") == [1, 0x87, 0x87]
    for topic in ("site-a/temp", "site-b/temp", "site-a/other", "$SYS/temp"):
        admin.publish(topic, "live")
    assert [message[:2] for message in client.drain()] == [("site-a/temp", b"retained"), ("site-a/temp", b"live")]
    assert connect(to=domain.with_claims({**SITE_A, "flags": "P"}), version=4).subscribe("#") == [0x80]


def test_a_shared_subscription_selects_a_member_that_may_read_the_message(domain, connect):
    narrow, admin = connect(to=domain.with_claims(SITE_A)), connect()
    for client in (narrow, admin):
        client.subscribe("$share/g/#")
    for index in range(4):
        admin.publish("site-b/x", str(index))
    assert (narrow.drain(), admin.drain_payloads()) == ([], ["0", "1", "2", "3"])


def test_another_key_cannot_take_over_a_session_or_read_its_queue(domain, connect):
    owner_key, other_key = domain.with_claims(SITE_A), domain.with_claims(SITE_A)
    owner = connect("device", to=owner_key, expiry=60)
    owner.subscribe("site-a/#")
    connect().publish("site-a/x", "queued")
    owner.receive_message(ack=False)
    other = connect("device", to=other_key, expiry=60)
    assert (other.session_present, other.drain()) == (False, [])
    owner.disconnect()
    assert connect("device", to=create_token(owner_key), expiry=60).drain_payloads() == ["queued"]


def test_a_narrower_token_cannot_resume_or_clear_its_keys_session(domain, connect):
    key = domain.with_claims(BOTH_SITES)
    owner = connect("device", to=key, expiry=60)
    owner.subscribe("#")
    owner.disconnect()
    connect().publish("site-b/x", "queued")
    token = create_token(key, claims=[SITE_A])
    assert [connect("device", to=token, expiry=expiry).connect_code for expiry in (60, None)] == [0x87, 0x87]
    assert connect("device", to=key, expiry=60).drain_payloads() == ["queued"]
    assert [connect("own", to=token, expiry=60).session_present for _ in range(2)] == [False, True]


def test_a_narrowed_key_loses_its_connections_its_will_and_its_unreadable_queue(domain, connect):
    key, admin = domain.with_claims(BOTH_SITES), connect()
    offline = connect("offline", to=key, expiry=60)
    offline.subscribe("#")
    offline.disconnect()
    online = [
        connect(to=credential, will=("site-b/will", "", 1, False, b"")) for credential in (key, create_token(key))
    ]
    for topic in ("site-a/1", "site-b/1"):
        admin.publish(topic, topic)
    admin.subscribe("site-b/will")
    domain.call("PUT", get_key_path(key), {"claims": [SITE_A]})
    assert [client.wait_for_close() for client in online] == [0x87, 0x87]
    wait_until(
        lambda: domain.call("GET", "/metric/mqtt/clients", search="offline")["clients"][0]["queued_messages"] == 1
    )
    for topic in ("site-a/2", "site-b/2"):
        admin.publish(topic, topic)
    assert connect("offline", to=key, expiry=60).drain_payloads() == ["site-a/1", "site-a/2"]
    assert admin.drain() == []


def test_a_revoked_key_loses_its_connections_sessions_and_wills(domain, connect):
    key, admin = domain.with_claims(SITE_A), connect("admin")
    admin.subscribe("#")
    connect("delayed", to=key, expiry=600, will=("site-a/will", "", 1, False, b"\x18\0\0\1\0")).disconnect(b"\x04")
    online = connect("online", to=key, expiry=600, will=("site-a/will", "", 1, False, b""))
    domain.call("DELETE", get_key_path(key))
    assert online.wait_for_close() == 0x87
    wait_until(lambda: domain.call("GET", "/metric/mqtt/clients")["total"] == 1)
    assert admin.drain() == []


def test_a_token_cannot_have_wider_topics_than_its_key(domain, connect):
    key = domain.with_claims({"topics": ["site-a/+/temp"], "flags": "PS"})
    for topics, status in ((["site-a/#"], 403), (["site-a/1/temp"], 201), (["site-a/#/x"], 422), ([], 422)):
        assert key.http.post("/tokens", json={"claims": [{"topics": topics, "flags": "S"}]}).status_code == status
    token = create_token(key, claims=[{"topics": ["site-a/+/temp"], "flags": "S"}])
    domain.call("PUT", get_key_path(key), {"claims": [{"topics": ["+/1/#"], "flags": "PS"}]})
    assert [claim["topics"] for claim in token.call("GET", "/me")["claims"]] == [["site-a/1/temp"]]


def test_recent_topics_list_only_what_the_credential_may_read(domain, connect):
    admin = connect()
    admin.publish("site-a/retained", b"\xff" + b"x" * 5000, retain=True)
    for topic, payload in (("site-a/temp", "1"), ("site-a/temp", "2"), ("site-b/temp", "3")):
        admin.publish(topic, payload)
    listing = domain.with_claims(SITE_A).call("GET", "/metric/mqtt/topics")
    assert [(topic["topic"], topic["payload"], topic["bytes"], topic["retained"]) for topic in listing["topics"]] == [
        ("site-a/retained", "\ufffd" + "x" * 4095, 5001, True),
        ("site-a/temp", "2", 1, False),
    ]
    listing = domain.call("GET", "/metric/mqtt/topics", filter="+/temp", limit=1)
    assert ([topic["topic"] for topic in listing["topics"]], listing["total"]) == (["site-a/temp"], 2)

"""What a centre gets, and what it does not merge."""

import json
import re

import httpx
import pytest

from metric_broker.client import Client
from metric_broker.forwarding.protocol import Batch, ForwardedTag, encode_message
from metric_broker.store.metadata.documents import TagSettings
from tests.forwarding.harness import (
    GROUPS,
    create_forward_key,
    get_status,
    publish_values,
    read_contents,
    read_saved_progress,
    read_values,
    remove_forwards,
    start_forward,
    wait_until_equal,
)
from tests.support.queries import expect_error, format_offset, seal
from tests.support.server import wait_until
from tests.support.websocket import WebSocketTestClient

FIRST, SECOND, DISCRETE = "0100:4F00", "0100:4F01", "0101:4000"


def write_lines(domain, body):
    domain.http.post(f"{domain.url}/write?db=0102&precision=s", content=body).raise_for_status()


def read_metric(site, name):
    metrics = httpx.get(f"{site.url}/metrics").text
    assert site.name not in metrics and '"centre"' not in metrics
    return float(re.search(rf'^metric_broker_forward_{name}{{id="{get_status(site)["id"]}"}} (.+)', metrics, re.M)[1])


def wait_for_held(site, *addresses):
    wait_until(lambda: [held["address"] for held in get_status(site)["held"]] == list(addresses))


def test_history_settings_and_live_points_arrive_at_the_same_addresses(site, centre):
    site.call("PUT", "/metric/discriminations/heat", {"items": {"1": "HOT"}})
    site.call("PUT", "/metric/discriminations/private", {"items": {"1": "secret"}})
    site.call("PUT", f"/metric/tags/{DISCRETE}", {"discrimination": "heat", "name": "valve", "max_gap": "1h"})
    site.call("PUT", "/metric/tags/0200:4000", {"discrimination": "private"})
    site.call("PUT", "/metric/groups/0100", {"retention_days": 7})
    measurements = [{"address": address, "y": 1} for address in ("0100:0F00", "0100:3E00", "0100:3E00", "0200:3E00")]
    site.call("POST", "/metric/data", {"measurements": [*measurements, {"address": "01FF:6B00", "x": -0.5, "y": "-7"}]})
    publish_values(site, DISCRETE, {0: 1})
    write_lines(site, 'pump,site=A state="RUNNING",flow=1.5 100')
    seal(site)
    start_forward(site, centre)
    wait_until_equal(site, centre)

    with WebSocketTestClient(centre, "json") as subscriber:
        subscriber.request({"op": "sub", "address": FIRST, "ack": True})
        publish_values(site, "0200:4F00", {0: 1})
        wait_until(lambda: read_saved_progress(site).seq == int(site.call("GET", "/metric/info")["seq"]))
        publish_values(site, FIRST, {0: 21.5})
        assert [(op["x"], op["y"]) for op in subscriber.receive()] == [(format_offset(0), 21.5)]
    site.call("PUT", "/metric/discriminations/heat", {"items": {"1": "VERY HOT"}})
    site.call("PUT", "/metric/tags/0102:4F00", {"name": "renamed", "unit": "l/s"})
    write_lines(site, 'pump,site=A state="OFF" 200')
    wait_until_equal(site, centre)
    assert read_values(centre, "0102:4100") == ["RUNNING", "OFF"]
    assert centre.call("GET", "/metric/series", groups="0200")["series"] == []
    assert centre.call("GET", "/metric/groups/0100")["retention_days"] is None
    assert "secret" not in centre.http.get("/metric/discriminations").text
    wait_until(lambda: (get_status(site)["lag_seconds"], read_metric(site, "lag_seconds")) == (0, 0))


def test_an_address_with_points_of_another_origin_is_held_until_it_is_purged(server, site, centre):
    other = server.create_domain(f"{site.name}-other")
    publish_values(centre, FIRST, {0: -1})
    publish_values(other, SECOND, {0: -2})
    start_forward(other, centre)
    wait_until(lambda: read_values(centre, SECOND))
    for address in (FIRST, SECOND, DISCRETE):
        publish_values(site, address, {1: 1, 2: 2})
    site.call("PUT", f"/metric/tags/{FIRST}", {"name": "of the site"})
    start_forward(site, centre)
    wait_for_held(site, FIRST, SECOND)
    wait_until(lambda: read_values(centre, DISCRETE) == [1, 2])
    assert (read_values(centre, FIRST), read_values(centre, SECOND)) == ([-1], [-2])
    assert centre.call("GET", f"/metric/tags/{FIRST}")["name"] is None
    assert read_metric(site, "held_addresses") == 2

    site.call("PUT", "/metric/groups/0100", {"retention_days": 1, "max_points": 1})
    assert seal(site) == 0
    centre.call("POST", "/metric/purge", {"target": "0100"})
    wait_until_equal(site, centre)
    wait_for_held(site)
    wait_until(lambda: seal(site) == 3)
    remove_forwards(other)


def test_a_pub_at_the_centre_stops_the_forwarding_of_that_address(site, centre):
    publish_values(site, FIRST, {0: 1})
    start_forward(site, centre)
    wait_until_equal(site, centre)
    publish_values(centre, FIRST, {1: -1})
    publish_values(site, FIRST, {1: 2})
    wait_for_held(site, FIRST)
    assert read_values(centre, FIRST) == [1, -1]


def test_an_address_that_the_site_reuses_is_not_merged_with_its_old_points(site, centre):
    write_lines(site, 'old v=1,state="A" 100')
    start_forward(site, centre)
    wait_until_equal(site, centre)
    site.call("POST", "/metric/purge", {"target": "0102"})
    for tag in ("4F00", "4100"):
        site.call("DELETE", f"/metric/tags/0102:{tag}")
    write_lines(site, 'new v=2 200\nold state="B" 200')
    wait_for_held(site, "0102:4100", "0102:4F00")
    assert (read_values(centre, "0102:4F00"), read_values(centre, "0102:4100")) == ([1], ["A"])


def test_a_site_never_changes_a_discrimination_that_it_did_not_create(site, centre):
    for domain, text in ((site, "HOT"), (centre, "HOT")):
        domain.call("PUT", "/metric/discriminations/heat", {"items": {"1": text}})
    site.call("PUT", f"/metric/tags/{DISCRETE}", {"discrimination": "heat"})
    publish_values(site, DISCRETE, {0: 1})
    start_forward(site, centre)
    wait_until_equal(site, centre)
    site.call("PUT", "/metric/discriminations/heat", {"items": {"1": "COLD"}})
    wait_until(lambda: read_values(centre, DISCRETE) == ["COLD"])
    assert centre.call("GET", "/metric/discriminations/heat")["items"] == {"1": "HOT"}


def test_sending_again_does_not_undo_a_purge_at_the_centre(site, centre):
    for address in (FIRST, SECOND):
        publish_values(site, address, {0: 0, 1: 1, 2: 2})
    start_forward(site, centre, name="first")
    wait_until_equal(site, centre)
    site.call("POST", "/metric/purge", {"target": SECOND, "until": format_offset(1)})
    for second in (2, 1):
        centre.call("POST", "/metric/purge", {"target": FIRST, "from": format_offset(second)})
    expect_error(centre, "POST", "/purge", {"target": SECOND, "max_deleted": 0}, 409, "conflict")
    assert site.server.run_command("forward", "remove", "first", "--domain", site.name).returncode == 0
    publish_values(site, FIRST, {3: 3})
    publish_values(site, SECOND, {1: 10})
    start_forward(site, centre)
    wait_until(lambda: read_values(centre, SECOND) == [0, 10, 2])
    wait_until(lambda: read_values(centre, FIRST) == [0, 3])


def test_a_chain_carries_everything_and_a_loop_does_not_echo(server, site, centre):
    third = server.create_domain(f"{site.name}-third")
    ring = [site, centre, third]
    for index, domain in enumerate(ring):
        address = f"010{index}:4F00"
        domain.call("PUT", f"/metric/tags/{address}", {"name": domain.name})
        publish_values(domain, address, {0: index})
        start_forward(domain, ring[(index + 1) % 3])
    start_forward(centre, site, name="reverse")
    wait_until(lambda: all(len(read_contents(domain)[0]) == 3 for domain in ring))
    wait_until_equal(site, third)

    def read_seqs():
        return [domain.call("GET", "/metric/info")["seq"] for domain in ring]

    wait_until(lambda: all(get_status(domain)["lag_seconds"] == 0 for domain in ring))
    seqs = read_seqs()
    third.call("PUT", "/metric/tags/0102:4F00", {"unit": "K"})  # it takes the same way, and no seq
    wait_until(lambda: centre.call("GET", "/metric/tags/0102:4F00")["unit"] == "K")
    assert read_seqs() == seqs
    remove_forwards(third)


def test_the_commands_show_a_revoked_key_and_take_a_new_one(site, centre, monkeypatch):
    def run_forward(*arguments):
        return site.server.run_command("forward", *arguments, "--domain", site.name)

    def add_forward(key, url=centre.url):
        monkeypatch.setenv("METRIC_BROKER_FORWARD_KEY", key)
        return run_forward("add", "centre", url, "--groups", GROUPS, "--remote-domain", centre.name)

    keys = create_forward_key(centre), create_forward_key(centre)
    assert "METRIC_BROKER_FORWARD_KEY" in add_forward("").stderr
    assert "password" not in add_forward(keys[0].key, "http://user:password@127.0.0.1").stderr
    assert json.loads(run_forward("list", "--json").stdout) == []
    assert add_forward(keys[0].key).returncode == 0
    publish_values(site, FIRST, {0: 0})
    wait_until_equal(site, centre)

    centre.call("DELETE", f"/keys/{keys[0].call('GET', '/me')['id']}")
    publish_values(site, FIRST, {1: 1})
    wait_until(lambda: "401" in (get_status(site)["last_error"] or "") and read_metric(site, "lag_seconds") > 0)
    listed = run_forward("list").stdout
    assert "revoked" in listed
    assert read_metric(site, "failing") == 1
    assert "remove it first" in add_forward(keys[1].key, f"{centre.url}/other").stderr
    assert add_forward(keys[1].key).returncode == 0
    wait_until_equal(site, centre)
    outputs = listed + site.server.log.read_text() + str(get_status(site))
    assert not any(key.key in outputs for key in keys)


def test_a_forward_to_its_own_domain_is_an_error(site):
    start_forward(site, site)
    with Client(site.url, site.name, site.key) as client:
        wait_until(lambda: "lead back" in (client.forwards()[0]["last_error"] or ""))


@pytest.mark.parametrize(
    ("groups", "tag", "status"),
    [
        ("0100-0200", ForwardedTag(0x0200_4F00, 0, TagSettings("n"), None), 403),
        (GROUPS, ForwardedTag(0x0200_4F00, 0, TagSettings("n"), None), 422),
        (GROUPS, ForwardedTag(0x0100_4F00, 1, TagSettings("n"), None), 422),
        (GROUPS, ForwardedTag(0x0100_4F00, 0, TagSettings("n", max_gap=1.0), None), 422),
        (GROUPS, ForwardedTag(0x0100_4F00, 0, TagSettings("n"), {1: "ON"}), 422),
        (GROUPS, ForwardedTag(0x0100_4100, 0, TagSettings("n"), {1: "x" * 101}), 422),
        (GROUPS, ForwardedTag(0x0100_4000, 0, TagSettings("n", discrimination="absent"), None), 422),
        (GROUPS, ForwardedTag(0x0100_4F00, 0, TagSettings("n"), None), 200),
    ],
)
def test_a_batch_is_checked_against_the_keys_claims_and_the_rules_for_settings(domain, groups, tag, status):
    body = encode_message(Batch(1, "a" * 32, "b" * 32, groups, id=1, origins=["a" * 32], tags=[tag]))
    sender = create_forward_key(domain)
    assert sender.http.post("/metric/forwarded", content=body[:-1]).status_code == 422
    assert sender.http.post("/metric/forwarded", content=body).status_code == status
    assert domain.call("GET", f"/metric/tags/{FIRST}")["name"] == ("n" if status == 200 else None)

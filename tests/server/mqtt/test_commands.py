"""The `mqtt` commands and `--topic`, with payloads shaped like those of the devices in the manual."""

import json
import re
import shlex

import pytest

from tests.support.cli import run_cli
from tests.support.mqtt import read_values
from tests.support.requirements import PROJECT
from tests.support.server import Domain
from tests.support.websocket import WebSocketTestClient

DEVICE_MESSAGES = {
    "Tasmota": (
        "tele/plug1/SENSOR",
        {
            "Time": "2026-11-02T10:00:00",
            "ENERGY": {"TotalStartTime": "2026-01-05T08:00:00", "Total": 3.2, "Power": 42, "Current": [0.1, 0.2]},
            "TempUnit": "C",
        },
        5,
    ),
    "Zigbee2MQTT": (
        "zigbee2mqtt/hall",
        {"temperature": 42, "occupancy": False, "state": "ON", "update": {"state": "idle"}, "action": None},
        4,
    ),
    "Shelly": (
        "shellies/pump/status/switch:0",
        {"id": 0, "source": "init", "output": True, "apower": 42, "aenergy": {"total": 6.5, "by_minute": [0, 1, 2]}},
        8,
    ),
    "ESPHome": ("esphome/shed/sensor/temperature/state", 42.0, 1),
}


@pytest.mark.parametrize("device", DEVICE_MESSAGES)
def test_the_manuals_row_for_a_device_records_it_live(domain, connect, device):
    (row,) = re.findall(rf"^\| {device}.*", (PROJECT / "docs/mqtt.md").read_text(), re.MULTILINE)
    *claims, command, selector = re.findall(r"`([^`]*)`", row)
    key = run_cli(domain, "key", "create", device, *(f"--topic={claim}" for claim in claims)).stdout.strip()
    run_cli(domain, *shlex.split(command))
    topic, payload, series_count = DEVICE_MESSAGES[device]
    with WebSocketTestClient(domain, "json") as subscriber:
        subscriber.request({"op": "sub-group", "group": "0100", "ack": True})
        connect(to=Domain(domain.server, domain.name, key), version=4).publish(topic, json.dumps(payload))
        assert len(subscriber.receive()) == series_count
    values = read_values(domain)
    assert (len(values), values[selector]) == (series_count, [42])
    (series,) = domain.call("GET", "/metric/series", select=selector)["series"]
    assert series["name"] == selector


def test_mappings_are_created_listed_and_removed(domain, connect):
    options = ["--groups", "0100", "--field", "a", "--field", "b*", "--time-field", "t", "--timezone", "Asia/Tokyo"]
    assert "the mapping tele_sensor" in run_cli(domain, "mqtt", "record", "tele/{device}/SENSOR", *options).stdout
    assert "--name" in run_cli(domain, "mqtt", "record", "tele/+/SENSOR", "--groups", "0100", exit_code=1).stderr
    connect().publish("tele/x/SENSOR", '{"a": 1, "b2": 2, "c": 3, "t": "2026-01-01T09:00:00"}')
    assert run_cli(domain, "mqtt", "mappings").rows == [
        ["tele_sensor", "tele/{device}/SENSOR", "0100", "ok", "2", "0", "-"]
    ]
    assert domain.read_points("0100:4F00") == [("2026-01-01T00:00:00Z", 1)]
    run_cli(domain, "mqtt", "remove", "tele_sensor")
    assert run_cli(domain, "mqtt", "mappings", "--json").json == {"mappings": []}


def test_topics_and_clients_are_listed_without_control_characters(domain, connect):
    client = connect("plug\x1b[2J", expiry=60)
    client.subscribe("x")
    for topic in ("a/1", "a/2", "b"):
        client.publish(topic, "on\x1b[2J", retain=True)
    listing = run_cli(domain, "mqtt", "topics", "a/+", "--limit", "1")
    assert [(row[0], *row[2:]) for row in listing.rows] == [("a/1", "yes", "on\\x1b[2J")]
    assert "1 of 2" in listing.stderr
    ((client_id, _, is_connected, _, subscription_count, _),) = run_cli(domain, "mqtt", "clients", "plug").rows
    assert (client_id, is_connected, subscription_count) == ("plug\\x1b[2J", "yes", "1")


def test_topic_claims_are_parsed_and_listed(domain):
    run_cli(domain, "key", "create", "k", "--topic", "Site:A/#:ps", "--claim", "000C:S")
    assert run_cli(domain, "key", "list").rows[1][2:4] == ["000C:S", "Site:A/#:PS"]
    token = Domain(domain.server, domain.name, run_cli(domain, "token", "--topic", "a/+:S").stdout.strip())
    assert token.call("GET", "/me")["claims"] == [{"groups": [], "flags": "S", "audit_flags": "", "topics": ["a/+"]}]
    for text in ("a/#", "a/#:W", ":P"):
        assert "FILTER:FLAGS" in run_cli(domain, "token", "--topic", text, exit_code=1).stderr

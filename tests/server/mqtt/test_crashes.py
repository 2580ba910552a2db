"""What an ack promises holds under kill -9, on one node and across two."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.cluster.nodes import freeze_node
from tests.support import mqtt
from tests.support.mqtt import FOREVER, MqttServer, encode_publish
from tests.support.mqtt_sessions import WINDOW, Publisher, Subscriber
from tests.support.server import Domain, wait_until

WILL = ("status", "offline", 1, True, b"")


@pytest.fixture(params=["embedded", "postgres"])
def nodes(request, tmp_path):
    database = request.param == "postgres" and request.getfixturevalue("postgres").create_database()
    names = ["first", "second"] if database else ["only"]
    with ExitStack() as stack:
        servers = [MqttServer(tmp_path / name, "--replay-mb", "0", database=database or None) for name in names]
        yield [stack.enter_context(server) for server in servers]
    assert not any("Traceback" in server.log.read_text() for server in servers)


@pytest.fixture
def domains(nodes):
    """One Domain, through each node."""
    key = nodes[0].open_default_domain().key
    return [Domain(node, "default", key) for node in nodes]


def restart_nodes(nodes):
    for node in nodes:
        node.kill()
    for node in nodes:
        node.start()


def test_every_acked_message_is_recorded_and_delivered_in_order_across_kills(nodes, domains, connect):
    mqtt.create_mapping(domains[0], "m", "qos/{qos}")
    publishers, subscriber = [Publisher(qos, domains) for qos in (1, 2)], Subscriber(domains)
    for client in (*publishers, subscriber):
        connect(client.name, to=domains[-1], expiry=FOREVER).subscribe(
            "qos/#" if client is subscriber else "x", options=2
        )
    generator = random.Random(1)
    with ThreadPoolExecutor(3) as threads:
        tasks = [threads.submit(client.run) for client in (*publishers, subscriber)]
        try:
            for kill_number in range(6):
                minimums = [publisher.sent_count + 2 * WINDOW for publisher in publishers]
                wait_until(lambda m=minimums: all(p.sent_count > n for p, n in zip(publishers, m, strict=True)), 60)
                time.sleep(generator.random() / 20)
                restart_nodes([nodes[kill_number % len(nodes)]])
        finally:
            for publisher in publishers:
                publisher.stop_requested.set()
        for task in tasks[:2]:
            task.result()
        connect(to=domains[0]).publish("qos/end", "0")
        tasks[2].result()
    recorded = mqtt.read_values(domains[-1])
    at_least_once, exactly_once = (list(range(1, publisher.sent_count + 1)) for publisher in publishers)
    assert recorded['m{qos="2"}'] == subscriber.numbers_by_topic["qos/2"] == exactly_once
    for numbers in (recorded['m{qos="1"}'], subscriber.numbers_by_topic["qos/1"]):
        assert list(dict.fromkeys(numbers)) == at_least_once


def test_sessions_and_retained_messages_outlive_a_trimmed_journal_and_a_kill(nodes, domains, connect):
    subscriber, publisher = connect("s", to=domains[0], expiry=FOREVER), connect("p", to=domains[-1], expiry=FOREVER)
    subscriber.subscribe("a/#")
    subscriber.disconnect()
    publisher.send(*(encode_publish("a/queued", str(index), 1) for index in range(600)))
    for _ in range(600):
        publisher.expect(mqtt.PUBACK)
    publisher.publish("state", "before the checkpoint", retain=True)
    publisher.publish("cleared", "x", retain=True)
    publisher.send(encode_publish("a/once", "once", 2, 7))
    publisher.expect(mqtt.PUBREC)
    for node in nodes:
        assert node.stop() == 0
        node.start()
    publisher = connect("p", to=domains[0], expiry=FOREVER)
    publisher.publish("a/queued", "after the checkpoint")
    publisher.publish("cleared", "", retain=True)
    domains[0].call("POST", "/metric/data", {"measurements": [{"address": "000C:3E01", "y": 1}]})
    domains[0].call("POST", "/metric/retention/run")
    restart_nodes(nodes)

    publisher = connect("p", to=domains[-1], expiry=FOREVER)
    publisher.send(encode_publish("a/once", "once", 2, 7, duplicate=True))
    publisher.expect(mqtt.PUBREC)
    publisher.publish("a/queued", "before it has reconnected")
    subscriber = connect("s", to=domains[0], expiry=FOREVER)
    assert subscriber.session_present
    expected = [*map(str, range(600)), "once", "after the checkpoint", "before it has reconnected"]
    assert subscriber.drain_payloads() == expected
    subscriber.subscribe("state", "cleared")
    assert subscriber.drain_payloads() == ["before the checkpoint"]


def test_the_wills_of_a_killed_node_are_published(nodes, domains, connect):
    connect("device", to=domains[-1], will=WILL)
    connect("survivor", to=domains[0], will=("survivor", "offline", 1, True, b""))
    nodes[-1].kill()
    if len(nodes) == 1:
        nodes[0].start()
    observer = connect("observer", to=domains[0])
    observer.subscribe("status")
    assert observer.receive_message().payload == b"offline"
    clients = domains[0].call("GET", "/metric/mqtt/clients")["clients"]
    assert [client["client_id"] for client in clients] == ["observer", "survivor"][: len(nodes)]


@pytest.mark.parametrize("nodes", ["postgres"], indirect=True)
def test_two_nodes_are_one_broker(nodes, domains, connect):
    members = [connect(to=domain) for domain in domains]
    for member in members:
        member.subscribe("$share/g/jobs", "status")
    old = connect("device", to=domains[0], will=WILL)
    new = connect("device", to=domains[1])
    assert old.wait_for_close() == 0x8E
    for index in range(4):
        new.publish("jobs", str(index))
    assert [member.drain_payloads() for member in members] == [["offline", "0", "2"], ["offline", "1", "3"]]


@pytest.mark.parametrize("nodes", ["postgres"], indirect=True)
def test_a_frozen_node_does_not_record_a_qos_2_message_that_another_has_since_taken(nodes, domains, connect):
    mqtt.create_mapping(domains[0], "m", "a")
    for number in range(5):
        old = connect("device", to=domains[1], expiry=FOREVER)
        old.publish("a", "-1", 2)
        with freeze_node(nodes[1]):
            old.send(encode_publish("a", str(number), 2))
            connect("device", to=domains[0], expiry=FOREVER).publish("a", str(number), 2, duplicate=True)
        old.wait_for_close()
    assert [value for value in mqtt.read_values(domains[0])["m"] if value >= 0] == list(range(5))

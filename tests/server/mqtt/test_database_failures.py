"""MQTT while a node freezes, and while PostgreSQL restarts or fails over."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.cluster.nodes import connect_via, freeze_node
from tests.cluster.test_failover import add_host
from tests.server.mqtt.test_crashes import WINDOW, Publisher, Subscriber
from tests.support import mqtt
from tests.support.mqtt import FOREVER, MqttServer, encode_publish
from tests.support.postgres import Postgres
from tests.support.server import wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A primary, its synchronous standby and two nodes. Only the last test may promote the standby."""
    directory = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:
        primary = stack.enter_context(Postgres())
        url, standby = primary.create_database(), stack.enter_context(primary.create_standby())
        primary.require_standby()
        url = add_host(url, standby, first=False)
        nodes = [stack.enter_context(MqttServer(directory / name, database=url)) for name in "ab"]
        yield primary, standby, nodes
    assert not any("Traceback" in node.log.read_text() for node in nodes)


@pytest.fixture
def domains(cluster, request):
    """One Domain, through each node."""
    _, _, nodes = cluster
    domain = nodes[0].create_domain(f"d{abs(hash(request.node.name))}")
    return [domain, connect_via(nodes[1], domain)]


@pytest.mark.parametrize("qos", [0, 1])
def test_a_frozen_node_does_not_replace_a_retained_message_with_an_older_one(domains, connect, qos):
    for _ in range(5):
        old = connect("device", to=domains[1], expiry=FOREVER)
        old.publish("a", "first", retain=True)
        with freeze_node(domains[1].server):
            old.send(encode_publish("a", "older", qos, retain=True))
            new = connect("device", to=domains[0], expiry=FOREVER)
            new.publish("a", "newer", retain=True)
        old.wait_for_close()
        observer = connect(to=domains[1])
        observer.subscribe("a")
        assert observer.drain_payloads() == ["newer"]


def test_a_shared_subscription_skips_the_members_that_a_database_restart_disconnected(cluster, domains, connect):
    member = connect("member", to=domains[0])
    member.subscribe("$share/g/jobs")
    primary, _, _ = cluster
    primary.stop()
    primary.start()
    assert member.wait_for_close() == 0x89
    worker = wait_until(lambda: (client := connect(to=domains[0])).connect_code == 0 and client)
    worker.subscribe("$share/g/jobs")
    for payload in "12":
        worker.publish("jobs", payload)
    assert worker.drain_payloads() == ["1", "2"]


def test_acked_messages_are_recorded_and_delivered_in_order_across_a_restart_and_a_failover(cluster, domains, connect):
    primary, standby, _ = cluster
    mqtt.create_mapping(domains[0], "m", "qos/{qos}")
    publishers, subscriber = [Publisher(qos, domains) for qos in (1, 2)], Subscriber(domains)
    for client in (*publishers, subscriber):
        topic_filter = "qos/#" if client is subscriber else "x"
        connect(client.name, to=domains[0], expiry=FOREVER).subscribe(topic_filter, options=2)

    def wait_for_acks():
        minimums = {publisher: publisher.sent_count + 2 * WINDOW for publisher in publishers}
        wait_until(lambda: all(publisher.sent_count > minimum for publisher, minimum in minimums.items()), 60)

    with ThreadPoolExecutor(3) as threads:
        tasks = [threads.submit(client.run) for client in (*publishers, subscriber)]
        try:
            for recover in (primary.start, standby.promote):
                wait_for_acks()
                primary.stop()
                recover()
            wait_for_acks()
        finally:
            for publisher in publishers:
                publisher.stop_requested.set()
        for task in tasks[:2]:
            task.result()
        for domain in domains:
            wait_until(lambda domain=domain: connect(to=domain).connect_code == 0)
        connect(to=domains[0]).publish("qos/end", "0")
        tasks[2].result()
    recorded = mqtt.read_values(domains[1])
    at_least_once, exactly_once = (list(range(1, publisher.sent_count + 1)) for publisher in publishers)
    assert recorded['m{qos="2"}'] == subscriber.numbers_by_topic["qos/2"] == exactly_once
    for numbers in (recorded['m{qos="1"}'], subscriber.numbers_by_topic["qos/1"]):
        assert list(dict.fromkeys(numbers)) == at_least_once

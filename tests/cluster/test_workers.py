"""Rules and forwards continue through a failover of the database."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import httpx

from metric_broker.model.times import SECOND, format_time
from tests.cluster.nodes import assert_no_corruption, connect_via, create_leased_domain, run_nodes
from tests.cluster.test_failover import add_host
from tests.forwarding.harness import start_forward, wait_until_equal
from tests.support.receivers import WebhookReceiver
from tests.support.server import wait_until


def try_write(domain, body):
    try:
        return domain.http.post(f"{domain.url}/write?db=0100-01FF", content=body).is_success
    except httpx.TransportError:  # a node drops the connection of a request whose outcome it does not know
        return False


def publish_spikes(domains, start_second, acked, stop):
    """Series n gets a spike, and then the value n, at second n. Each message is sent until it is acked."""
    for number, domain in enumerate(itertools.cycle(domains)):
        x = (start_second + number) * SECOND
        body = f"temp,n={number} value=1e6 {x - 1}\ntemp,n={number} value={number} {x}"
        while not try_write(domain, body):
            if stop.wait(0.05):
                return
        acked.append(number)
        if stop.wait(0.05):
            return


def test_rules_and_forwards_lose_nothing_when_the_standby_is_promoted(own_postgres, tmp_path):
    primary, url = own_postgres, own_postgres.create_database()
    with ExitStack() as stack:
        standby = stack.enter_context(primary.create_standby())
        primary.require_standby()
        url = add_host(url, standby, first=False)
        nodes, webhook = stack.enter_context(run_nodes(tmp_path, url)), stack.enter_context(WebhookReceiver())
        site, centre = create_leased_domain(nodes[0]), create_leased_domain(nodes[1], "centre")
        assert nodes[0].run_command("channel", "add", "ops", webhook.url, "--domain", site.name).returncode == 0
        start_second = time.time_ns() // SECOND - 200
        site.call("PUT", "/metric/rules/hot", {"expr": "temp_value > 1e5", "notify": ["ops"]})
        rollup = {"kind": "record", "expr": "sum(count_over_time(temp_value[1s]))", "every": "1s", "metric": "count"}
        rollup |= {"groups": ["0F00"], "from": format_time(start_second * SECOND)}
        site.call("PUT", "/metric/rules/count", rollup)
        start_forward(site, centre)

        acked, stop = [], Event()
        with ThreadPoolExecutor() as executor:
            publisher = executor.submit(publish_spikes, [site, connect_via(nodes[1], site)], start_second, acked, stop)
            try:
                wait_until(lambda: webhook.notifications and centre.call("GET", "/metric/series")["series"])
                primary.stop()
                standby.promote()
                target_count = len(acked) + 10
                wait_until(lambda: len(acked) >= target_count, timeout=40)
            finally:
                stop.set()
            publisher.result()

        def list_notified(status):
            alerts = (alert for notification in webhook.notifications for alert in notification["alerts"])
            return {int(alert["labels"]["n"]) for alert in alerts if alert["status"] == status}

        def read_counts():
            series = site.call("POST", "/metric/query/raw", {"groups": ["0F00"]})["series"]
            return series and series[0]["y"]

        wait_until(lambda: list_notified("firing") == list_notified("resolved") == set(acked))
        wait_until(lambda: read_counts() == [2] * len(acked))
        wait_until_equal(site, centre)
        assert site.call("GET", "/metric/alerts")["alerts"] == []
        assert not any("Traceback" in node.log.read_text() for node in nodes)
        assert_no_corruption(url)

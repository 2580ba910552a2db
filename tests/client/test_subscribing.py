import asyncio
import threading
from itertools import islice

import numpy as np
import pytest

from metric_broker.client import AsyncClient, Client, ForbiddenError, MeasKind, ReplayLostError, UnauthorizedError

MANY = [f"{group:04X}:4B{tag:02X}" for group in range(10) for tag in range(250)]


def receive_values(subscription, count):
    return [subscription.get(20).y for _ in range(count)]


def test_overlapping_targets_give_each_measurement_once(client):
    client.publish("000C:3B01", 0)
    with client.subscribe("000C", "000C:3B01", "000D:3B01,0010-0011") as subscription:
        for y, address in enumerate(["000D:3B02", "000C:3B01", "000D:3B01", "0011:3B07"]):
            client.publish(address, y)
        assert receive_values(subscription, 3) == [1, 2, 3]
        assert subscription.get(0.1) is None


def test_the_cursor_continues_after_the_last_measurement_yielded(client):
    with client.subscribe("000C") as subscription:
        client.publish_arrays("000C:3B01", range(10))
        receive_values(subscription, 4)
    with client.subscribe("000C", since=subscription.cursor) as subscription:
        assert receive_values(subscription, 6) == [4, 5, 6, 7, 8, 9]


def test_latest_has_no_cursor_until_every_initial_measurement_is_yielded(client):
    client.publish_arrays(["000C:4B01", "000C:4B01", "000C:4B02"], [1, 2, 3], [20, 10, 10])
    with client.subscribe("000C", since="latest") as subscription:
        first = next(subscription)
        assert (first.kind, subscription.cursor) == (MeasKind.INITIAL, None)
        assert {first.y, next(subscription).y} == {1, 3}
        assert subscription.cursor == int(client.info()["seq"])


def test_a_subscriber_that_received_nothing_yet_resumes_with_no_gap(client, proxied_client, proxy):
    with proxied_client.subscribe("000C") as subscription:
        proxy.drop_connections()
        client.publish("000C:3B01", 7)
        assert receive_values(subscription, 1) == [7]


@pytest.mark.parametrize("targets", [["0000-0009"], MANY], ids=["one message", "three messages"])
def test_drops_at_random_moments_lose_and_repeat_nothing(client, proxied_client, proxy, targets):
    random = np.random.default_rng(3)
    addresses = np.array(MANY)[random.integers(len(MANY), size=40_000)]
    with proxied_client.subscribe(*targets) as subscription:
        proxy.byte_limits = random.integers(200, 150_000, 8).tolist()
        proxy.drop_connections()
        client.publish_arrays(addresses[:20_000], np.arange(20_000), np.arange(20_000))

        def publish_the_rest():
            for part in np.split(np.arange(20_000, 40_000), 100):
                client.publish_arrays(addresses[part], part, part)

        publisher = threading.Thread(target=publish_the_rest)
        publisher.start()
        received = [subscription.get(20) for _ in range(40_000)]
        publisher.join()
        assert subscription.get(0.2) is None
    assert proxy.connection_count == 10
    assert sorted(measurement.y for measurement in received) == list(range(40_000))
    last_seq = {}
    for measurement in received:
        assert measurement.seq > last_seq.get(measurement.address, 0)
        last_seq[measurement.address] = measurement.seq


def test_a_lost_replay_is_raised_once_and_the_subscription_stays_live(client):
    with client.subscribe(*MANY, since=2**63 - 1) as subscription:
        with pytest.raises(ReplayLostError):
            next(subscription)
        client.publish(MANY[-1], 5)
        assert receive_values(subscription, 1) == [5]


def test_a_purge_during_a_gap_calls_on_lost(client):
    with client.subscribe("000C") as subscription:
        client.publish("000C:3B01", 1)
    client.purge("000C")
    losses = []
    with client.subscribe("000C", since=subscription.cursor, on_lost=losses.append) as subscription:
        assert subscription.get(0.5) is None
    assert [lost.cursor for lost in losses] == [int(client.info()["seq"])]


def test_a_missing_claim_and_a_revoked_key_are_raised(client, domain):
    created = client.create_key("reader", [{"groups": "000C", "flags": "S"}])
    with Client(domain.url, domain.name, created["key"]) as reader:
        with pytest.raises(ForbiddenError, match="Missing S claim on Group 000B"):
            reader.subscribe("000B", "000C")
        subscription = reader.subscribe("000C")
        client.revoke_key(created["id"])
        with pytest.raises(UnauthorizedError):
            subscription.get(20)


def test_closing_the_client_ends_an_iteration_in_another_thread(client):
    subscription = client.subscribe("000C")
    threading.Timer(0.2, client.close).start()
    assert list(subscription) == []


def test_publisher_and_subscriber_outlast_a_killed_server(own_server):
    with Client(own_server.url, key=own_server.open_default_domain().key) as client:
        subscription = client.subscribe("000C")
        client.publish_arrays("000C:4B01", range(3000), range(3000))
        own_server.kill()
        restart = threading.Thread(target=own_server.start)
        restart.start()
        client.publish_arrays("000C:4B01", range(3000, 6000), range(3000, 6000))
        restart.join()
        assert [measurement.y for measurement in islice(subscription, 6000)] == list(range(6000))


def test_a_timeout_under_asyncio_loses_nothing(domain):
    async def listen():
        async with AsyncClient(domain.url, domain.name, domain.key) as client:
            subscription = await client.subscribe("000C")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(subscription), 0.05)
            await client.publish_arrays("000C:3B01", [1, 2])
            return [(await anext(subscription)).y for _ in range(2)], len(await client.raw("000C"))

    assert asyncio.run(listen()) == ([1, 2], 2)

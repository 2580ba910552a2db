"""Who gets which measurement, in which message."""

import random
from contextlib import ExitStack

import numpy as np
import pytest

from metric_broker.client.codec import Measurement, Reply, Request
from metric_broker.model.ops import OpType
from tests.support.websocket import WebSocketTestClient


def generate_op(rng, x):
    op_type = rng.choices(list(OpType)[1:6], [12, 2, 1, 2, 1])[0]
    group, tag = rng.randrange(3), 0x4F00 + rng.randrange(3)
    if op_type == OpType.PUB:
        return Request(op_type, group, tag, x, float(x), ack=rng.random() < 0.2)
    return Request(op_type, group, tag if op_type.has_tag else None, ack=rng.random() < 0.2)


def compute_expected_messages(messages, subscriptions, *, is_sender):
    """Return the replies and the deliveries of one connection, as lists of messages."""
    replies, deliveries = [], []
    for message in messages:
        by_group = {}
        for op in message:
            if op.op_type == OpType.PUB and {(op.group, op.tag), (op.group, None)} & subscriptions:
                by_group.setdefault(op.group, []).append(Measurement(op.group, op.tag, op.x, op.y))
            elif is_sender and op.op_type in (OpType.SUB, OpType.SUB_GROUP):
                subscriptions.add((op.group, op.tag))
            elif is_sender and op.op_type != OpType.PUB:
                subscriptions.discard((op.group, op.tag))
        deliveries += [by_group[group] for group in sorted(by_group)]
        if is_sender and (acks := [Reply(*op[:5]) for op in message if op.ack]):
            replies.append(acks)
    return replies, deliveries


@pytest.mark.parametrize("seed", range(5))
def test_ops_take_effect_in_order_with_one_message_for_each_group(domain, seed):
    rng, xs = random.Random(seed), iter(range(10**6))
    messages = [[generate_op(rng, next(xs)) for _ in range(rng.choice([1, 1, 3, 40]))] for _ in range(300)]
    subscription_sets = [
        {(0, None)},
        {(0, None)},
        {(1, 0x4F01)},
        {(0, None), (0, 0x4F00), (2, 0x4F02), (1, None)},
        set(),
    ]
    with ExitStack() as stack:
        sender, *subscribers = (
            stack.enter_context(WebSocketTestClient(domain, "bytes")) for _ in range(1 + len(subscription_sets))
        )
        for subscriber, subscriptions in zip(subscribers, subscription_sets, strict=True):
            for group, tag in subscriptions:
                subscriber.request(Request(OpType.SUB if tag else OpType.SUB_GROUP, group, tag, ack=True))
        for message in messages:
            sender.send(*message)
        received = sender.drain()
        replies, deliveries = compute_expected_messages(messages, set(), is_sender=True)
        assert [message for message in received if isinstance(message[0], Reply)] == replies
        assert [message for message in received if isinstance(message[0], Measurement)] == deliveries
        for subscriber, subscriptions in zip(subscribers, subscription_sets, strict=True):
            assert subscriber.drain() == compute_expected_messages(messages, subscriptions, is_sender=False)[1]


def test_a_reply_precedes_the_measurements_that_it_causes(domain):
    with WebSocketTestClient(domain, "json") as client:
        client.send({"op": "sub-group", "group": "000C"}, {"op": "pub", "address": "000C:3E01", "y": 1, "ack": True})
        assert [message[0]["op"] for message in client.drain()] == ["pub:ok", "meas"]


def test_seq_rises_in_the_order_of_delivery(domain):
    with WebSocketTestClient(domain, "json") as client:
        client.send(*({"op": "sub-group", "group": group} for group in ("0001", "0002")))
        client.send(*({"op": "pub", "address": f"000{group}:3E01", "y": y} for y, group in enumerate("2121")))
        delivered = [meas for message in client.drain() for meas in message]
    assert [meas["y"] for meas in delivered] == [1, 3, 0, 2]
    assert (np.diff([int(meas["seq"]) for meas in delivered]) > 0).all()


def test_domains_share_nothing(server, domain):
    other = server.create_domain(f"{domain.name}-other")
    with WebSocketTestClient(other, "json") as subscriber:
        subscriber.request({"op": "sub-group", "group": "000C", "ack": True})
        domain.publish("000C:5E01", [1], [2])
        assert subscriber.drain() == []
    assert (other.read_points("000C:5E01"), other.call("GET", "/metric/info")["seq"]) == ([], "0")

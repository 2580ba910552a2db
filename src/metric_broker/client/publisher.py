"""Publishes validated points through a PublishQueue, and reports the result of every point."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import numpy as np

from metric_broker.client.codec import Measurement, Reply, decode_message
from metric_broker.client.errors import Failure, PublishError, build_op_error
from metric_broker.client.packing import find_rejected_points, pack_points
from metric_broker.client.points import PointBatch
from metric_broker.client.publish_queue import PublishQueue, ReplyFuture
from metric_broker.model.addresses import get_group
from metric_broker.model.errors import BrokerError, ErrorCode
from metric_broker.model.limits import OPS_PER_MESSAGE
from metric_broker.model.ops import OpType

# About 5 MB: enough that the server always has its next batch waiting while it commits one.
MESSAGES_IN_FLIGHT = 256


async def publish_point(queue: PublishQueue, point: PointBatch) -> Measurement:
    outcome = await _send_batch(queue, point)
    if isinstance(outcome, BrokerError):
        raise outcome
    [reply] = decode_message(outcome)
    assert isinstance(reply, Reply)
    if reply.error is not None:
        raise build_op_error(reply.error, OpType.PUB, reply.group)
    assert reply.tag is not None and reply.x is not None and reply.y is not None
    return Measurement(reply.group, reply.tag, reply.x, reply.y)


async def publish_batches(queue: PublishQueue, parts: Iterable[list[PointBatch]]) -> int:
    """Return the number of points stored. A rejected point does not stop the others of its part; a failed queue does.

    Each part is built in a thread while the previous one is in flight. No part is taken after a known failure.
    """
    earlier_failure, remaining_parts, point_count = queue.last_failure, iter(parts), 0
    failures: list[Failure] = []
    in_flight: deque[tuple[PointBatch, ReplyFuture]] = deque()

    async def await_oldest_reply() -> None:
        points, outcome = in_flight.popleft()
        failures.extend(_collect_failures(points, await outcome))

    async def await_all_replies() -> int:
        while in_flight:
            await await_oldest_reply()
        stored = point_count - sum(len(failure.rows) for failure in failures)
        if failures:
            raise PublishError(stored, _merge_by_error_type(failures))
        return stored

    async def take_part() -> list[PointBatch] | None:
        try:
            return await asyncio.to_thread(next, remaining_parts, None)
        except Exception:
            await await_all_replies()  # So that the caller knows that the earlier parts are stored.
            raise

    try:
        while not failures and (batches := await take_part()) is not None:
            point_count += sum(map(len, batches))
            for points in _split_into_messages(batches):
                if len(in_flight) == MESSAGES_IN_FLIGHT:
                    await await_oldest_reply()
                if queue.last_failure and queue.last_failure is not earlier_failure:
                    failures.extend(_collect_failures(points, queue.last_failure))
                else:
                    in_flight.append((points, _send_batch(queue, points)))
        return await await_all_replies()
    finally:
        for _, outcome in in_flight:
            outcome.cancel()


def _split_into_messages(batches: list[PointBatch]) -> Iterator[PointBatch]:
    for batch in batches:
        for start in range(0, len(batch), OPS_PER_MESSAGE):
            yield batch[start : start + OPS_PER_MESSAGE]


def _send_batch(queue: PublishQueue, points: PointBatch) -> ReplyFuture:
    # A point with its own x replaces itself when it arrives twice.
    return queue.send(pack_points(points), is_idempotent=points.x is not None)


def _collect_failures(points: PointBatch, outcome: bytes | BrokerError) -> list[Failure]:
    if isinstance(outcome, BrokerError):
        return [Failure(outcome, points.addresses, points.rows)]
    failures = []
    for code, indexes in find_rejected_points(points, outcome).items():
        addresses = points.addresses[indexes]
        cause = build_op_error(ErrorCode(code), OpType.PUB, get_group(int(addresses[0])))
        failures.append(Failure(cause, addresses, points.rows[indexes]))
    return failures


def _merge_by_error_type(failures: list[Failure]) -> list[Failure]:
    by_error_type = defaultdict(list)
    for failure in failures:
        by_error_type[type(failure.cause)].append(failure)
    merged = []
    for same_type in by_error_type.values():
        addresses = np.concatenate([failure.addresses for failure in same_type])
        rows = np.concatenate([failure.rows for failure in same_type])
        order = np.argsort(rows, kind="stable")
        first = min(same_type, key=lambda failure: int(failure.rows[0]))
        merged.append(Failure(first.cause, addresses[order], rows[order]))
    return merged

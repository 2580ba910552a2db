"""The messages that a subscriber has not acknowledged yet."""

from collections.abc import Iterable

from metric_broker.model import limits
from metric_broker.server.mqtt.state.messages import Delivery


class QueueBudget:
    """The bytes of many queues together. A message counts in each queue that holds it."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._has_full_queue = False

    @property
    def is_exceeded(self) -> bool:
        return self._has_full_queue or self.size_bytes > limits.MQTT_QUEUE_BYTES_IN_TOTAL

    def find_overflowing[Owner](self, queues: Iterable[tuple[MessageQueue, Owner]]) -> list[Owner]:
        """Return the owners of the largest queues, without which the rest are within both limits."""
        owners, remaining_bytes, self._has_full_queue = [], self.size_bytes, False
        for queue, owner in sorted(queues, key=lambda pair: -pair[0].size_bytes):
            if not queue.is_full and remaining_bytes <= limits.MQTT_QUEUE_BYTES_IN_TOTAL:
                break
            owners.append(owner)
            remaining_bytes -= queue.size_bytes
        return owners


class MessageQueue:
    """Entries are numbered from 0, in order. A number determines its packet identifier, so a resend needs no more."""

    __slots__ = ("_budget", "deliveries", "next_number", "size_bytes")

    def __init__(self, budget: QueueBudget, next_number: int = 0) -> None:
        self._budget, self.next_number = budget, next_number
        self.deliveries: dict[int, Delivery] = {}
        self.size_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.size_bytes > limits.MQTT_QUEUE_BYTES

    @property
    def first_number(self) -> int:
        return next(iter(self.deliveries), self.next_number)

    def extend(self, deliveries: list[Delivery], size_bytes: int) -> None:
        self.insert(enumerate(deliveries, self.next_number), size_bytes)
        self.next_number += len(deliveries)

    def insert(self, numbered_deliveries: Iterable[tuple[int, Delivery]], size_bytes: int) -> None:
        self.deliveries.update(numbered_deliveries)
        self._add_bytes(size_bytes)
        self._budget._has_full_queue |= self.is_full

    def remove(self, number: int) -> None:
        if delivery := self.deliveries.pop(number, None):
            self._add_bytes(-delivery.message.size_bytes)

    def clear(self) -> None:
        self.deliveries.clear()
        self._add_bytes(-self.size_bytes)

    def _add_bytes(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        self._budget.size_bytes += size_bytes


class DeliveryGroup:
    """What one record or subscription delivers. Subscribers that get the same messages share one, and its encoding."""

    __slots__ = ("encoded_by_version", "is_paced", "queued", "queued_bytes", "unqueued")

    def __init__(self, deliveries: list[Delivery], *, is_paced: bool = False) -> None:
        """With `is_paced`, even QoS 0 is sent only as fast as the client reads, as it may exceed a send buffer."""
        self.is_paced = is_paced
        self.unqueued = [delivery for delivery in deliveries if not delivery.qos]
        self.queued = [delivery for delivery in deliveries if delivery.qos]
        self.queued_bytes = compute_total_size(self.queued)
        self.encoded_by_version: dict[int, bytes] = {}


def compute_total_size(deliveries: Iterable[Delivery]) -> int:
    return sum([delivery.message.size_bytes for delivery in deliveries])

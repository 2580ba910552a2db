"""The last message of each topic that was recently published to, for `GET /mqtt/topics`."""

from bisect import bisect_right
from itertools import accumulate, chain, count, islice
from typing import NamedTuple

from metric_broker.model import limits
from metric_broker.server.mqtt.state.messages import MessageBatch

_MAX_UNMERGED_BYTES = 16 * limits.MIB


class RecentMessage(NamedTuple):
    payload: bytes
    """Its first `MQTT_PREVIEW_BYTES`."""
    payload_bytes: int
    time: int

    @classmethod
    def from_payload(cls, payload: bytes, time: int) -> RecentMessage:
        return cls(payload[: limits.MQTT_PREVIEW_BYTES], len(payload), time)


class RecentTopics:
    """A batch is only referenced when it is added, so a topic costs Python once a second and not once a message."""

    def __init__(self) -> None:
        self._messages: dict[str, RecentMessage] = {}
        """Oldest first."""
        self._unmerged_batches: list[MessageBatch] = []
        self._unmerged_bytes = 0

    def add(self, batch: MessageBatch) -> None:
        self._unmerged_batches.append(batch)
        self._unmerged_bytes += len(batch.payloads) + 100 * len(batch.topics)
        if self._unmerged_bytes > _MAX_UNMERGED_BYTES:
            self.merge_batches()

    def merge_batches(self) -> dict[str, RecentMessage]:
        batches, self._unmerged_batches, self._unmerged_bytes = self._unmerged_batches, [], 0
        offsets, messages = [0, *accumulate(len(batch.topics) for batch in batches)], self._messages
        latest = dict(zip(chain.from_iterable(batch.topics for batch in batches), count(), strict=False))
        for topic, number in list(latest.items())[-limits.MQTT_RECENT_TOPICS :]:
            batch_index = bisect_right(offsets, number) - 1
            batch, index = batches[batch_index], number - offsets[batch_index]
            messages.pop(topic, None)
            messages[topic] = RecentMessage.from_payload(batch.get_payload(index), batch.time)
        for topic in list(islice(messages, max(len(messages) - limits.MQTT_RECENT_TOPICS, 0))):
            del messages[topic]
        return messages

"""Tracks the cursor from which a subscription resumes. No I/O."""

from collections.abc import Iterable

from metric_broker.client.codec import Measurement, Position, Request, encode_message
from metric_broker.client.errors import ReplayLostError
from metric_broker.model.addresses import Ranges, get_group, get_tag, parse_address
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.model.limits import OPS_PER_MESSAGE, SUBSCRIPTIONS_PER_CONNECTION
from metric_broker.model.ops import SINCE_LATEST, SINCE_NOW, MeasKind, OpType, ServerOp

Topic = tuple[int, int | None]
"""A Group, and a Tag or None for all of the Group."""


class ResumeState:
    """The topics are sent in parts of one message each, and the server closes each part's replay in order.

    No two topics overlap, so a measurement belongs to one part. Until the last part is closed each has a cursor of its
    own, so that a disconnect in between loses and repeats nothing.
    """

    def __init__(self, targets: Iterable[str], since: int | str) -> None:
        topics = _parse_topics(targets)
        self._parts = [topics[start : start + OPS_PER_MESSAGE] for start in range(0, len(topics), OPS_PER_MESSAGE)]
        self._part_by_topic = {topic: index // OPS_PER_MESSAGE for index, topic in enumerate(topics)}
        self._since = _parse_since(since)
        self._since_by_part: dict[int, int] = {}
        self._closed_part_count = 0
        self._is_lost = False

    @property
    def part_count(self) -> int:
        return len(self._parts)

    @property
    def cursor(self) -> int | None:
        return self._since if self._since < SINCE_LATEST else None

    def build_subscribe_messages(self) -> list[bytes]:
        """Reset the replay progress, and return the messages for a new connection."""
        self._closed_part_count = 0
        return [self._build_message(part) for part in range(self.part_count)]

    def _build_message(self, part: int) -> bytes:
        since = self._since_by_part.get(part, self._since)
        requests = [
            Request(OpType.SUB_GROUP if tag is None else OpType.SUB, group, tag, since=since)
            for group, tag in self._parts[part]
        ]
        requests[-1] = requests[-1]._replace(ack=True)
        return encode_message(requests)

    def record_measurement(self, measurement: Measurement) -> None:
        assert measurement.seq is not None
        if measurement.kind == MeasKind.INITIAL:
            return  # They share one seq, which as a cursor would skip the rest of them.
        if self._closed_part_count >= self.part_count or self.part_count == 1:
            self._since = measurement.seq
        else:
            group_topic = (measurement.group, None)
            topic = group_topic if group_topic in self._part_by_topic else (measurement.group, measurement.tag)
            self._since_by_part[self._part_by_topic[topic]] = measurement.seq

    def record_position(self, position: Position) -> None:
        """Raises ReplayLostError once every part is live, so that a reload then leaves no gap."""
        if position.op != ServerOp.HEAD:
            self._since_by_part[self._closed_part_count] = position.seq
            self._closed_part_count += 1
            self._is_lost |= position.op == ServerOp.REPLAY_LOST
        if self._closed_part_count < self.part_count:
            return
        self._since = position.seq
        self._since_by_part.clear()
        if self._is_lost:
            self._is_lost = False
            raise ReplayLostError(position.seq)


def _parse_topics(targets: Iterable[str]) -> list[Topic]:
    groups: set[int] = set()
    addresses: set[int] = set()
    for target in targets:
        for item in target.split(","):
            if ":" in item:
                addresses.add(address := parse_address(item))
                get_dtype(address)
            else:
                groups.update(Ranges.from_text(item, "groups"))
    topics: list[Topic] = [(group, None) for group in sorted(groups)]
    topics += [
        (get_group(address), get_tag(address)) for address in sorted(addresses) if get_group(address) not in groups
    ]
    if not topics:
        raise BadRequestError("targets is empty: pass at least one Group, address or selector")
    if len(topics) > SUBSCRIPTIONS_PER_CONNECTION:
        raise LimitError(
            f"{len(topics):,} targets exceed the limit of {SUBSCRIPTIONS_PER_CONNECTION:,}: subscribe to Groups instead"
        )
    return topics


def _parse_since(since: int | str) -> int:
    text = str(since)
    if text in ("now", "latest"):
        return SINCE_NOW if text == "now" else SINCE_LATEST
    if not (text.isdecimal() and len(text) <= 20 and int(text) < SINCE_LATEST):
        raise BadRequestError(f'since must be "now", "latest" or a cursor, not {since!r}')
    return int(text)

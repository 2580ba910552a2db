"""One client's session, and what the state machine needs from its connection."""

from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

from metric_broker.model.topics import TopicSet
from metric_broker.server.mqtt.state.queue import DeliveryGroup, MessageQueue
from metric_broker.wire.mqtt.codes import Reason
from metric_broker.wire.mqtt.decoder import Subscription, Will


class RetainedScan(Struct):
    """The progress of a subscription through the retained messages."""

    filters: list[str]
    """The routed filters that are not finished. The first is in progress."""
    cursor: str = ""
    """The last topic that the first filter has passed."""
    handled_topics: set[str] = set()
    """Those that were published to before the scan reached them, and that it therefore skips."""


class SessionData(Struct):
    """All of a session that a checkpoint stores, except for its queued messages."""

    key_id: int
    client_id: str
    is_durable: bool
    """Whether every node keeps its queue. Otherwise the queue exists only beside the connection."""
    readable_filters: tuple[str, ...]
    version: int = 0
    expiry_seconds: int = 0
    connection_id: int | None = None
    node_id: int | None = None
    changed_at: int = 0
    """The time of the last connect or disconnect."""
    will: Will | None = None
    subscriptions: dict[str, Subscription] = {}
    unreleased_packet_ids: set[int] = set()
    """Of the QoS 2 messages that this client has published and not yet released."""
    received_numbers: set[int] = set()
    """Of the queued QoS 2 messages for which it has sent PUBREC."""
    first_unsent_number: int = 0
    next_number: int = 0
    """The queue's, as of the checkpoint."""
    expiry_cursor: int = 0
    """The first queue number that `advance_expiry_cursor` has not passed."""
    retained_scans: dict[str, RetainedScan] = {}
    """By the subscription's filter, oldest first."""


class ClientLink(Protocol):
    """A connection to this node. Each call follows the commit of what it reports."""

    def send_connack(self, session: Session, *, is_present: bool) -> None: ...

    def send_suback(self, packet_id: int, codes: list[int]) -> None: ...

    def send_unsuback(self, packet_id: int, codes: list[int]) -> None: ...

    def send_pubrels(self, numbers: list[int]) -> None: ...

    def send_pubcomps(self, reasons: list[tuple[int, Reason]]) -> None: ...

    def send_deliveries(self, group: DeliveryGroup) -> None:
        """`group.queued` is already in the session's queue."""

    def evict(self, reason: Reason, message: str) -> None:
        """The state machine has rejected or disconnected this client."""


@dataclass(slots=True, eq=False)
class Session:
    id: int
    data: SessionData
    queue: MessageQueue
    readable_topics: TopicSet
    link: ClientLink | None = None
    routed_filters: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each subscription, the parts of its filter that `readable_topics` covers."""
    routed_filter_count: int = 0

    def advance_expiry_cursor(self, now: int) -> list[int]:
        """Return the numbers of an offline session's unsent messages that have expired, up to one that will later."""
        numbers, number = [], max(self.data.expiry_cursor, self.data.first_unsent_number)
        while number < self.queue.next_number:
            if (delivery := self.queue.deliveries.get(number)) and delivery.message.expires_at is not None:
                if delivery.message.expires_at > now:
                    break
                numbers.append(number)
            number += 1
        self.data.expiry_cursor = number
        return numbers

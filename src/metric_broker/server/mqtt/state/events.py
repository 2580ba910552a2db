"""The body of an MQTT journal record: messages, then session events. docs/storage-format.md describes it."""

import msgspec
from msgspec import Struct

from metric_broker.server.mqtt.state.messages import MessageColumns
from metric_broker.wire.mqtt.decoder import Subscription, Will


class _Event(Struct, array_like=True, frozen=True):
    pass


class Connect(_Event, tag=1, frozen=True):
    connection_id: int
    key_id: int
    client_id: str
    version: int
    clean_start: bool
    expiry_seconds: int
    readable_filters: tuple[str, ...]
    will: Will | None
    key_filters: tuple[str, ...] | None = None
    """What the key may read, where the client has a token that may read less."""


class Disconnect(_Event, tag=2, frozen=True):
    connection_id: int
    publishes_will: bool
    expiry_seconds: int | None = None
    """Replaces the interval that CONNECT gave."""
    first_unsent_number: int | None = None


class Subscribe(_Event, tag=3, frozen=True):
    connection_id: int
    packet_id: int
    subscriptions: list[Subscription]
    message_count: int = 0
    """How many of the record's messages precede it. Every event without this field follows them all."""


class Unsubscribe(_Event, tag=4, frozen=True):
    connection_id: int
    packet_id: int
    filters: list[str]
    message_count: int = 0


class Acknowledge(_Event, tag=5, frozen=True):
    """A subscriber's acks, by the numbers of its queue."""

    connection_id: int
    received_numbers: list[int]
    """Those with a PUBREC."""
    completed_numbers: list[int]


class Release(_Event, tag=6, frozen=True):
    """A publisher's PUBREL packets."""

    connection_id: int
    packet_ids: list[int]


class RestrictKey(_Event, tag=7, frozen=True):
    """A key has lost topic claims. A revoked one has none left, which ends its sessions."""

    key_id: int
    readable_filters: tuple[str, ...]
    writable_filters: tuple[str, ...]


class DropNode(_Event, tag=8, frozen=True):
    """A server process has ended without disconnecting its clients."""

    node_id: int


class Expire(_Event, tag=9, frozen=True):
    """A will's delay, a session or a retained message has run out by the time of this record."""


type Event = Connect | Disconnect | Subscribe | Unsubscribe | Acknowledge | Release | RestrictKey | DropNode | Expire


class RecordBody(Struct, array_like=True):
    node_id: int
    """Random for each server process."""
    events: list[Event]
    messages: MessageColumns | None = None


encode_body = msgspec.msgpack.Encoder().encode
decode_body = msgspec.msgpack.Decoder(RecordBody).decode

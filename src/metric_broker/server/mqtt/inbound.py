"""Turns the input of many connections into the messages and events of one journal record.

A plain PUBLISH costs no Python call here. Only those with properties, the retain flag or QoS 2 are visited singly.
"""

from collections import defaultdict
from operator import getitem

import numpy as np
from msgspec.structs import replace

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, BrokerError, LimitError
from metric_broker.model.topics import TopicSet, validate_filter, validate_topic
from metric_broker.server.mqtt.connection import MqttConnection
from metric_broker.server.mqtt.state import events
from metric_broker.server.mqtt.state.messages import (
    MESSAGE_OVERHEAD_BYTES,
    MESSAGE_ROW,
    QOS_2_FLAG,
    RETAIN_FLAG,
    MessageColumns,
)
from metric_broker.server.mqtt.state.retained import RetainedStore
from metric_broker.server.mqtt.state.router import SHARE_PREFIX
from metric_broker.server.transport.batcher import PendingMessages
from metric_broker.server.transport.bulk_send import write_rows
from metric_broker.wire.mqtt import decoder, encoder, scanner
from metric_broker.wire.mqtt.codes import VERSION_5, PacketError, PacketType, Reason
from metric_broker.wire.mqtt.decoder import AckPacket, DisconnectPacket, SubscribePacket, UnsubscribePacket

_REASONS_WITH_ACK = (Reason.NOT_AUTHORIZED, Reason.QUOTA_EXCEEDED)
"""MQTT 5 reports these in PUBACK or PUBREC. An MQTT 3.1.1 ack can only mean stored, so its connection closes."""


def find_topic_error(writable_topics: TopicSet, topic: str) -> PacketError | None:
    try:
        validate_topic(topic)
    except BrokerError as error:
        is_utf8 = topic.encode(errors="ignore").decode() == topic
        reason = Reason.TOPIC_NAME_INVALID if topic else Reason.PROTOCOL_ERROR
        return PacketError(str(error), reason if is_utf8 else Reason.MALFORMED_PACKET)
    if topic not in writable_topics:
        return PacketError(f"Missing P claim on topic {topic!r}", Reason.NOT_AUTHORIZED)
    return None


class InboundBatch:
    def __init__(
        self, pending: PendingMessages[MqttConnection], retained: RetainedStore, block_reason: str | None
    ) -> None:
        """While there is a `block_reason`, no message is accepted, but subscribers can still empty their queues."""
        self.connections = connections = pending.connections
        self.events: list[events.Event] = []
        self.rejection_count = 0
        self.forbidden_key_ids: list[int] = []
        self._errors: dict[int, tuple[int, PacketError]] = {}
        """By sender: the offset of its first invalid packet, from which on its input takes no effect."""
        self._unstored_rows: dict[int, Reason] = {}
        """The reason codes of the acks of rejected messages, and `SUCCESS` for duplicates."""
        self._subscription_changes: dict[int, events.Subscribe | events.Unsubscribe] = {}
        """By the offset of the packet."""
        self._properties: dict[int, tuple[bytes, int | None]] = {}

        versions = [connection.version for connection in connections]
        self._data, packets, remainders = scanner.scan_packets(pending.messages, pending.message_counts, versions)
        for sender, data, missing_bytes in remainders:
            connections[sender].push_back(data, missing_bytes)
        is_publish = (packets["first_byte"] >> 4 == PacketType.PUBLISH) & (packets["error"] == 0)
        has_only_publishes = is_publish.all()
        self._publishes = packets if has_only_publishes else packets[is_publish]
        self._senders: list[int] = self._publishes["sender"].tolist()
        self.topics = scanner.extract_topics(self._data, self._publishes)
        self._decode_properties()
        self._check_topics(block_reason)
        flags = np.bitwise_or.reduce(self._publishes["first_byte"])
        if flags & QOS_2_FLAG:
            self._check_qos_2()
        if flags & RETAIN_FLAG:
            self._check_retained(retained)
        if not has_only_publishes:
            self._decode_control_packets(packets[~is_publish])
        for sender, (_, error) in self._errors.items():
            connections[sender].close(error.reason, str(error))
        self.messages = self._build_columns()

    def send_acks(self) -> None:
        """Call once the record is on disk."""
        if not self._unstored_rows:
            encoded = scanner.encode_acks(self._publishes, len(self.connections))
            write_rows([connection.send_buffer for connection in self.connections], encoded)
            return
        acks = defaultdict[MqttConnection, list[bytes]](list)
        for row, (sender, first_byte, packet_id) in enumerate(
            self._publishes[["sender", "first_byte", "packet_id"]].tolist()
        ):
            if packet_id:
                connection, reason = self.connections[sender], self._unstored_rows.get(row, Reason.SUCCESS)
                packet_type = PacketType.PUBREC if first_byte & QOS_2_FLAG else PacketType.PUBACK
                acks[connection].append(encoder.encode_ack(connection.version, packet_type, packet_id, reason))
        for connection, packets in acks.items():
            connection.send_buffer.write(b"".join(packets))

    # PUBLISH

    def _fail_sender(self, sender: int, offset: int, error: PacketError) -> None:
        if sender not in self._errors or offset < self._errors[sender][0]:
            self._errors[sender] = offset, error

    def _reject_row(self, row: int, error: PacketError, *, must_close: bool = False) -> None:
        sender, packet = self._senders[row], self._publishes[row]
        connection = self.connections[sender]
        self.rejection_count += 1
        if error.reason == Reason.NOT_AUTHORIZED:
            self.forbidden_key_ids.append(connection.principal.key_id)
        if packet["packet_id"]:
            stays_open = connection.version == VERSION_5 and error.reason in _REASONS_WITH_ACK
        else:
            stays_open = error.reason in (*_REASONS_WITH_ACK, Reason.SERVER_BUSY)
        self._unstored_rows[row] = error.reason
        if must_close or not stays_open:
            self._fail_sender(sender, int(packet["start"]), error)

    def _decode_properties(self) -> None:
        publishes = self._publishes
        rows = (publishes["properties_start"] != publishes["payload_start"]).nonzero()[0]
        if not len(rows):
            return
        data, spans = self._data.data, publishes[["properties_start", "payload_start"]][rows].tolist()
        for row, (start, end) in zip(rows.tolist(), spans, strict=True):
            try:
                forwarded, expiry_seconds, alias = decoder.decode_publish_properties(data[start:end].tobytes())
            except PacketError as error:
                self._reject_row(row, error, must_close=True)
                continue
            if forwarded or expiry_seconds is not None:
                self._properties[row] = forwarded, expiry_seconds
            if alias:
                aliases = self.connections[self._senders[row]].topic_aliases
                self.topics[row] = aliases[alias] = self.topics[row] or aliases.get(alias, "")

    def _check_topics(self, block_reason: str | None) -> None:
        caches = [connection.topic_errors for connection in self.connections]
        row_caches = map(caches.__getitem__, self._senders)
        errors: list[PacketError | None] = list(map(getitem, row_caches, self.topics, strict=True))
        default_error = PacketError(block_reason, Reason.SERVER_BUSY) if block_reason else None
        if default_error or any(errors):
            for row, topic_error in enumerate(errors):
                if (error := topic_error or default_error) and row not in self._unstored_rows:
                    self._reject_row(row, error)

    def _check_qos_2(self) -> None:
        rows = (self._publishes["first_byte"] & QOS_2_FLAG).nonzero()[0]
        new_packet_ids = defaultdict[int, set[int]](set)
        for row, packet_id in zip(rows.tolist(), self._publishes["packet_id"][rows].tolist(), strict=True):
            connection, new_ids = self.connections[self._senders[row]], new_packet_ids[self._senders[row]]
            if row in self._unstored_rows or not connection.session:
                continue
            old_ids = connection.session.data.unreleased_packet_ids
            if packet_id in old_ids or packet_id in new_ids:
                self._unstored_rows[row] = Reason.SUCCESS
            elif connection.version == VERSION_5 and len(old_ids) + len(new_ids) >= limits.MQTT_IN_FLIGHT_MESSAGES:
                message = f"Too many messages await PUBREL: mqtt_in_flight_messages={limits.MQTT_IN_FLIGHT_MESSAGES}"
                self._reject_row(row, PacketError(message, Reason.RECEIVE_MAXIMUM_EXCEEDED))
            else:
                new_ids.add(packet_id)

    def _check_retained(self, retained: RetainedStore) -> None:
        rows = (self._publishes["first_byte"] & RETAIN_FLAG).nonzero()[0]
        new_sizes, retained_bytes = dict[str, int](), retained.size_bytes
        spans = self._publishes[["properties_start", "payload_start", "end"]][rows].tolist()
        for row, (properties_start, payload_start, end) in zip(rows.tolist(), spans, strict=True):
            if row in self._unstored_rows:
                continue
            topic = self.topics[row]
            size = len(topic) + end - properties_start + MESSAGE_OVERHEAD_BYTES if end > payload_start else 0
            growth = size - (new_sizes[topic] if topic in new_sizes else retained.get_size(topic))
            if growth > 0 and retained_bytes + growth > limits.MQTT_RETAINED_BYTES:
                message = f"Retained messages are at their limit: mqtt_retained_bytes={limits.MQTT_RETAINED_BYTES}"
                self._reject_row(row, PacketError(message, Reason.QUOTA_EXCEEDED))
            else:
                new_sizes[topic], retained_bytes = size, retained_bytes + growth

    def _build_columns(self) -> MessageColumns | None:
        """Also reduce `topics` to the stored messages, and the publishes to those that get an ack."""
        stored = self._publishes
        if self._errors or self._unstored_rows:
            stop_offsets = np.full(len(self.connections), len(self._data))
            stop_offsets[list(self._errors)] = [offset for offset, _ in self._errors.values()]
            is_acked = stored["start"] < stop_offsets[stored["sender"]]
            is_stored = is_acked.copy()
            is_stored[list(self._unstored_rows)] = False
            stored, self._publishes = stored[is_stored], stored[is_acked]
            self.topics = [self.topics[row] for row in is_stored.nonzero()[0].tolist()]
            self._properties = _renumber_rows(self._properties, is_stored)
            self._unstored_rows = _renumber_rows(self._unstored_rows, is_acked)
        if changes := self._subscription_changes:
            counts = stored["start"].searchsorted(list(changes)).tolist()
            self.events[:0] = [
                replace(event, message_count=n) for event, n in zip(changes.values(), counts, strict=True)
            ]
        if not len(stored):
            return None
        rows = np.empty(len(stored), MESSAGE_ROW)
        rows["session_id"] = np.array([connection.session_id for connection in self.connections])[stored["sender"]]
        rows["payload_end"] = (stored["end"] - stored["payload_start"]).cumsum()
        rows["packet_id"], rows["flags"] = stored["packet_id"], stored["first_byte"] & 7
        payloads = scanner.join_spans(self._data, stored["payload_start"], stored["end"])
        return MessageColumns("\0".join(self.topics), payloads, rows.tobytes(), self._properties)

    # Other packets

    def _decode_control_packets(self, packets: scanner.Packets) -> None:
        acks, data = defaultdict[MqttConnection, list[AckPacket]](list), self._data.data
        for sender, first_byte, start, end, code in packets[["sender", "first_byte", "start", "end", "error"]].tolist():
            if sender in self._errors and start >= self._errors[sender][0]:
                continue
            connection = self.connections[sender]
            try:
                if code:
                    raise scanner.build_scan_error(code)
                packet = decoder.decode_control_packet(first_byte, data[start:end].tobytes(), connection.version)
                if isinstance(packet, AckPacket):
                    acks[connection].append(packet)
                else:
                    self._handle_request(connection, packet, start)
            except PacketError as error:
                self._fail_sender(sender, start, error)
        for connection, connection_acks in acks.items():
            if released := [ack.packet_id for ack in connection_acks if ack.type == PacketType.PUBREL]:
                self.events.append(events.Release(connection.id, released))
            connection.receive_acks([ack for ack in connection_acks if ack.type != PacketType.PUBREL])

    def _handle_request(self, connection: MqttConnection, packet: decoder.ControlPacket, offset: int) -> None:
        match packet:
            case SubscribePacket(packet_id, subscriptions):
                for subscription in subscriptions:
                    _check_filter_syntax(subscription.filter)
                if connection.connect.is_bridge:
                    subscriptions = [
                        replace(requested, no_local=True, retain_as_published=True) for requested in subscriptions
                    ]
                self._subscription_changes[offset] = events.Subscribe(connection.id, packet_id, subscriptions)
            case UnsubscribePacket(packet_id, filters):
                for topic_filter in filters:
                    _check_filter_syntax(topic_filter)
                self._subscription_changes[offset] = events.Unsubscribe(connection.id, packet_id, filters)
            case DisconnectPacket():
                connection.receive_disconnect(packet)
            case _:
                connection.send_buffer.write(encoder.PINGRESP)


def _check_filter_syntax(topic_filter: str) -> None:
    """A filter that only exceeds a limit gets its reason code in the SUBACK instead."""
    try:
        if topic_filter.startswith(SHARE_PREFIX):
            name, _, shared_filter = topic_filter.removeprefix(SHARE_PREFIX).partition("/")
            if name in ("", "+", "#") or not shared_filter:
                raise BadRequestError(f"filter ({topic_filter[:100]!r}) must have the form $share/NAME/FILTER")
        validate_filter(topic_filter)
    except BadRequestError as error:
        raise PacketError(str(error)) from None
    except LimitError:
        pass


def _renumber_rows[Value](values: dict[int, Value], is_kept: np.typing.NDArray[np.bool_]) -> dict[int, Value]:
    new_rows = is_kept.cumsum() - 1
    return {new_rows.item(row): value for row, value in values.items() if is_kept[row]}

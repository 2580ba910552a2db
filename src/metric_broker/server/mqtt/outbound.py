"""Sends a session's messages over its connection, and tracks which are in flight."""

import asyncio
from collections.abc import Callable

from metric_broker.model import limits
from metric_broker.model.times import SECOND, Clock
from metric_broker.server.mqtt.state.messages import Delivery
from metric_broker.server.mqtt.state.queue import DeliveryGroup, MessageQueue, QueueBudget, compute_total_size
from metric_broker.server.mqtt.state.session import Session
from metric_broker.server.transport.send_buffer import SendBuffer
from metric_broker.wire.mqtt import encoder
from metric_broker.wire.mqtt.codes import VERSION_5, PacketType, Reason
from metric_broker.wire.mqtt.decoder import AckPacket, ConnectPacket

_WRITE_BYTES = 64 * 1024
_MESSAGES_PER_STEP = 2048
"""A flush yields to the event loop after about this many messages, including those that it skips."""
_PACKET_ID_COUNT = 0xFFFF


def _get_packet_id(number: int) -> int:
    return number % _PACKET_ID_COUNT + 1


class OutboundStream:
    def __init__(
        self,
        session: Session,
        connect: ConnectPacket,
        send_buffer: SendBuffer,
        budget: QueueBudget,
        clock: Clock,
        commit_acks: Callable[[list[int], list[int]], None],
        resume_flush: Callable[[], None],
    ) -> None:
        """`commit_acks` journals the received and the completed numbers of a durable session.

        `resume_flush` calls `flush` unless the connection has lost its session.
        """
        self._resume_flush, self._is_flush_scheduled = resume_flush, False
        self._session, self._send_buffer, self._clock, self._commit_acks = session, send_buffer, clock, commit_acks
        self._version, self._max_packet_bytes = connect.version, connect.max_packet_bytes
        self._max_in_flight = min(connect.receive_maximum, limits.MQTT_IN_FLIGHT_MESSAGES)
        self._in_flight: dict[int, int] = {}
        """Queue numbers by packet identifier."""
        self._next_number = session.queue.first_number
        self._first_new_number = session.data.first_unsent_number
        self.backlog = MessageQueue(budget)
        """Paced QoS 0 messages, and the later ones that must not overtake them."""

    def stop_sending(self) -> int:
        """Send no more of a durable queue, and return the first number that no connection has sent."""
        if self._session.data.is_durable:
            self._max_in_flight = 0
        return max(self._next_number, self._first_new_number)

    def send_deliveries(self, group: DeliveryGroup) -> None:
        if group.is_paced or self.backlog.deliveries:
            self.backlog.extend(group.unqueued, compute_total_size(group.unqueued))
            self.flush()
            return
        if group.unqueued:
            data = None if self._max_packet_bytes else group.encoded_by_version.get(self._version)
            if data is None:
                data = b"".join([self._encode(delivery, 0) for delivery in group.unqueued])
                if not self._max_packet_bytes:
                    group.encoded_by_version[self._version] = data
            if data:
                self._send_buffer.write(data)
        if group.queued:
            self.flush()

    def flush(self) -> None:
        """Send what is waiting, as far as the socket and the client's receive maximum allow."""
        start = count = self._count_processed_messages()
        while not self._send_buffer.is_backlogged and not self._is_flush_scheduled:
            if data := self._encode_queued() + self._encode_backlog():
                self._send_buffer.write(data)
            previous_count, count = count, self._count_processed_messages()
            if count == previous_count:
                return
            if count - start >= _MESSAGES_PER_STEP:
                self._is_flush_scheduled = True
                asyncio.get_running_loop().call_soon(self._run_scheduled_flush)

    def _run_scheduled_flush(self) -> None:
        self._is_flush_scheduled = False
        self._resume_flush()

    def _count_processed_messages(self) -> int:
        return self._next_number + self.backlog.next_number - len(self.backlog.deliveries)

    def receive_acks(self, packets: list[AckPacket]) -> None:
        """Take a subscriber's PUBACK, PUBREC and PUBCOMP packets."""
        received, completed = [], []
        for packet_type, packet_id, reason in packets:
            number = self._in_flight.get(packet_id, -1)
            delivery = self._session.queue.deliveries.get(number)
            if delivery is None or (delivery.qos == 1) != (packet_type == PacketType.PUBACK):
                if packet_type == PacketType.PUBREC:
                    self._send_buffer.write(self._encode_pubrel(packet_id, Reason.PACKET_IDENTIFIER_NOT_FOUND))
            elif packet_type == PacketType.PUBREC and reason < Reason.UNSPECIFIED_ERROR:
                received.append(number)
            else:
                completed.append(self._in_flight.pop(packet_id))
        self._record_acks(received, completed)
        self.flush()

    def send_pubrels(self, numbers: list[int]) -> None:
        self._send_buffer.write(b"".join([self._encode_pubrel(_get_packet_id(number)) for number in numbers]))

    def _record_acks(self, received: list[int], completed: list[int]) -> None:
        if not received and not completed:
            return
        if self._session.data.is_durable:
            # PUBREL must wait for the commit. After it, the client would take a resent message for a new one.
            self._commit_acks(received, completed)
            return
        for number in completed:
            self._session.queue.remove(number)
        if received:
            self.send_pubrels(received)

    def _encode_queued(self) -> bytes:
        queue, in_flight, data, skipped = self._session.queue, self._in_flight, bytearray(), []
        stop = min(queue.next_number, self._next_number + _MESSAGES_PER_STEP)
        while self._next_number < stop and len(in_flight) < self._max_in_flight:
            number = self._next_number
            packet_id = _get_packet_id(number)
            if packet_id in in_flight or len(data) >= _WRITE_BYTES:
                break
            self._next_number += 1
            if (delivery := queue.deliveries.get(number)) is None:
                continue
            if number in self._session.data.received_numbers:
                packet = self._encode_pubrel(packet_id)
            else:
                packet = self._encode(delivery, packet_id, is_duplicate=number < self._first_new_number)
            if packet:
                in_flight[packet_id] = number
                data += packet
            else:
                skipped.append(number)
        self._record_acks([], skipped)
        return bytes(data)

    def _encode_backlog(self) -> bytes:
        backlog, data = self.backlog, bytearray()
        first_number = backlog.next_number - len(backlog.deliveries)
        for number in range(first_number, backlog.next_number)[:_MESSAGES_PER_STEP]:
            if len(data) >= _WRITE_BYTES:
                break
            data += self._encode(backlog.deliveries[number], 0)
            backlog.remove(number)
        return bytes(data)

    def _encode_pubrel(self, packet_id: int, reason: Reason = Reason.SUCCESS) -> bytes:
        return encoder.encode_ack(self._version, PacketType.PUBREL, packet_id, reason)

    def _encode(self, delivery: Delivery, packet_id: int, *, is_duplicate: bool = False) -> bytes:
        """Return nothing for a message that has expired or exceeds the client's maximum packet size."""
        message, expiry_seconds, properties = delivery.message, None, b""
        if message.expires_at is not None:
            remaining_ns = message.expires_at - self._clock()
            if remaining_ns <= 0 and not is_duplicate:
                return b""
            expiry_seconds = min(max(-(-remaining_ns // SECOND), 0), 0xFFFFFFFF)
        if self._version == VERSION_5:
            properties = encoder.encode_delivery_properties(message.properties, expiry_seconds, delivery.identifiers)
        flags = is_duplicate * encoder.DUPLICATE_FLAG | delivery.qos << 1 | delivery.retain
        packet = encoder.encode_publish(flags, message.topic, packet_id, properties, message.payload)
        return b"" if self._max_packet_bytes and len(packet) > self._max_packet_bytes else packet

"""A client's connection from its accepted CONNECT on: its input, its replies, and the order of closing."""

import asyncio
import secrets
from dataclasses import replace
from typing import Protocol

from metric_broker.model.claims import Principal
from metric_broker.model.times import Clock
from metric_broker.server.mqtt.memo import Memo
from metric_broker.server.mqtt.outbound import OutboundStream
from metric_broker.server.mqtt.state import events
from metric_broker.server.mqtt.state.machine import MqttState
from metric_broker.server.mqtt.state.queue import DeliveryGroup, MessageQueue
from metric_broker.server.mqtt.state.session import Session
from metric_broker.server.transport.batcher import MessageBatcher, ReceiveBuffer
from metric_broker.server.transport.send_buffer import SendBuffer
from metric_broker.wire.mqtt import encoder
from metric_broker.wire.mqtt.codes import PacketError, PacketType, Reason
from metric_broker.wire.mqtt.decoder import AckPacket, ConnectPacket, DisconnectPacket

_MAX_DEFERRED_BYTES = 64 * 1024


class ConnectionHost(Protocol):
    """What a connection needs from its Domain."""

    state: MqttState
    batcher: MessageBatcher[MqttConnection]
    clock: Clock

    def get_topic_errors(self, principal: Principal) -> Memo[str, PacketError | None]: ...

    def submit_event(self, event: events.Event) -> None: ...

    def schedule_disconnect(self, connection: MqttConnection) -> None:
        """Journal its `Disconnect` once its input has been processed, and then call `finish_closing`."""


class MqttConnection:
    __slots__ = (
        *("id", "principal", "connect", "client_id", "version", "session", "session_id", "topic_errors"),
        *("topic_aliases", "outbound", "receive_buffer", "send_buffer", "close_error", "_host", "_partial_packet"),
        *("_missing_bytes", "_is_receiving", "_disconnect_packet"),
    )

    def __init__(
        self,
        host: ConnectionHost,
        principal: Principal,
        connect: ConnectPacket,
        transport: asyncio.Transport,
        send_buffer: SendBuffer,
    ) -> None:
        self.id = secrets.randbits(63)
        self._host, self.principal, self.send_buffer = host, principal, send_buffer
        self.connect, self.version = replace(connect, password=""), connect.version
        self.client_id = connect.client_id or f"auto-{secrets.token_hex(12)}"
        self.topic_errors = host.get_topic_errors(principal)
        self.topic_aliases: dict[int, str] = {}
        self.receive_buffer = ReceiveBuffer(self, host.batcher, transport)
        self.session: Session | None = None
        self.session_id = 0
        self.outbound: OutboundStream | None = None
        self.close_error: PacketError | None = None
        """Once set, the connection is closing. Its reason is `SUCCESS` if the client closed it."""
        self._partial_packet: bytearray | None = bytearray()
        """Input that no batch can scan yet: an incomplete packet, or all that arrives before the CONNACK."""
        self._missing_bytes: float = float("inf")
        self._is_receiving = True
        self._disconnect_packet: DisconnectPacket | None = None
        self.receive_buffer.pause_reading()

    def build_connect_event(self, key_filters: tuple[str, ...]) -> events.Connect:
        connect, principal = self.connect, self.principal
        readable_filters = principal.permissions.topics["S"].filters
        return events.Connect(
            connection_id=self.id,
            key_id=principal.key_id,
            client_id=self.client_id,
            version=self.version,
            clean_start=connect.clean_start,
            expiry_seconds=connect.session_expiry_seconds,
            readable_filters=readable_filters,
            will=connect.will,
            key_filters=None if key_filters == readable_filters else key_filters,
        )

    def build_disconnect_event(self, *, may_publish_will: bool) -> events.Disconnect:
        packet = self._disconnect_packet
        return events.Disconnect(
            self.id,
            publishes_will=may_publish_will and not (packet and packet.reason == Reason.SUCCESS),
            expiry_seconds=packet.session_expiry_seconds if packet else None,
            first_unsent_number=self.outbound.stop_sending() if self.outbound else None,
        )

    # Input

    def receive_data(self, data: bytes) -> None:
        if self._partial_packet is None:
            self.receive_buffer.append(data, len(data))
        elif self._is_receiving:
            self._partial_packet += data
            self._missing_bytes -= len(data)
            if self._missing_bytes <= 0:
                data, self._partial_packet = bytes(self._partial_packet), None
                self.receive_buffer.append(data, len(data))

    def push_back(self, data: bytes, missing_bytes: int) -> None:
        """Take back the input that a batch has not scanned."""
        if missing_bytes:
            self._partial_packet, self._missing_bytes = bytearray(data), missing_bytes
        else:
            self.receive_buffer.append(data, len(data))
            if len(data) > _MAX_DEFERRED_BYTES:
                self.receive_buffer.pause_reading()

    def receive_disconnect(self, packet: DisconnectPacket) -> None:
        if packet.session_expiry_seconds and not self.connect.session_expiry_seconds:
            raise PacketError("SESSION_EXPIRY_INTERVAL must be 0, as it was in CONNECT", Reason.PROTOCOL_ERROR)
        self._disconnect_packet = packet
        self.close(Reason.SUCCESS, "")

    def receive_acks(self, packets: list[AckPacket]) -> None:
        if self.outbound and self.session and self.session.link is self:
            self.outbound.receive_acks(packets)

    # Closing

    def close(self, reason: Reason, message: str, *, keep_input: bool = False) -> None:
        """Close after the replies to the packets that a batch has taken, or with `keep_input` to all received."""
        if not keep_input:
            self.receive_buffer.discard_messages()
        if self.session or not keep_input:
            self._partial_packet = bytearray()
        self._is_receiving = False
        if not self.close_error:
            self.close_error = PacketError(message, reason)
            if self.session:
                self._host.schedule_disconnect(self)

    def evict(self, reason: Reason, message: str) -> None:
        """Close at once, and deliver nothing more."""
        self.close(reason, message)
        self.finish_closing()

    def finish_closing(self) -> None:
        assert self.close_error
        reason, message = self.close_error.reason, str(self.close_error)
        if self.session and self.session.link is self:
            self.session.link = None
        for queue in self.list_local_queues():
            queue.clear()
        encode = encoder.encode_disconnect if self.session else encoder.encode_connect_error
        packet = encode(self.version, reason, message) if reason else b""
        if len(packet) > (self.connect.max_packet_bytes or len(packet)):
            packet = encode(self.version, reason, "")
        self.send_buffer.finish(packet)
        self.send_buffer.close_when_flushed(linger=True)

    def list_local_queues(self) -> list[MessageQueue]:
        """Return the queues that count towards `MqttState.local_budget`."""
        if not self.session or not self.outbound:
            return []
        return [self.outbound.backlog] if self.session.data.is_durable else [self.outbound.backlog, self.session.queue]

    def flush(self) -> None:
        if self.outbound and self.session and self.session.link is self:
            self.outbound.flush()

    # Called by the state machine

    def send_connack(self, session: Session, *, is_present: bool) -> None:
        self.session, self.session_id, host = session, session.id, self._host
        self.outbound = OutboundStream(
            session, self.connect, self.send_buffer, host.state.local_budget, host.clock, self._commit_acks, self.flush
        )
        assigned_id = None if self.connect.client_id else self.client_id
        connack = encoder.encode_connack(self.version, session_present=is_present, assigned_client_id=assigned_id)
        self.send_buffer.write(connack)
        early_input = bytes(self._partial_packet or b"")
        self._partial_packet = None if self._is_receiving else bytearray()
        self.receive_buffer.resume_reading()
        if early_input:
            self.receive_buffer.append(early_input, len(early_input))
        if self.close_error:
            host.schedule_disconnect(self)
        else:
            self.outbound.flush()

    def send_suback(self, packet_id: int, codes: list[int]) -> None:
        self.send_buffer.write(encoder.encode_suback(self.version, packet_id, codes))

    def send_unsuback(self, packet_id: int, codes: list[int]) -> None:
        self.send_buffer.write(encoder.encode_unsuback(self.version, packet_id, codes))

    def send_pubrels(self, numbers: list[int]) -> None:
        assert self.outbound
        self.outbound.send_pubrels(numbers)

    def send_pubcomps(self, reasons: list[tuple[int, Reason]]) -> None:
        packets = [encoder.encode_ack(self.version, PacketType.PUBCOMP, *reason) for reason in reasons]
        self.send_buffer.write(b"".join(packets))

    def send_deliveries(self, group: DeliveryGroup) -> None:
        assert self.outbound
        self.outbound.send_deliveries(group)

    def _commit_acks(self, received_numbers: list[int], completed_numbers: list[int]) -> None:
        self._host.submit_event(events.Acknowledge(self.id, received_numbers, completed_numbers))

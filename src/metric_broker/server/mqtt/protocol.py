"""The socket of an MQTT client: the CONNECT handshake, keep-alive and flow control."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol, cast

from metric_broker.model import limits
from metric_broker.model.claims import Principal
from metric_broker.model.errors import CloseCode
from metric_broker.server.mqtt.connection import ConnectionHost, MqttConnection
from metric_broker.server.transport.registry import ConnectionRegistry
from metric_broker.server.transport.send_buffer import SendBuffer
from metric_broker.wire.mqtt import decoder, encoder
from metric_broker.wire.mqtt.codes import VERSION_3_1_1, PacketError, Reason
from metric_broker.wire.mqtt.decoder import ConnectPacket

_CLOSE_TIMEOUT_SECONDS = 10
_KEEP_ALIVE_FACTOR = 1.5


class DomainEndpoint(ConnectionHost, Protocol):
    def add_connection(self, connection: MqttConnection) -> None: ...


type Authenticate = Callable[[ConnectPacket], Awaitable[tuple[Principal, DomainEndpoint]]]
"""Raises `PacketError` with the reason for the CONNACK."""


class MqttProtocol(asyncio.Protocol):
    __slots__ = (
        *("_registry", "_authenticate", "_create_send_buffer", "_transport", "_connection", "_receive_data"),
        *("_handshake_data", "_handshake", "_idle_seconds", "_closing_seconds", "_is_open", "send_buffer"),
    )

    def __init__(
        self, registry: ConnectionRegistry, authenticate: Authenticate, buffer_type: type[SendBuffer] = SendBuffer
    ) -> None:
        self._registry, self._authenticate, self._create_send_buffer = registry, authenticate, buffer_type
        self._connection: MqttConnection | None = None
        self._receive_data: Callable[[bytes], None] = self._receive_handshake
        self._handshake_data = bytearray()
        self._handshake: asyncio.Task[None] | None = None
        self._idle_seconds = self._closing_seconds = 0
        self._is_open = True

    @property
    def closing(self) -> bool:
        return not self._is_open or bool(self._connection and self._connection.close_error)

    # Called by the event loop

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.send_buffer = self._create_send_buffer(self._transport, self._registry.send_budget, self._evict_slow)
        self._registry.add(self, None)

    def data_received(self, data: bytes) -> None:
        self._idle_seconds = 0
        self._receive_data(data)

    def pause_writing(self) -> None:
        self.send_buffer.pause()

    def resume_writing(self) -> None:
        self._closing_seconds = 0
        self.send_buffer.resume()
        if self._connection:
            self._connection.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_open = False
        self.send_buffer.discard()
        self._registry.remove(self)
        if self._connection:
            self._connection.close(Reason.SUCCESS, "", keep_input=True)

    # Called by the registry

    def close(self, code: CloseCode, reason: str) -> None:
        if not self._connection:
            self._reject(b"")
        elif code == CloseCode.STOPPING:
            self._connection.close(Reason.SERVER_SHUTTING_DOWN, reason, keep_input=True)
        else:
            self._connection.evict(Reason.NOT_AUTHORIZED, reason)

    def tick(self) -> None:
        connection = self._connection
        if self.closing or not connection:
            # Until a CONNECT has been accepted, input doesn't extend the timeout.
            self._closing_seconds += 1
            if self._closing_seconds > (_CLOSE_TIMEOUT_SECONDS if connection else limits.HANDSHAKE_SECONDS):
                self._transport.abort()
            return
        self._idle_seconds += not connection.receive_buffer.is_paused
        keep_alive_seconds = connection.connect.keep_alive_seconds
        if keep_alive_seconds and self._idle_seconds - 1 >= _KEEP_ALIVE_FACTOR * keep_alive_seconds:
            connection.close(Reason.KEEP_ALIVE_TIMEOUT, f"No packet within 1.5 × keep_alive ({keep_alive_seconds} s)")

    # The handshake

    def _receive_handshake(self, data: bytes) -> None:
        if not self._is_open or not data:
            return
        self._handshake_data += data
        if self._handshake:
            return
        version = VERSION_3_1_1
        try:
            if span := decoder.find_connect_body(self._handshake_data):
                body = bytes(self._handshake_data[span])
                del self._handshake_data[: span.stop]
                version = decoder.decode_version(body)
                self._handshake = asyncio.create_task(self._accept(decoder.decode_connect(body)))
                self._transport.pause_reading()
        except PacketError as error:
            self._reject(encoder.encode_connect_error(version, error.reason, str(error)))

    async def _accept(self, connect: ConnectPacket) -> None:
        try:
            principal, domain = await self._authenticate(connect)
        except PacketError as error:
            self._reject(encoder.encode_connect_error(connect.version, error.reason, str(error)))
            return
        if not self._is_open:
            return
        # The connection pauses reading itself, and resumes it with the CONNACK.
        self._transport.resume_reading()
        self._connection = connection = MqttConnection(domain, principal, connect, self._transport, self.send_buffer)
        self._receive_data, self._closing_seconds = connection.receive_data, 0
        connection.receive_data(bytes(self._handshake_data))
        self._handshake_data.clear()
        self._registry.add(self, principal)
        if connection.close_error:
            connection.finish_closing()
        else:
            domain.add_connection(connection)

    def _reject(self, last_packet: bytes) -> None:
        self._is_open = False
        self.send_buffer.finish(last_packet)
        self.send_buffer.close_when_flushed(linger=True)

    def _evict_slow(self, reason: str) -> None:
        self._registry.slow_close_count += 1
        if self._connection:
            self._connection.evict(Reason.QUOTA_EXCEEDED, reason)
        else:
            self._reject(b"")

"""The TCP or TLS port of MQTT."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable

from metric_broker.model import limits
from metric_broker.server.mqtt.protocol import MqttProtocol
from metric_broker.server.mqtt.service import MqttService
from metric_broker.server.transport.registry import ConnectionRegistry

log = logging.getLogger(__name__)


class _RejectingProtocol(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


async def start_listener(
    listener: socket.socket,
    service: MqttService,
    registry: ConnectionRegistry,
    *,
    tls: ssl.SSLContext | None,
    backlog: int,
    has_capacity: Callable[[], bool],
) -> asyncio.Server:
    def create_protocol() -> asyncio.Protocol:
        return MqttProtocol(registry, service.authenticate) if has_capacity() else _RejectingProtocol()

    log.info("Listening for MQTT%s on port %d", " over TLS" if tls else "", listener.getsockname()[1])
    handshake_timeout = limits.HANDSHAKE_SECONDS if tls else None
    return await asyncio.get_running_loop().create_server(
        create_protocol, sock=listener, backlog=backlog, ssl=tls, ssl_handshake_timeout=handshake_timeout
    )

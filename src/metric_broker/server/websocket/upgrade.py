"""Hands an upgraded socket from uvicorn to picows, which moves small messages three times as fast as uvicorn's own.

This rests on two things that neither library promises: the calls that uvicorn makes on a `ws=` class, and picows's
protocol class, which it doesn't export. Both are pinned, and every WebSocket test covers them.
"""

import asyncio
import http.client
import io
import logging
import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qs

from picows import WSAutoPingStrategy, WSListener, WSUpgradeResponse, WSUpgradeResponseWithListener
from picows.picows import WSProtocol  # type: ignore[attr-defined]

from metric_broker.broker.broker import Broker
from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, BrokerError, ForbiddenError, NotFoundError
from metric_broker.server.http.credentials import parse_authorization
from metric_broker.server.http.errors import build_error_response
from metric_broker.server.websocket.batch import WebSocketAcceptor
from metric_broker.server.websocket.encodings import ENCODINGS

_PATH = re.compile(rf"/api/([^/]+)/metric/connect/({'|'.join(ENCODINGS)})")
_MQTT_PATH = "/mqtt"
_READ_BYTES = 64 * 1024
# picows drops the connection at a frame over its limit, and with it the frame before. Below this, we close in order.
_FRAME_BYTES = 4 * limits.MESSAGE_BYTES


class _ExceptionsOnlyLogger(logging.LoggerAdapter[logging.Logger]):
    """picows would also log requests, and so credentials, and every invalid frame."""

    def isEnabledFor(self, level: int) -> bool:
        return False

    def exception(self, msg: object, *args: object, **kwargs: Any) -> None:
        self.logger.exception(msg, *args, **kwargs)


_picows_log = _ExceptionsOnlyLogger(logging.getLogger("picows"))


class _BoundedReadProtocol(WSProtocol):  # type: ignore[misc]
    def get_buffer(self, size_hint: int) -> memoryview:
        # picows doubles its buffer whenever a read fills it, so a fast sender would grow it to many megabytes.
        buffer: memoryview = WSProtocol.get_buffer(self, size_hint)
        return buffer[:_READ_BYTES]


class UpgradeProtocol(asyncio.Protocol):
    """Holds the socket while its credential is checked."""

    def __init__(
        self,
        broker: Broker,
        acceptor: WebSocketAcceptor,
        accept_mqtt: Callable[[asyncio.Transport], WSListener],
        **_from_uvicorn: Any,
    ) -> None:
        self._broker, self._acceptor, self._accept_mqtt = broker, acceptor, accept_mqtt

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: Any = transport

    def data_received(self, request: bytes) -> None:
        self._transport.pause_reading()
        self._task = asyncio.create_task(self._transfer_socket(request))

    async def _transfer_socket(self, request: bytes) -> None:
        try:
            outcome = await self._accept_connection(request)
        except BrokerError as error:
            outcome = _build_rejection(error)
        if self._transport.is_closing():
            return
        frames = _BoundedReadProtocol(
            host_port=None,
            ws_path=None,
            is_client_side=False,
            ws_listener_factory=lambda _: outcome,
            logger=_picows_log,
            disconnect_on_exception=True,
            websocket_handshake_timeout=limits.HANDSHAKE_SECONDS,
            enable_auto_ping=False,
            auto_ping_idle_timeout=None,
            auto_ping_reply_timeout=None,
            auto_ping_strategy=WSAutoPingStrategy.PING_WHEN_IDLE,
            enable_auto_pong=False,
            max_frame_size=_FRAME_BYTES,
            extra_headers=None,
            read_buffer_init_size=2 * len(request),
        )
        self._transport.set_protocol(frames)
        frames.connection_made(self._transport)
        frames.get_buffer(-1)[: len(request)] = request
        frames.buffer_updated(len(request))
        if not self._transport.is_closing():
            self._transport.resume_reading()

    async def _accept_connection(self, request: bytes) -> WSListener | WSUpgradeResponseWithListener:
        lines = io.BytesIO(request)
        path, _, query = lines.readline().split()[1].decode("latin-1").partition("?")
        try:
            headers = http.client.parse_headers(lines)
        except http.client.HTTPException as error:
            raise BadRequestError(f"The request's headers can't be read: {error}") from None
        if path == _MQTT_PATH:
            # The credential follows in CONNECT.
            is_offered = "mqtt" in re.split(r"[\s,]+", ",".join(headers.get_all("sec-websocket-protocol", [])))
            response = WSUpgradeResponse.create_101_response({"Sec-WebSocket-Protocol": "mqtt"} if is_offered else None)
            return WSUpgradeResponseWithListener(response, self._accept_mqtt(self._transport))
        if not (match := _PATH.fullmatch(path)):
            raise NotFoundError("The WebSockets are at /api/{domain}/metric/connect/bytes, …/json and /mqtt")
        secret = parse_qs(query).get("token", [""])[0] or parse_authorization(headers.get("authorization"))
        principal = await self._broker.authenticate(match[1], secret)
        if not principal.permissions.claims:
            raise ForbiddenError("This credential has no claim")
        if self._transport.is_closing():
            raise BadRequestError("The connection has closed")
        return self._acceptor.accept(principal, ENCODINGS[match[2]], self._transport)


def _build_rejection(error: BrokerError) -> WSUpgradeResponseWithListener:
    response = build_error_response(error)
    headers = {**response.headers, "Access-Control-Allow-Origin": "*"}
    del headers["content-length"]  # picows adds it
    rejection = WSUpgradeResponse.create_error_response(HTTPStatus(error.status), bytes(response.body), headers)
    return WSUpgradeResponseWithListener(rejection, None)

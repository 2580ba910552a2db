"""MQTT over WebSocket: binary frames carry the same byte stream as TCP does."""

import asyncio
from collections.abc import Callable

from picows import WSFrame, WSListener, WSMsgType, WSTransport

from metric_broker.model.errors import CloseCode
from metric_broker.server.mqtt.protocol import Authenticate, MqttProtocol
from metric_broker.server.transport.registry import ConnectionRegistry
from metric_broker.server.transport.send_buffer import NO_DESCRIPTOR, SendBudget, SendBuffer
from metric_broker.server.websocket.frames import encode_close_frame, encode_frame, select_reply_code

_NORMAL_CLOSURE = 1000


class _FramedSendBuffer(SendBuffer):
    def __init__(self, transport: asyncio.Transport, budget: SendBudget, on_overflow: Callable[[str], None]) -> None:
        super().__init__(transport, budget, on_overflow)
        self._select_write_method()

    def finish(self, last_data: bytes, close_code: int = _NORMAL_CLOSURE) -> None:
        last_frame = encode_frame(WSMsgType.BINARY, last_data) if last_data else b""
        super().finish(last_frame + encode_close_frame(close_code, ""))

    def _select_write_method(self) -> None:
        super()._select_write_method()
        self.write_frame, self.write = self.write, self._write_binary_frame
        self.descriptor = NO_DESCRIPTOR

    def _write_binary_frame(self, data: bytes) -> None:
        self.write_frame(encode_frame(WSMsgType.BINARY, data))


class MqttWebSocket(WSListener):
    def __init__(self, registry: ConnectionRegistry, authenticate: Authenticate, transport: asyncio.Transport) -> None:
        self._protocol, self._transport = MqttProtocol(registry, authenticate, _FramedSendBuffer), transport
        self._is_closed = False

    def on_ws_connected(self, transport: WSTransport) -> None:
        self._protocol.connection_made(self._transport)
        assert isinstance(self._protocol.send_buffer, _FramedSendBuffer)
        self._send_buffer = self._protocol.send_buffer

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        if self._is_closed:
            return
        if frame.rsv1 or frame.rsv2 or frame.rsv3:
            self._close(CloseCode.PROTOCOL)
        elif frame.msg_type in (WSMsgType.BINARY, WSMsgType.CONTINUATION):
            self._protocol.data_received(frame.get_payload_as_bytes())
        elif frame.msg_type == WSMsgType.PING:
            self._send_buffer.write_frame(encode_frame(WSMsgType.PONG, frame.get_payload_as_bytes()))
        elif frame.msg_type == WSMsgType.CLOSE:
            self._close(select_reply_code(frame))
        elif frame.msg_type == WSMsgType.TEXT:
            self._close(CloseCode.WRONG_FRAME_TYPE)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    def on_ws_disconnected(self, transport: WSTransport) -> None:
        self._protocol.connection_lost(None)

    def _close(self, code: int) -> None:
        self._is_closed = True
        self._send_buffer.finish(b"", code)
        self._send_buffer.close_when_flushed()

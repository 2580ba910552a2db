"""One WebSocket connection: the parts of RFC 6455 that picows leaves to the application, and the order of closing."""

import asyncio

from picows import WSFrame, WSListener, WSMsgType, WSTransport

from metric_broker.broker.delivery.subscriber import Subscriber
from metric_broker.model import limits
from metric_broker.model.claims import Principal
from metric_broker.model.errors import CloseCode
from metric_broker.server.transport.batcher import MessageBatcher, ReceiveBuffer
from metric_broker.server.transport.registry import ConnectionRegistry
from metric_broker.server.websocket.encodings import Encoding
from metric_broker.server.websocket.frames import encode_close_frame, encode_frame, select_reply_code
from metric_broker.server.websocket.sink import WebSocketSink

_PING_AFTER_SECONDS = 30
_IDLE_TIMEOUT_SECONDS = 60
_CLOSE_HANDSHAKE_SECONDS = 2
_MAX_MESSAGE_BYTES = limits.MESSAGE_BYTES


class WebSocketConnection(WSListener):
    # With thousands of connections, each message finds its own outside the CPU cache: slots keep the object small.
    __slots__ = (
        *(
            "principal",
            "sink",
            "subscriber",
            "open_batch_count",
            "closing",
            "_registry",
            "_receive_buffer",
            "_transport",
        ),
        *("_frame_type", "_is_json", "_estimate_cost", "_fragments", "_idle_seconds", "_has_received_close"),
        "_has_sent_close",
    )

    def __init__(
        self,
        registry: ConnectionRegistry,
        principal: Principal,
        encoding: Encoding,
        batcher: MessageBatcher[WebSocketConnection],
        transport: asyncio.Transport,
    ) -> None:
        self.principal = principal
        self.sink = WebSocketSink(transport, registry.send_budget, self._close_evicted, encoding)
        self.subscriber: Subscriber | None = Subscriber(self.sink)
        self.open_batch_count = 0
        """The number of batches that hold messages of this connection and have not replied yet."""
        self.closing: tuple[int, str] | None = None
        """Once set, no more messages are accepted. The close frame follows the replies to those that were."""
        self._registry, self._transport = registry, transport
        self._receive_buffer = ReceiveBuffer(self, batcher, transport)
        self._frame_type, self._is_json = encoding.frame_type, encoding.is_json
        self._estimate_cost = encoding.estimate_cost
        self._fragments: bytearray | None = None
        self._idle_seconds = 0
        self._has_received_close = self._has_sent_close = False

    # Called by picows

    def on_ws_connected(self, transport: WSTransport) -> None:
        self._registry.add(self, self.principal)

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        if (
            frame.msg_type == self._frame_type
            and frame.fin
            and self._fragments is None
            and not (self.closing or frame.rsv1 or frame.rsv2 or frame.rsv3)
        ):
            message = frame.get_payload_as_bytes()
        elif (reassembled := self._handle_other_frame(frame)) is None:
            return
        else:
            message = reassembled
        if len(message) > _MAX_MESSAGE_BYTES:
            self.close(CloseCode.TOO_BIG, f"The message is too large: message_bytes={_MAX_MESSAGE_BYTES}")
        elif self._is_json and not (message.isascii() or _is_utf8(message)):
            self.close(CloseCode.MALFORMED, "A text message must be valid UTF-8")
        elif self._receive_buffer.append(message, self._estimate_cost(message)):
            self._idle_seconds = 0
            self.open_batch_count += 1

    def _handle_other_frame(self, frame: WSFrame) -> bytes | None:
        """Return a message if `frame` completes one."""
        frame_type = frame.msg_type
        if frame_type == WSMsgType.CLOSE:
            self._has_received_close = True
            self.close(select_reply_code(frame), "")
            self._finish_closing()
        if self.closing:
            return None
        self._idle_seconds = 0
        if frame.rsv1 or frame.rsv2 or frame.rsv3:
            self.close(CloseCode.PROTOCOL, "A reserved bit is set")
        elif frame_type == WSMsgType.PING:
            self.sink.write(encode_frame(WSMsgType.PONG, frame.get_payload_as_bytes()))
        elif frame_type == WSMsgType.PONG:
            pass
        elif (frame_type == WSMsgType.CONTINUATION) != (self._fragments is not None):
            self.close(CloseCode.PROTOCOL, "The fragments of a message are out of order")
        elif frame_type not in (WSMsgType.CONTINUATION, self._frame_type):
            expected_type = "text" if self._is_json else "binary"
            self.close(CloseCode.WRONG_FRAME_TYPE, f"This endpoint accepts only {expected_type} frames")
        else:
            self._fragments = fragments = self._fragments or bytearray()
            fragments += frame.get_payload_as_memoryview()
            if frame.fin or len(fragments) > _MAX_MESSAGE_BYTES:
                self._fragments = None
                return bytes(fragments)
        return None

    def pause_writing(self) -> None:
        self.sink.pause()

    def resume_writing(self) -> None:
        self._idle_seconds = 0  # a peer that reads is alive, though a ping may be far back in its queue
        self.sink.resume()

    def on_ws_disconnected(self, transport: WSTransport) -> None:
        self.sink.discard()
        self._remove_subscriber()
        self._registry.remove(self)

    # Called by batches and the registry

    def close(self, code: int, reason: str, *, override: bool = False) -> None:
        """`override` is for an error that decoding finds late, in a message that preceded any other cause."""
        if override or not self.closing:
            self.closing = (code, reason)
            self._finish_closing()

    def finish_closing_soon(self) -> None:
        """Deferred, so that the deliveries of the commit that has just replied are written first."""
        asyncio.get_running_loop().call_soon(self._finish_closing)

    def abandon(self) -> None:
        self._receive_buffer.discard_messages()  # the client would mistake their replies for the missing ones
        self._send_close(CloseCode.OUTCOME_UNKNOWN, "Whether the last messages were stored is unknown")

    def tick(self) -> None:
        self._idle_seconds += not self._receive_buffer.is_paused
        # A slow peer may need a long time to read as far as its close frame.
        awaits_close_reply = self._has_sent_close and self.closing and self.closing[0] != CloseCode.TOO_SLOW
        if self._idle_seconds > _IDLE_TIMEOUT_SECONDS + 1:
            self._transport.abort()
        elif awaits_close_reply and self._idle_seconds >= _CLOSE_HANDSHAKE_SECONDS:
            self.sink.close_when_flushed()
        elif self._idle_seconds == _PING_AFTER_SECONDS + 1:
            self.sink.write(encode_frame(WSMsgType.PING, b""))

    def _close_evicted(self, reason: str) -> None:
        self._registry.slow_close_count += 1
        self._send_close(CloseCode.TOO_SLOW, f"{reason}; reconnect and resume")

    def _finish_closing(self) -> None:
        if self.closing and not self.open_batch_count:
            self._send_close(*self.closing)
        if self._has_sent_close and self._has_received_close:
            self.sink.close_when_flushed()

    def _send_close(self, code: int, reason: str) -> None:
        if not self._has_sent_close:
            self.closing, self._has_sent_close, self._idle_seconds = (code, reason), True, 0
            self.sink.finish(encode_close_frame(code, reason))
            # Deferred, because this may be running inside a delivery.
            asyncio.get_running_loop().call_soon(self._remove_subscriber)

    def _remove_subscriber(self) -> None:
        if self.subscriber:
            self._registry.broker.get_subscription_registry(self.principal.domain).remove_subscriber(self.subscriber)
            self.subscriber = None


def _is_utf8(message: bytes) -> bool:
    try:
        message.decode()
    except UnicodeDecodeError:
        return False
    return True

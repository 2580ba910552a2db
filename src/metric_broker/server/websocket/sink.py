"""The send buffer of a WebSocket connection, as the broker's `DeliverySink`."""

import asyncio
from collections.abc import Callable

from metric_broker.model.ops import ServerOp
from metric_broker.server.transport import bulk_send
from metric_broker.server.transport.send_buffer import SendBudget, SendBuffer
from metric_broker.server.websocket.encodings import Encoding
from metric_broker.server.websocket.frames import encode_frame


class WebSocketSink(SendBuffer):
    __slots__ = ("_encoding", "_resumed", "encoder")
    broadcast = staticmethod(bulk_send.broadcast)

    def __init__(
        self, transport: asyncio.Transport, budget: SendBudget, on_overflow: Callable[[str], None], encoding: Encoding
    ) -> None:
        super().__init__(transport, budget, on_overflow)
        self.encoder, self._encoding = encoding.encoder, encoding
        self._resumed = asyncio.Event()

    def send_seqs(self) -> None:
        self.encoder = self._encoding.encoder_with_seq

    def notify(self, op: ServerOp, **seqs: int) -> None:
        self.write(encode_frame(self._encoding.frame_type, self._encoding.encode_cursor_op(op, seqs)))

    async def wait_drained(self) -> None:
        while self.is_backlogged:
            self._resumed.clear()
            await self._resumed.wait()

    def resume(self) -> None:
        super().resume()
        self._resumed.set()

"""Decodes the messages of many WebSocket connections for one commit, and replies to them after it."""

import asyncio

import numpy as np

from metric_broker.kernels.decorators import Ints, kernel
from metric_broker.model.batch import Ops
from metric_broker.model.claims import Principal
from metric_broker.model.errors import CloseCode
from metric_broker.server.transport.batcher import MessageBatcher, PendingMessages
from metric_broker.server.transport.bulk_send import write_rows
from metric_broker.server.transport.registry import ConnectionRegistry
from metric_broker.server.websocket.connection import WebSocketConnection
from metric_broker.server.websocket.encodings import Encoding
from metric_broker.wire.frames import pack_frames


class WebSocketAcceptor:
    """Creates connections. Those of one Domain and encoding share a batcher."""

    def __init__(self, registry: ConnectionRegistry) -> None:
        self._registry = registry
        self._batchers: dict[tuple[str, Encoding], MessageBatcher[WebSocketConnection]] = {}

    def accept(self, principal: Principal, encoding: Encoding, transport: asyncio.Transport) -> WebSocketConnection:
        batcher = self._batchers.get((principal.domain, encoding)) or self._add_batcher(principal.domain, encoding)
        return WebSocketConnection(self._registry, principal, encoding, batcher, transport)

    def _add_batcher(self, domain: str, encoding: Encoding) -> MessageBatcher[WebSocketConnection]:
        def request_commit() -> None:
            self._registry.broker.submit_batch(domain, lambda: WebSocketBatch(encoding, batcher.take_batch()))

        batcher = self._batchers[domain, encoding] = MessageBatcher(request_commit)
        return batcher


class WebSocketBatch:
    def __init__(self, encoding: Encoding, pending: PendingMessages[WebSocketConnection]) -> None:
        self._encoding, self.senders = encoding, pending.connections
        self.sender_of_message = np.arange(len(self.senders))
        if len(pending.messages) != len(self.senders) or 0 in pending.message_counts:
            self.sender_of_message = self.sender_of_message.repeat(pending.message_counts)
        self.ops, self._source_text, close_reasons = encoding.decode(pending.messages)
        if close_reasons:
            self._truncate_at_malformed(close_reasons)

    def _truncate_at_malformed(self, close_reasons: dict[int, tuple[CloseCode, str]]) -> None:
        """A connection gets replies to the messages before its first malformed one. Later ones take no effect."""
        first_malformed = np.full(len(self.senders), len(self.sender_of_message))
        for message in sorted(close_reasons, reverse=True):
            first_malformed[self.sender_of_message[message]] = message
        messages = self.ops["message"]
        self.ops = self.ops[messages < first_malformed[self.sender_of_message[messages]]]
        for sender, message in zip(self.senders, first_malformed.tolist(), strict=True):
            if message in close_reasons:
                sender.close(*close_reasons[message], override=True)

    def send_replies(self) -> None:
        ops = self.ops
        rows, messages, bounds = (
            np.empty(len(ops), np.int64),
            np.empty(len(ops), np.int64),
            np.zeros(len(self.senders) + 1, np.int64),
        )
        if count := _select_replies(ops, self.sender_of_message, rows, messages, bounds):
            replies = self._encoding.encode_replies(
                ops if count == len(ops) else ops.take(rows[:count]), self._source_text
            )
            frames = pack_frames(replies, messages, np.arange(count), bounds, is_json=self._encoding.is_json)
            write_rows([sender.sink for sender in self.senders], frames)
        for sender in self.senders:
            sender.open_batch_count -= 1
            if sender.closing:
                sender.finish_closing_soon()

    def abandon(self) -> None:
        for sender in self.senders:
            sender.abandon()


@kernel
def _select_replies(ops: Ops, sender_of_message: Ints, rows: Ints, messages: Ints, bounds: Ints) -> int:
    """List the ops that get a reply, and their messages. Return their count; sender s has those from `bounds[s]`."""
    count = 0
    for row in range(len(ops)):
        op = ops[row]
        if op["ack"] or op["error"]:
            rows[count], messages[count], count = row, op["message"], count + 1
            bounds[sender_of_message[op["message"]] + 1] += 1
    for sender in range(1, len(bounds)):
        bounds[sender] += bounds[sender - 1]
    return count

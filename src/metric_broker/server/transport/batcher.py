"""Collects what many connections receive until the next commit takes it as one batch."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from metric_broker.model.limits import MIB

MAX_BATCH_BYTES = MIB
"""While more than this is pending, a connection that adds to it is not read until its messages have been taken."""
MESSAGE_OVERHEAD_BYTES = 32
"""What a message counts for beyond its own size."""


class PendingMessages[Connection](NamedTuple):
    connections: list[Connection]
    message_counts: list[int]
    messages: list[bytes]
    """Connection by connection, each in the order received."""


class MessageBatcher[Connection]:
    def __init__(self, request_commit: Callable[[], None]) -> None:
        """`request_commit` is called whenever a further call of `take_batch` is needed."""
        self.pending_bytes = 0
        self.request_commit = request_commit
        self.ready_buffers: deque[ReceiveBuffer[Connection]] = deque()

    def take_batch(self) -> PendingMessages[Connection]:
        connections, message_counts, messages, batch_bytes = [], [], [], 0
        ready_buffers = self.ready_buffers
        while ready_buffers and batch_bytes < MAX_BATCH_BYTES:
            buffer = ready_buffers.popleft()
            connections.append(buffer.connection)
            if buffer.message_list is None:
                message_counts.append(1)
                messages.append(buffer.only_message)
            else:
                message_counts.append(len(buffer.message_list))
                messages += buffer.message_list
            batch_bytes += buffer.pending_bytes
            buffer.only_message, buffer.message_list, buffer.pending_bytes = b"", None, 0
            if buffer.is_paused:
                buffer.resume_reading()
        self.pending_bytes -= batch_bytes
        if ready_buffers:
            self.request_commit()
        return PendingMessages(connections, message_counts, messages)


class ReceiveBuffer[Connection]:
    """The messages of one connection that no batch has taken yet."""

    __slots__ = ("_batcher", "_transport", "connection", "is_paused", "message_list", "only_message", "pending_bytes")

    def __init__(
        self, connection: Connection, batcher: MessageBatcher[Connection], transport: asyncio.Transport
    ) -> None:
        self.connection, self._batcher, self._transport = connection, batcher, transport
        self.only_message = b""
        self.message_list: list[bytes] | None = None
        """If set, it replaces `only_message`. With many connections, a list for each costs two more cache misses."""
        self.pending_bytes = 0
        self.is_paused = False

    def append(self, message: bytes, size: int) -> bool:
        """Return whether `message` is this connection's first in its batch. `size` estimates its memory use."""
        batcher, is_first = self._batcher, not self.pending_bytes
        if is_first:
            if not batcher.ready_buffers:
                batcher.request_commit()
            batcher.ready_buffers.append(self)
            self.only_message = message
        elif self.message_list is None:
            self.message_list = [self.only_message, message]
        else:
            self.message_list.append(message)
        size += MESSAGE_OVERHEAD_BYTES
        self.pending_bytes += size
        batcher.pending_bytes += size
        if batcher.pending_bytes > MAX_BATCH_BYTES:
            self.pause_reading()
        return is_first

    def discard_messages(self) -> None:
        if self.pending_bytes:
            self.message_list = []

    def pause_reading(self) -> None:
        """The next batch that takes this buffer's messages resumes it."""
        if not self.is_paused and not self._transport.is_closing():
            self.is_paused = True
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        self.is_paused = False
        if not self._transport.is_closing():
            self._transport.resume_reading()

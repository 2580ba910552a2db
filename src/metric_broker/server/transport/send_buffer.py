"""The sending half of a connection, with the limits on what its peer may leave unread."""

import asyncio
from collections import deque
from collections.abc import Callable

from metric_broker.model import limits

NO_DESCRIPTOR = -1
_TLS_HIGH_WATER_BYTES = 256 * 1024
"""What the transport holds can't be discarded, so beyond this much the rest is queued here, where it can."""
_WRITE_OVERHEAD_BYTES = 64
"""The memory of a queued write beyond its data, which matters for a flood of tiny ones."""


class SendBudget:
    """The unread bytes of all connections together."""

    def __init__(self) -> None:
        self.backlogged_buffers: set[SendBuffer] = set()
        self.unread_bytes = 0

    def enforce_limit(self) -> None:
        while self.unread_bytes > limits.UNREAD_BYTES_IN_TOTAL:
            max(self.backlogged_buffers, key=lambda buffer: buffer.unread_bytes).release_memory()


class SendBuffer:
    __slots__ = (
        *("write", "is_backlogged", "unread_bytes", "_transport", "_budget", "_on_overflow", "_queue"),
        *("_transport_bytes", "_is_finished", "_on_flushed", "descriptor", "_socket_descriptor"),
    )

    def __init__(self, transport: asyncio.Transport, budget: SendBudget, on_overflow: Callable[[str], None]) -> None:
        """`on_overflow` gets the reason for an eviction, and must call `finish`."""
        self._transport, self._budget, self._on_overflow = transport, budget, on_overflow
        self._queue: deque[bytes] = deque()
        self.unread_bytes = 0
        self._transport_bytes = 0
        """The part of `unread_bytes` that the transport holds."""
        self._is_finished = self.is_backlogged = False
        self._on_flushed: Callable[[], None] | None = None
        self.write: Callable[[bytes], None] = transport.write
        """Takes complete frames or packets. While the peer keeps up it is the transport's own method."""
        is_plain = transport.get_extra_info("sslcontext") is None and not transport.get_write_buffer_size()
        self._socket_descriptor: int = transport.get_extra_info("socket").fileno() if is_plain else NO_DESCRIPTOR
        self.descriptor = self._socket_descriptor
        """The socket, while a write may bypass the transport because that holds nothing and encrypts nothing."""
        # With a limit of 0, `pause` and `resume` tell exactly when the transport holds something.
        transport.set_write_buffer_limits(0 if is_plain else _TLS_HIGH_WATER_BYTES)

    def pause(self) -> None:
        """Call from the protocol's `pause_writing`."""
        self.is_backlogged = True
        self._budget.backlogged_buffers.add(self)
        self._select_write_method()
        self._set_transport_bytes(self._transport.get_write_buffer_size())
        self._budget.enforce_limit()

    def resume(self) -> None:
        """Call from the protocol's `resume_writing`."""
        self.is_backlogged = False
        self._set_transport_bytes(0)
        while self._queue and not self.is_backlogged:
            data = self._queue.popleft()
            self._add_unread_bytes(-len(data) - _WRITE_OVERHEAD_BYTES)
            self._transport.write(data)
        if not self.is_backlogged:
            self._budget.backlogged_buffers.discard(self)
            self._select_write_method()
            if self._on_flushed:
                self._on_flushed()

    def finish(self, last_data: bytes) -> None:
        """Write `last_data`, and ignore all later writes."""
        if not self._is_finished:
            self._is_finished = True
            self._select_write_method()
            if self.is_backlogged:
                self._queue.append(last_data)
                self._add_unread_bytes(len(last_data) + _WRITE_OVERHEAD_BYTES)
            else:
                self._transport.write(last_data)

    def close_when_flushed(self, *, linger: bool = False) -> None:
        """With `linger`, only the sending direction is closed, and the caller must time out a peer that stays.

        Input that arrives after a full close resets the connection, and the peer loses what it has not yet read.
        """
        self._on_flushed = self._half_close if linger else self._transport.close
        if not self._queue:
            self._on_flushed()

    def _half_close(self) -> None:
        transport, self._on_flushed = self._transport, None
        if transport.is_closing():
            return
        if transport.can_write_eof():
            transport.resume_reading()
            transport.write_eof()
        else:
            transport.close()

    def discard(self) -> None:
        """Call when the socket has closed."""
        self._clear_queue()
        self._set_transport_bytes(0)
        self._is_finished = True
        self._select_write_method()
        self._budget.backlogged_buffers.discard(self)

    def evict(self, reason: str) -> None:
        if not self._is_finished:
            self._clear_queue()
            self._on_overflow(reason)

    def release_memory(self) -> None:
        """Evict the connection. If it was evicted before, abort it, which frees what the transport holds."""
        if self._is_finished:
            self._transport.abort()
            self.discard()
        else:
            self.evict(f"Most unread bytes of all connections: unread_bytes_in_total={limits.UNREAD_BYTES_IN_TOTAL}")

    def _select_write_method(self) -> None:
        self.write = _drop_data if self._is_finished else self._enqueue if self.is_backlogged else self._transport.write
        self.descriptor = NO_DESCRIPTOR if self._is_finished or self.is_backlogged else self._socket_descriptor

    def _enqueue(self, data: bytes) -> None:
        if self.unread_bytes >= limits.UNREAD_BYTES_PER_CONNECTION:
            self.evict(f"Too many unread bytes: unread_bytes_per_connection={limits.UNREAD_BYTES_PER_CONNECTION}")
            return
        self._queue.append(data)
        self._add_unread_bytes(len(data) + _WRITE_OVERHEAD_BYTES)
        self._budget.enforce_limit()

    def _clear_queue(self) -> None:
        self._queue.clear()
        self._add_unread_bytes(self._transport_bytes - self.unread_bytes)

    def _set_transport_bytes(self, size: int) -> None:
        self._add_unread_bytes(size - self._transport_bytes)
        self._transport_bytes = size

    def _add_unread_bytes(self, size: int) -> None:
        self.unread_bytes += size
        self._budget.unread_bytes += size


def _drop_data(_: bytes) -> None:
    pass

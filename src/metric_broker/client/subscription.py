"""A stream of measurements on its own socket, which reconnects and resumes automatically."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self

from metric_broker.client.codec import Measurement, Position, Received, Reply, decode_message
from metric_broker.client.endpoint import Endpoint
from metric_broker.client.errors import ReplayLostError, UnreachableError, build_op_error
from metric_broker.client.resume import ResumeState
from metric_broker.client.websocket import Backoff, build_connection_lost_error, open_websocket
from metric_broker.model.errors import BrokerError
from metric_broker.model.ops import MeasKind, ServerOp

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

OnLost = Callable[[ReplayLostError], object]


class AsyncSubscription:
    """Yields each measurement once. It reads only as fast as it is iterated, so its memory stays bounded."""

    def __init__(self, endpoint: Endpoint, targets: Iterable[str], since: int | str, on_lost: OnLost | None) -> None:
        self._endpoint = endpoint
        self._resume_state = ResumeState(targets, since)
        self._on_lost = on_lost
        self._socket: ClientConnection | None = None
        self._backoff = Backoff(math.inf)
        # The resume state records an op when it leaves this queue, and the socket is read only when the queue is empty.
        self._received: deque[Measurement | Position] = deque()
        self._read_task: asyncio.Task[list[Received]] | None = None
        self.is_closed = False

    @property
    def cursor(self) -> int | None:
        """The `since` that resumes after the last measurement yielded; None while initial ones are pending."""
        return self._resume_state.cursor

    async def start(self) -> None:
        """Return once nothing that is published from now on can be missed."""
        try:
            ops = self._enqueue_ops(await self._read_message())
            # "now" and "latest" can't be resumed: they become a cursor only with the last closing op.
            closed_part_count = sum(map(_is_closing, ops))
            while self.cursor is None and closed_part_count < self._resume_state.part_count:
                closed_part_count += sum(map(_is_closing, self._enqueue_ops(await self._read_message())))
        except BaseException:
            await self.close()
            raise
        self._consume_closing_ops()

    def take(self) -> Measurement | None:
        """Return the next buffered measurement, or None."""
        while self._received:
            op = self._received.popleft()
            if isinstance(op, Measurement):
                self._resume_state.record_measurement(op)
                if op.kind == MeasKind.INITIAL:
                    self._consume_closing_ops()
                return op
            try:
                self._resume_state.record_position(op)
            except ReplayLostError as lost:
                if self._on_lost is None:
                    raise
                self._on_lost(lost)
        return None

    def _consume_closing_ops(self) -> None:
        """Consume the leading closing ops, so that a new subscription has a cursor before more arrives."""
        while self.cursor is None and self._received and _is_closing(op := self._received[0]):
            assert isinstance(op, Position)
            if op.op == ServerOp.REPLAY_LOST:
                return
            self._resume_state.record_position(op)
            self._received.popleft()

    async def receive(self, timeout_seconds: float | None = None) -> bool:
        """Wait until there may be more to `take`. Return False on timeout.

        The read outlives a wait that is cancelled or times out, so that polling can't keep a reconnect from finishing.
        """
        if self.is_closed:
            return False
        self._read_task = self._read_task or asyncio.create_task(self._read_with_reconnect())
        done, _ = await asyncio.wait([self._read_task], timeout=timeout_seconds)
        if not done:
            return False
        read_task, self._read_task = self._read_task, None
        if read_task is not None and not read_task.cancelled():
            try:
                self._enqueue_ops(read_task.result())
            except BrokerError:  # The key or its claim is gone, so a retry cannot succeed.
                await self.close()
                raise
        return True

    async def _read_with_reconnect(self) -> list[Received]:
        while True:
            try:
                return await self._read_message()
            except UnreachableError as error:
                await self._backoff.wait(error)

    async def _read_message(self) -> list[Received]:
        from websockets.exceptions import ConnectionClosed

        try:
            if self._socket is None:
                self._socket = await open_websocket(self._endpoint)
                for message in self._resume_state.build_subscribe_messages():
                    await self._socket.send(message)
            return decode_message(await self._socket.recv(decode=False))
        except ConnectionClosed as closed:
            self._socket = None
            raise build_connection_lost_error(self._endpoint, closed) from None

    def _enqueue_ops(self, ops: list[Received]) -> list[Received]:
        for op in ops:
            if not isinstance(op, Reply):
                self._received.append(op)
            elif op.error is not None:
                raise build_op_error(op.error, op.op_type, op.group)
        if self._received:
            self._backoff.reset()
        return ops

    async def close(self) -> None:
        self.is_closed = True
        if self._read_task is not None:
            self._read_task.cancel()
        if self._socket is not None:
            await self._socket.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Measurement:
        while not self.is_closed:
            if (measurement := self.take()) is not None:
                return measurement
            await self.receive()
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _is_closing(op: Received) -> bool:
    return isinstance(op, Position) and op.op != ServerOp.HEAD

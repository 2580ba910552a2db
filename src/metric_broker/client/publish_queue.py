"""Holds each outgoing message until its reply arrives, across reconnects."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from metric_broker.client.endpoint import Endpoint
from metric_broker.client.errors import UnreachableError
from metric_broker.client.websocket import Backoff, build_connection_lost_error, open_websocket
from metric_broker.model.errors import BrokerError, OutcomeUnknownError

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

ReplyFuture = asyncio.Future[bytes | BrokerError]


class _PendingMessage(NamedTuple):
    message: bytes
    is_idempotent: bool
    future: ReplyFuture
    was_sent: bool = False

    def resolve(self, result: bytes | BrokerError) -> None:
        if not self.future.done():
            self.future.set_result(result)


class PublishQueue:
    """Every message must get exactly one reply. Replies keep message order, so a queue matches them."""

    def __init__(self, endpoint: Endpoint, retry_seconds: float) -> None:
        self._endpoint = endpoint
        self._retry_seconds = retry_seconds
        self._unsent: deque[_PendingMessage] = deque()
        self._awaiting_reply: deque[_PendingMessage] = deque()
        self._has_unsent = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._was_connected = False
        self.last_failure: BrokerError | None = None
        """The error with which all pending messages last failed."""

    def send(self, message: bytes, *, is_idempotent: bool) -> ReplyFuture:
        """Return a future of the reply or of the error. Only an idempotent message is ever sent twice."""
        future: ReplyFuture = asyncio.get_running_loop().create_future()
        self._unsent.append(_PendingMessage(message, is_idempotent, future))
        self._has_unsent.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())
        return future

    async def close(self) -> None:
        if self._task is not None and self._task.cancel():
            await asyncio.wait([self._task])
        self._fail_pending(UnreachableError("The client was closed"))

    async def _run(self) -> None:
        """Send until a connection is lost with an empty queue; the next message restarts the task."""
        backoff = Backoff(self._retry_seconds)
        self._has_unsent = asyncio.Event()  # After a close, this may be another loop.
        try:
            while self._unsent:
                try:
                    await self._exchange_messages(await open_websocket(self._endpoint), backoff)
                except UnreachableError as error:
                    if not self._was_connected:
                        raise  # A wrong URL should fail at once.
                    if self._unsent:
                        await backoff.wait(error)
        except Exception as error:  # Whatever it is, no caller may be left waiting.
            self._fail_pending(error if isinstance(error, BrokerError) else BrokerError(repr(error)))

    async def _exchange_messages(self, socket: ClientConnection, backoff: Backoff) -> None:
        from websockets.exceptions import ConnectionClosed

        self._was_connected = True
        writer = asyncio.create_task(self._write_messages(socket))
        try:
            while True:
                reply = await socket.recv(decode=False)
                self._awaiting_reply.popleft().resolve(reply)
                backoff.reset()
        except ConnectionClosed as closed:
            raise build_connection_lost_error(self._endpoint, closed) from None
        finally:
            writer.cancel()
            self._enqueue_unacknowledged()
            await socket.close()

    async def _write_messages(self, socket: ClientConnection) -> None:
        from websockets.exceptions import ConnectionClosed
        from websockets.protocol import State

        with suppress(ConnectionClosed):  # The reader reports it, after the remaining replies.
            while socket.state is State.OPEN:
                if not self._unsent:
                    self._has_unsent.clear()
                    await self._has_unsent.wait()
                elif not (pending := self._unsent.popleft()).future.cancelled():
                    self._awaiting_reply.append(pending)
                    await socket.send(pending.message)

    def _enqueue_unacknowledged(self) -> None:
        while self._awaiting_reply:
            pending = self._awaiting_reply.pop()
            if pending.is_idempotent:
                self._unsent.appendleft(pending._replace(was_sent=True))
            else:
                cause = "The connection ended before the ack, and with server time a retry could store it twice"
                pending.resolve(_build_unknown_outcome_error(cause))

    def _fail_pending(self, cause: BrokerError) -> None:
        self.last_failure = cause
        while self._unsent:
            pending = self._unsent.popleft()
            pending.resolve(_build_unknown_outcome_error(str(cause)) if pending.was_sent else cause)


def _build_unknown_outcome_error(cause: str) -> OutcomeUnknownError:
    return OutcomeUnknownError(f"This may or may not be stored. {cause}")

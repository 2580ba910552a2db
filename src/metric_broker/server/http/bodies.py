"""Reads request bodies, within the limit for one body and the memory budgets for all of them."""

import asyncio
import gzip
import io
import zlib
from collections import Counter
from contextlib import ExitStack

from fastapi import Request
from starlette.requests import ClientDisconnect

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, TooLargeError, UnavailableError, quote_value

SMALL_BODY_BYTES = 256 * 1024
"""Up to this size a body is outside the budgets, and is handled on the event loop."""
_IDLE_TIMEOUT_SECONDS = 60
_QUEUE_TIMEOUT_SECONDS = 30


class MemoryBudget:
    """A number of bytes that all Domains share, of which one Domain may hold half."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._used_bytes = Counter[str]()
        self._waiters: dict[asyncio.Future[None], tuple[str, int]] = {}

    def try_reserve(self, domain: str, size: int) -> bool:
        capacity = self._capacity_bytes
        if self._used_bytes[domain] + size > capacity // 2 or self._used_bytes.total() + size > capacity:
            return False
        self._used_bytes[domain] += size
        return True

    async def reserve(self, domain: str, size: int) -> None:
        if self.try_reserve(domain, size):
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiters[granted] = domain, size
        try:
            await granted
        except asyncio.CancelledError:
            if self._waiters.pop(granted, None) is None:
                self.release(domain, size)
            raise

    def release(self, domain: str, size: int) -> None:
        self._used_bytes -= {domain: size}
        # Domains that hold the least go first, so that one with a long queue can't starve the others.
        for granted, reservation in sorted(self._waiters.items(), key=lambda item: self._used_bytes[item[1][0]]):
            if not granted.cancelled() and self.try_reserve(*reservation):
                del self._waiters[granted]
                granted.set_result(None)


class BodyReader:
    """A body that is still arriving never waits for memory, as bodies could then wait for each other: it gets a 503.

    A complete one waits for its turn to be unpacked and processed.
    """

    def __init__(self) -> None:
        self._received = MemoryBudget(limits.RECEIVED_BODY_BYTES)
        self._processing = MemoryBudget(limits.PROCESSED_BODY_BYTES)

    async def read(self, request: Request, domain: str, cleanup: ExitStack) -> bytes:
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip"):
            raise BadRequestError(f"Content-Encoding must be gzip or absent; received {quote_value(encoding)}")
        data = await self._receive(request, domain, cleanup)
        is_compressed = encoding == "gzip"
        prefix = _decompress(data, SMALL_BODY_BYTES) if is_compressed and len(data) <= SMALL_BODY_BYTES else data
        if len(prefix) <= SMALL_BODY_BYTES:
            return prefix
        reserved_bytes = limits.BODY_BYTES if is_compressed else len(data)
        try:
            async with asyncio.timeout(_QUEUE_TIMEOUT_SECONDS):
                await self._processing.reserve(domain, reserved_bytes)
        except TimeoutError:
            raise _build_overload_error("processed_body_bytes", limits.PROCESSED_BODY_BYTES) from None
        cleanup.callback(lambda: self._processing.release(domain, reserved_bytes))
        if is_compressed:
            data = await asyncio.to_thread(_decompress, data, limits.BODY_BYTES)
            _check_size(len(data))
            self._processing.release(domain, reserved_bytes - len(data))
            reserved_bytes = len(data)
        return data

    async def _receive(self, request: Request, domain: str, cleanup: ExitStack) -> bytes:
        declared_size = int(request.headers.get("content-length", 0))
        _check_size(declared_size)
        buffer = io.BytesIO()
        try:
            async with asyncio.timeout(_IDLE_TIMEOUT_SECONDS) as deadline:
                async for part in request.stream():
                    buffer.write(part)
                    _check_size(buffer.tell())
                    if buffer.tell() > SMALL_BODY_BYTES:
                        if not self._received.try_reserve(domain, len(part)):
                            raise _build_overload_error("received_body_bytes", limits.RECEIVED_BODY_BYTES)
                        cleanup.callback(self._received.release, domain, len(part))
                    if buffer.tell() != declared_size:
                        deadline.reschedule(asyncio.get_running_loop().time() + _IDLE_TIMEOUT_SECONDS)
            is_complete = buffer.tell() >= declared_size
        except TimeoutError, ClientDisconnect:
            is_complete = False
        if not is_complete:
            raise BadRequestError(f"The body is incomplete: it stopped after {buffer.tell()} bytes")
        return buffer.getvalue()


async def read_body(request: Request) -> bytes:
    """Return the body of an authenticated request, decompressed. Its memory is reserved until the response is sent."""
    reader: BodyReader = request.app.state.body_reader
    return await reader.read(request, request.state.domain, request.state.cleanup)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise TooLargeError(f"The body is over {limits.BODY_BYTES // limits.MIB} MiB, unpacked: split it")


def _build_overload_error(limit_name: str, limit: int) -> UnavailableError:
    return UnavailableError(f"Too many large bodies at once ({limit_name}={limit}, half for one Domain): retry")


def _decompress(data: bytes, max_size: int) -> bytes:
    """Return at most `max_size` + 1 bytes."""
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(max_size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadRequestError(f"The body is not complete gzip data: {error}") from None

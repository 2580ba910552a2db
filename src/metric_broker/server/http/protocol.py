"""uvicorn's HTTP protocol, with limits on what a client can hold before it has shown a credential."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from metric_broker.model import limits
from metric_broker.model.errors import BrokerError, UnavailableError
from metric_broker.server.http.errors import HeadersTooLargeError, build_error_response

_MAX_REJECTED_CONNECTIONS = 32


def _measure_send_queue(transport: asyncio.Transport) -> int:
    if sys.platform == "linux":
        from fcntl import ioctl
        from termios import TIOCOUTQ

        with suppress(AttributeError, OSError, ValueError):  # the socket has closed
            return int.from_bytes(ioctl(transport.get_extra_info("socket").fileno(), TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


class _RequestParser:
    """httptools skips the body of a request with an `Upgrade` header, so such a request is parsed again without it."""

    def __init__(self, protocol: BoundedHttpProtocol) -> None:
        self._protocol = protocol
        self.rewritten_head: bytes | None = None
        self._reset()

    def _reset(self) -> None:
        self._parser = parser = httptools.HttpRequestParser(self._protocol)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self.get_method, self.get_http_version = parser.get_method, parser.get_http_version
        self.should_upgrade, self.should_keep_alive = parser.should_upgrade, parser.should_keep_alive

    def feed_data(self, data: bytes | memoryview) -> None:
        while True:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if self.rewritten_head is None:
                    raise
                data, self.rewritten_head = self.rewritten_head + data[upgrade.args[0] :], None
                self._reset()
            else:
                return


class BoundedHttpProtocol(HttpToolsProtocol):
    def __init__(
        self, *args: Any, max_connections: int, count_other_connections: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._request_parser = _RequestParser(self)
        self.parser = self._request_parser  # type: ignore[assignment]
        self._max_connections, self._count_other_connections = max_connections, count_other_connections
        self._timer: asyncio.TimerHandle | None = None
        self._header_bytes: int | None = 0
        self._is_over_limit = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_timeout(limits.HANDSHAKE_SECONDS)
        excess_count = len(self.connections) + self._count_other_connections() - self._max_connections
        # A client that finds the socket closed as it sends its request may never read the error, so a few may wait.
        self._is_over_limit = excess_count > 0
        if excess_count > _MAX_REJECTED_CONNECTIONS:
            self._reject_connection()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_over_limit:
            self._reject_connection()
            return
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > limits.HEADER_BYTES and not self.transport.is_closing():
                self._close_with_error(HeadersTooLargeError(f"Headers are over {limits.HEADER_BYTES} bytes"))
        # Any byte cancels uvicorn's keep-alive timer, even one that begins no request.
        if self.cycle and self.cycle.response_complete and not self._timer and self in self.connections:
            self._set_timeout(self.timeout_keep_alive)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["transport"] = self.transport
        self._header_bytes = 0
        if not self._timer or not self.flow.write_paused:
            self._set_timeout(limits.HANDSHAKE_SECONDS)

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        if not self.flow.write_paused:
            self._set_timeout(None)
        parser = self._request_parser
        if parser.should_upgrade() and not self._should_upgrade() and parser.get_method() != b"CONNECT":
            lines = [b"%b %b HTTP/%b" % (parser.get_method(), self.url, parser.get_http_version().encode())]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            parser.rewritten_head = b"\r\n".join([*lines, b"", b""])
        else:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self._request_parser.rewritten_head is None:
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_timeout(None)
        self._check_write_progress(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._set_timeout(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._set_timeout(None)
        super().connection_lost(exc)

    def _set_timeout(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self.loop.call_later(seconds, self.transport.abort)

    def _check_write_progress(self, previous_unsent_bytes: int | None) -> None:
        """Count the operating system's send queue too: a slow reader takes minutes to free space in it for a write."""
        unsent_bytes = self.transport.get_write_buffer_size() + _measure_send_queue(self.transport)
        if unsent_bytes == previous_unsent_bytes:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(limits.STALLED_READER_SECONDS, self._check_write_progress, unsent_bytes)

    def _reject_connection(self) -> None:
        self._close_with_error(UnavailableError(f"Connection limit reached: max_connections={self._max_connections}"))

    def _close_with_error(self, error: BrokerError) -> None:
        response = build_error_response(error)
        headers = [*response.raw_headers, (b"access-control-allow-origin", b"*"), (b"connection", b"close")]
        head = STATUS_LINE[response.status_code] + b"".join(b"%b: %b\r\n" % header for header in headers)
        self.transport.write(head + b"\r\n" + response.body)
        self.transport.close()

"""Connections that count what arrives without parsing it."""

import select
import socket
import struct
from collections.abc import Iterable
from typing import Self

from benchmarks.servers.process import HOST, RunError

READ_TIMEOUT_SECONDS = 60
READ_BYTES = 65_536


class Connection:
    """A connection that counts a marker: some bytes which occur once in each ack, or in each delivery."""

    def __init__(self, port: int, marker: bytes = b"") -> None:
        self.socket = socket.create_connection((HOST, port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel's timeouts are free; Python's cost a poll before each call.
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", READ_TIMEOUT_SECONDS, 0))
        self.send = self.socket.sendall
        self.transcript: bytearray | None = None
        """If set, it records all that arrives."""
        self.last_read = b""
        self.expect(marker)

    def expect(self, marker: bytes) -> Self:
        """Count another marker, from zero."""
        self.count = 0
        self._marker = marker
        self._tail = b""
        self._tail_start = 1 - len(marker)
        return self

    def receive(self) -> int:
        """Read once, and return the number of markers that this completed."""
        data = self.socket.recv(READ_BYTES)
        if not data:
            raise RunError(f"the server closed the connection after {self.last_read[-200:]!r}")
        self.last_read = data
        if self.transcript is not None:
            self.transcript += data
        # The tail is too short to hold a marker, but completes one that two reads have split.
        data = self._tail + data
        self._tail = data[self._tail_start :]
        marker_count = data.count(self._marker)
        self.count += marker_count
        return marker_count

    def request(self, message: bytes, marker: bytes) -> None:
        """Send `message`, and read until `marker` arrives."""
        self.expect(marker).send(message)
        try:
            while not self.count:
                self.receive()
        except BlockingIOError:
            raise RunError(f"no {marker!r} came; the last read was {self.last_read[-200:]!r}") from None


class ConnectionGroup:
    """Connections that are polled together, and closed by `with`."""

    def __init__(self, members: Iterable[Connection]) -> None:
        # Created before the connections, since `select` takes only low file descriptors.
        self._poll = select.epoll()
        self.members = list(members)
        self._by_descriptor = {connection.socket.fileno(): connection for connection in self.members}
        for descriptor in self._by_descriptor:
            self._poll.register(descriptor, select.EPOLLIN)

    def poll_readable(self, seconds: float = 0) -> list[Connection]:
        if seconds > 0:
            # epoll's own timeout counts in whole milliseconds, too coarse to keep a pace.
            select.select([self._poll], [], [], seconds)
        return [self._by_descriptor[descriptor] for descriptor, _ in self._poll.poll(0)]

    def wait_for_readable(self) -> list[Connection]:
        events = self._poll.poll(READ_TIMEOUT_SECONDS)
        if not events:
            slowest = min(self.members, key=lambda connection: connection.count)
            raise RunError(
                f"nothing came for {READ_TIMEOUT_SECONDS} s; one connection last read {slowest.last_read[-300:]!r}"
            )
        return [self._by_descriptor[descriptor] for descriptor, _ in events]

    def receive(self, markers: int) -> None:
        """Read until `markers` more markers have arrived, over all connections."""
        while markers > 0:
            for connection in self.wait_for_readable():
                markers -= connection.receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self.members:
            connection.socket.close()
        self._poll.close()

"""A WebSocket client with nothing between the test and the messages."""

import json
import socket
import struct

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from metric_broker.client import codec

CTS_F64_PUB = np.dtype([("code", "u1"), ("group", "<u2"), ("tag", "<u2"), ("x", "<i8"), ("y", "<f8")])


class WebSocketTestClient:
    def __init__(self, domain, encoding, **options):
        self.is_json = encoding == "json"
        self.socket = connect(
            domain.build_socket_url(encoding), max_size=None, ping_interval=None, close_timeout=1, **options
        )

    def __enter__(self):
        self.socket = self.socket.__enter__()
        return self

    def __exit__(self, *details):
        self.socket.__exit__(*details)

    def send(self, *ops):
        """Send one message: dicts for JSON, `codec.Request`s for bytes."""
        self.socket.send(json.dumps(ops) if self.is_json else codec.encode_message(ops))

    def receive(self, timeout=30):
        message = self.socket.recv(timeout)
        return json.loads(message) if self.is_json else codec.decode_message(message)

    def request(self, *ops):
        self.send(*ops)
        return self.receive()

    def exchange(self, message):
        self.socket.send(message)
        return self.socket.recv(30)

    def drain(self):
        """Return every message before the reply to a marker, which shows that nothing else is on its way."""
        # A reply precedes the deliveries of its own commit, so it takes a second round to be sure.
        return self._receive_until_marker() + self._receive_until_marker()

    def _receive_until_marker(self):
        self.socket.send('[{"op":"unsub-group","group":"FEED","ack":true}]' if self.is_json else b"\1\0\x0a\xed\xfe")
        marker = (
            [{"op": "unsub-group:ok", "group": "FEED"}] if self.is_json else codec.decode_message(b"\1\0\x19\xed\xfe")
        )
        return list(iter(self.receive, marker))

    def wait_for_close(self):
        """Return the close code, and the messages that came before it."""
        messages = []
        with pytest.raises(ConnectionClosed) as closed:
            while True:
                messages.append(self.receive())
        return closed.value.rcvd and closed.value.rcvd.code, messages


def build_bulk_message(groups, tags, xs, ys, *, ack_last=True):
    """Encode up to 1000 `cts_f64` pubs."""
    pubs = np.empty(len(xs), CTS_F64_PUB)
    pubs["code"], pubs["group"], pubs["tag"], pubs["x"], pubs["y"] = 1, groups, tags, xs, ys
    pubs["code"][-1] += ack_last
    return struct.pack("<H", len(pubs)) + pubs.tobytes()


def connect_slow_client(domain, encoding):
    """Return a client that takes little from the network beyond what the test reads."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    connection.connect(("127.0.0.1", domain.server.port))
    return WebSocketTestClient(domain, encoding, max_queue=1, sock=connection)

"""Load for a real server. A message's points follow from its number, so what is stored can be checked bit for bit."""

import threading
from collections import deque

import numpy as np
import pyarrow as pa
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from metric_broker.model.addresses import get_group, get_tag, parse_address
from metric_broker.model.times import SECOND, format_time

PUB = np.dtype([("code", "u1"), ("group", "<u2"), ("tag", "<u2"), ("x", "<i8"), ("y", "<i8")])
PUB_ACK, PUB_OK, PUB_ERROR, INTERNAL = 0x02, 0x11, 0x12, 5
FIRST_TAG, LAST_TAG = 0x4B00, 0x4B03
COUNTER_TAG = 0x4BFF
"""Holds one point, which every message replaces with its own number."""


def open_socket(domain):
    return connect(domain.build_socket_url("bytes"), proxy=None, open_timeout=60, ping_interval=None, close_timeout=1)


def format_message_time(number):
    """Return the x of the first point of message `number`."""
    return format_time(number * SECOND)


class Publisher:
    """Sends numbered messages to two Groups, and records which were acked and which rejected."""

    def __init__(self, group, sizes=(999, 1, 300, 20, 2)):
        self.group, self.sizes = group, sizes
        self.groups = [f"{group:04X}", f"{group + 1:04X}"]
        self.sent = 0
        self.acked, self.rejected = set(), set()
        self.close_code = None

    def build_points(self, number):
        indexes = np.arange(self.sizes[number % len(self.sizes)])
        ops = np.zeros(len(indexes), PUB)
        ops["code"], ops["group"], ops["tag"] = PUB_ACK, self.group + indexes % 2, FIRST_TAG + indexes // 2 % 4
        ops["x"] = number * SECOND + indexes
        ops["y"] = np.random.default_rng([self.group, number]).integers(-(2**63), 2**63 - 1, len(indexes))
        return ops

    def _build_ops(self, number):
        return np.append(self.build_points(number), np.array([(PUB_ACK, self.group, COUNTER_TAG, 0, number)], PUB))

    def send(self, socket):
        number, ops = self.sent, self._build_ops(self.sent)
        self.sent += 1
        socket.send(len(ops).to_bytes(2, "little") + ops.tobytes())
        return number

    def receive(self, socket, number):
        """Return whether the message was acked. A reply that is neither all `:ok` nor all `internal` is a failure."""
        reply, ops = socket.recv(120)[2:], self._build_ops(number)
        is_acked = reply[0] == PUB_OK
        ops["code"] = PUB_OK if is_acked else PUB_ERROR
        expected = ops.tobytes() if is_acked else b"".join(op.tobytes() + bytes([INTERNAL, 0]) for op in ops)
        assert reply == expected, f"message {number} got a reply that is not its own"
        (self.acked if is_acked else self.rejected).add(number)
        return is_acked

    def publish(self, domain, count=1):
        """Send one message at a time, and return whether all were acked."""
        with open_socket(domain) as socket:
            replies = [self.receive(socket, self.send(socket)) for _ in range(count)]
        return all(replies)

    def stream(self, domain, stop, *, in_flight=4, interval_seconds=0.0):
        """Publish until `stop` is set or the connection ends."""
        waiting = deque()
        try:
            with open_socket(domain) as socket:
                while not stop.wait(interval_seconds):
                    waiting.append(self.send(socket))
                    if len(waiting) >= in_flight:
                        self.receive(socket, waiting.popleft())
                for number in waiting:
                    self.receive(socket, number)
        except ConnectionClosed as closed:
            self.close_code = closed.rcvd.code if closed.rcvd else None

    def read_stored(self, domain, first=0):
        """Return the numbers of the stored messages from `first` on. Fail unless each is complete and exact."""
        body = {
            "groups": self.groups,
            "tags": [[f"{FIRST_TAG:04X}", f"{LAST_TAG:04X}"]],
            "from": format_message_time(first),
        }
        response = domain.http.post("/metric/query/raw", json=body, params={"format": "arrow"})
        assert response.is_success, response.text
        parts = [np.zeros(0, PUB)]
        for batch in pa.ipc.open_stream(response.content):
            part, encoded = np.zeros(len(batch), PUB), batch["address"].dictionary_encode()
            addresses = np.array(list(map(parse_address, encoded.dictionary.to_pylist())), int)[encoded.indices]
            part["code"], part["group"], part["tag"] = PUB_ACK, get_group(addresses), get_tag(addresses)
            part["x"], part["y"] = batch["x"].cast(pa.int64()), batch["y"]
            parts.append(part)
        points = np.concatenate(parts)
        points = points[points["x"].argsort()]
        numbers, starts = np.unique(points["x"] // SECOND, return_index=True)
        for number, actual in zip(numbers.tolist(), np.split(points, starts[1:]), strict=False):
            assert actual.tobytes() == self.build_points(number).tobytes(), (
                f"message {number} is stored in part, or changed"
            )
        return set(numbers.tolist())

    def check_stored(self, domain, first=0):
        """Assert that every acked message from `first` on is stored, and no rejected one. Return the stored numbers."""
        stored = self.read_stored(domain, first)
        missing = {number for number in self.acked if number >= first} - stored
        assert not missing, f"acked, but not stored: {sorted(missing)}"
        assert not stored & self.rejected, f"rejected, but stored: {sorted(stored & self.rejected)}"
        if stored:
            counter = domain.read_points(f"{self.group:04X}:{COUNTER_TAG:04X}")
            assert [int(y) for _, y in counter] == [max(stored)], "the last write didn't win"
        return stored

    def count_points(self, numbers):
        return sum(self.sizes[number % len(self.sizes)] for number in numbers)


class Workers:
    """Threads that each run `task(stop)` for the length of a `with` block. A failure in one fails the block."""

    def __init__(self, *tasks):
        self.stop = threading.Event()
        self._failures = []
        self._threads = [threading.Thread(target=self._run, args=[task]) for task in tasks]

    def _run(self, task):
        try:
            task(self.stop)
        except BaseException as failure:
            self._failures.append(failure)
            self.stop.set()

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.stop.set()
        for thread in self._threads:
            thread.join()
        if self._failures:
            raise self._failures[0]

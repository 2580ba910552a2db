"""Publishers and resuming subscribers that fail over to the next node, with a check of their results."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from websockets.exceptions import WebSocketException

from metric_broker.client.codec import Measurement, Request
from metric_broker.model.errors import ErrorCode
from metric_broker.model.ops import OpType, ServerOp
from tests.cluster.nodes import connect_via
from tests.support.server import wait_until
from tests.support.websocket import WebSocketTestClient, build_bulk_message

_GROUP, _TAG, _ADDRESS = 0x000C, 0x4F01, "000C:4F01"
_POINTS_PER_MESSAGE = 10
_TIMEOUT_SECONDS = 2
_NUMBERS_PER_PUBLISHER = 10**9


class Traffic:
    """Each point has a number of its own as x and y, and is sent once, so that a repeat can only be the broker's."""

    def __init__(self, domain, nodes):
        self._views = [connect_via(node, domain) for node in nodes]
        self._acked = [[] for _ in nodes]
        self._rejected = []
        self._received = [[] for _ in nodes]
        self._is_publishing = self._is_subscribing = True
        self._executor = ThreadPoolExecutor(2 * len(nodes))

    def __enter__(self):
        self._publishers = [self._executor.submit(self._publish, number) for number in range(len(self._views))]
        self._subscribers = [self._executor.submit(self._subscribe, number) for number in range(len(self._views))]
        return self

    def __exit__(self, *_):
        self._is_publishing = self._is_subscribing = False
        for client in self._publishers + self._subscribers:
            client.result()

    def _cycle_nodes(self, number):
        for view in itertools.islice(itertools.cycle(self._views), number, None):
            yield view
            time.sleep(0.05)

    def _publish(self, number):
        first_numbers = itertools.count(number * _NUMBERS_PER_PUBLISHER, _POINTS_PER_MESSAGE)
        for view in self._cycle_nodes(number):
            try:
                with WebSocketTestClient(view, "bytes", open_timeout=_TIMEOUT_SECONDS) as client:
                    while self._is_publishing:
                        self._send(client, next(first_numbers), self._acked[number])
            except OSError, WebSocketException:
                pass  # the message under way may have been stored, or not
            if not self._is_publishing:
                return

    def _send(self, client, first, acked):
        numbers = np.arange(first, first + _POINTS_PER_MESSAGE)
        client.socket.send(build_bulk_message(_GROUP, _TAG, numbers, numbers))
        error = client.receive(_TIMEOUT_SECONDS)[-1].error
        assert error in (None, ErrorCode.INTERNAL)
        (self._rejected if error else acked).extend(numbers.tolist())
        time.sleep(0.005)

    def _subscribe(self, number):
        received = self._received[number]
        for view in self._cycle_nodes(number):
            try:
                with WebSocketTestClient(view, "bytes", open_timeout=_TIMEOUT_SECONDS) as client:
                    client.send(Request(OpType.SUB_GROUP, _GROUP, since=received[-1].seq if received else 0))
                    while self._is_subscribing:
                        for op in client.receive(_TIMEOUT_SECONDS / 2):
                            if isinstance(op, Measurement):
                                received.append(op)
                            else:
                                assert op.op != ServerOp.REPLAY_LOST
            except OSError, WebSocketException:
                pass
            if not self._is_subscribing:
                return

    def wait_for_acks(self):
        """Return once every publisher has had some more acks."""
        targets = [len(acked) + 20 * _POINTS_PER_MESSAGE for acked in self._acked]
        wait_until(
            lambda: all(len(acked) >= target for acked, target in zip(self._acked, targets, strict=True)), timeout=40
        )

    def check(self, *nodes):
        """Stop publishing, and check that `nodes` and all subscribers have the same points, all acked ones too."""
        self._is_publishing = False
        for publisher in self._publishers:
            publisher.result()
        views = [view for view in self._views if view.server in nodes]
        # Each node first deals with any message that a publisher gave up on.
        for view in views:
            view.call("POST", "/metric/retention/run")
        stored, *others = [[int(y) for _, y in view.read_points(_ADDRESS)] for view in views]
        assert all(other == stored for other in others)
        assert set(itertools.chain(*self._acked)) <= set(stored)
        assert set(self._rejected).isdisjoint(stored)
        wait_until(lambda: all(len(received) >= len(stored) for received in self._received))
        first, *others = self._received
        assert sorted(measurement.x for measurement in first) == stored
        assert all(earlier.seq < later.seq for earlier, later in itertools.pairwise(first))
        assert all(other == first for other in others)

"""When messages are sent. With n connections, message `i` goes to connection `i % n`."""

import time

import numpy as np
from numpy.typing import NDArray

from benchmarks.load.connections import Connection, ConnectionGroup

SENDS_BETWEEN_READS = 32


def run_closed_loop(connections: ConnectionGroup, messages: list[bytes]) -> None:
    """Send each connection's next message when its previous one is acked."""
    queues = {
        connection: iter(messages[index :: len(connections.members)])
        for index, connection in enumerate(connections.members)
    }
    for connection in connections.members[: len(messages)]:
        connection.send(next(queues[connection]))
    pending_count = len(messages)
    while pending_count:
        for connection in connections.wait_for_readable():
            if connection.receive():
                pending_count -= 1
                if next_message := next(queues[connection], None):
                    connection.send(next_message)


def send_without_waiting(connections: ConnectionGroup, messages: list[bytes]) -> None:
    """Send as fast as the server reads, and discard the replies."""
    for index, message in enumerate(messages):
        connections.members[index % len(connections.members)].send(message)
        while readable := connections.poll_readable():
            for connection in readable:
                connection.receive()


def measure_ack_delays(connections: ConnectionGroup, messages: list[bytes], rate: float) -> NDArray[np.float64]:
    """Return the seconds from when each message was due until its ack, in an open loop of `rate` messages a second."""
    arrivals = _run_open_loop(connections.members, messages, rate, connections, len(messages))
    due = np.arange(len(messages)) / rate
    return np.concatenate(
        [
            arrivals[connection] - due[index :: len(connections.members)]
            for index, connection in enumerate(connections.members)
        ]
    )


def measure_delivery_delays(
    publisher: Connection, messages: list[bytes], rate: float, subscribers: ConnectionGroup
) -> NDArray[np.float64]:
    """Return the seconds from when each message was due until each subscriber had it."""
    arrivals = _run_open_loop([publisher], messages, rate, subscribers, len(messages) * len(subscribers.members))
    due = np.arange(len(messages)) / rate
    return np.concatenate([times - due for times in arrivals.values()])


def _run_open_loop(
    senders: list[Connection], messages: list[bytes], rate: float, receivers: ConnectionGroup, awaited: int
) -> dict[Connection, NDArray[np.float64]]:
    """Return the times of each receiver's markers. The schedule is fixed, so a stall counts for every message."""
    arrivals: dict[Connection, list[float]] = {connection: [] for connection in receivers.members}
    sent = 0
    start = time.perf_counter()
    while awaited > 0:
        due = min(int((time.perf_counter() - start) * rate) + 1, sent + SENDS_BETWEEN_READS, len(messages))
        for index in range(sent, due):
            senders[index % len(senders)].send(messages[index])
        sent = due
        until_next = start + sent / rate - time.perf_counter()
        for connection in (
            receivers.poll_readable(until_next) if sent < len(messages) else receivers.wait_for_readable()
        ):
            marker_count = connection.receive()
            arrivals[connection] += [time.perf_counter() - start] * marker_count
            awaited -= marker_count
    return {connection: np.array(times) for connection, times in arrivals.items()}

"""Writes to many connections in one kernel call. Going through each transport costs a tenth of an ack's time."""

from collections.abc import Sequence
from operator import attrgetter

import numba
import numpy as np

from metric_broker.kernels.decorators import Bytes, Ints, kernel
from metric_broker.server.transport.send_buffer import NO_DESCRIPTOR, SendBuffer
from metric_broker.wire.text_columns import PackedText

_send = numba.types.ExternalFunction("send", numba.intp(numba.intc, numba.uintp, numba.uintp, numba.intc))
_get_descriptor = attrgetter("descriptor")


def write_rows(buffers: Sequence[SendBuffer], rows: PackedText) -> None:
    """Do `buffers[i].write` with row i, unless that is empty. No buffer may occur twice."""
    _write_spans(buffers, rows.text.tobytes(), rows.offsets[:-1].copy(), rows.offsets[1:])


def broadcast(buffers: Sequence[SendBuffer], data: bytes) -> None:
    _write_spans(buffers, data, np.zeros(len(buffers), np.int64), np.full(len(buffers), len(data)))


def _write_spans(buffers: Sequence[SendBuffer], data: bytes, starts: Ints, ends: Ints) -> None:
    descriptors = np.fromiter(map(_get_descriptor, buffers), np.int64, len(buffers))
    if _send_spans(descriptors, np.frombuffer(data, np.uint8), starts, ends):
        # The transport queues the rest, or meets the same error and closes the connection.
        for buffer, start, end in zip(buffers, starts.tolist(), ends.tolist(), strict=True):
            if start < end:
                buffer.write(data[start:end])


@kernel
def _send_spans(descriptors: Ints, data: Bytes, starts: Ints, ends: Ints) -> bool:
    """Advance `starts` past what each socket accepts at once, and return whether any bytes are left."""
    has_unsent = False
    for index in range(len(descriptors)):
        start, size = starts[index], ends[index] - starts[index]
        if size and descriptors[index] != NO_DESCRIPTOR:
            sent = _send(np.intc(descriptors[index]), data[start:].ctypes.data, np.uintp(size), np.intc(0))
            starts[index] += max(sent, 0)
        has_unsent |= starts[index] < ends[index]
    return has_unsent

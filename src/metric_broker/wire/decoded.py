"""The result of decoding a batch of messages."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.buffers import pad_bytes
from metric_broker.kernels.decorators import Bytes, Ints
from metric_broker.model.batch import Ops
from metric_broker.model.errors import CloseCode


class DecodedMessages(NamedTuple):
    ops: Ops
    source: Bytes
    """The messages, back to back."""
    closes: dict[int, tuple[CloseCode, str]]
    """By index, the messages that end their connection. They yield no ops."""


def join_messages(messages: list[bytes]) -> tuple[Bytes, Ints]:
    """Return the messages in one buffer, and the end offset of each."""
    return pad_bytes(*messages), np.fromiter(accumulate(map(len, messages)), np.int64, len(messages))

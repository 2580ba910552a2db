"""The interface between the protocol servers and the write path. It is independent of any encoding."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from metric_broker.broker.delivery.subscriber import Subscriber
from metric_broker.broker.futures import reject_future, resolve_future
from metric_broker.kernels.decorators import Ints
from metric_broker.model.batch import Ops
from metric_broker.model.claims import Principal
from metric_broker.model.errors import OutcomeUnknownError


class Sender(Protocol):
    @property
    def principal(self) -> Principal: ...

    @property
    def subscriber(self) -> Subscriber | None:
        """None where nothing can be delivered: over REST, or after the connection has closed."""


class Batch(Protocol):
    """Complete messages from the senders of one Domain, with each sender's messages in order."""

    @property
    def ops(self) -> Ops: ...

    @property
    def senders(self) -> Sequence[Sender]: ...

    @property
    def sender_of_message(self) -> Ints: ...

    def send_replies(self) -> None:
        """Called once each op has its final error and x, and each valid pub is durable; before any delivery."""

    def abandon(self) -> None:
        """Called instead of `send_replies` if it is unknown whether the pubs were stored."""


@dataclass(slots=True)
class SingleMessageBatch:
    """The ops of one call, which has no connection and is its own sender."""

    principal: Principal
    ops: Ops
    completion: asyncio.Future[None]
    subscriber = None
    sender_of_message = np.zeros(1, np.int64)

    @property
    def senders(self) -> list[SingleMessageBatch]:
        return [self]

    def send_replies(self) -> None:
        resolve_future(self.completion, None)

    def abandon(self) -> None:
        reject_future(self.completion, OutcomeUnknownError("The commit failed, and its outcome is unknown"))

"""The subscriptions of one connection.

A subscription is a subscription key and an interval of seqs. That gives `sub` and `unsub` their exact position among
the pubs of a batch, and lets live delivery and replay share one filter.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import MAX_GROUP, get_group
from metric_broker.model.batch import Ops
from metric_broker.model.limits import SUBSCRIPTIONS_PER_CONNECTION
from metric_broker.model.ops import MeasKind, OpType, ServerOp

GROUP_SUBSCRIPTION_FLAG = 1 << 32
"""Added to a Group to form its subscription key. An address is its own subscription key."""
_MIN_RESUME_WEIGHT = 10


def build_subscription_key(op_type: int, address: int) -> int:
    return address if op_type in (OpType.SUB, OpType.UNSUB) else GROUP_SUBSCRIPTION_FLAG | get_group(address)


def get_subscription_group(subscription_key: int) -> int:
    return subscription_key & MAX_GROUP if subscription_key & GROUP_SUBSCRIPTION_FLAG else get_group(subscription_key)


class Encoder(Protocol):
    def __call__(self, points: Ops, kind: MeasKind, frames: Ints, rows: Ints, bounds: Ints, /) -> list[bytes]:
        """Return the bytes for each receiver r, which gets `points[rows[bounds[r]:bounds[r + 1]]]`.

        Adjacent points with the same number in `frames` share a message.
        """


class DeliverySink(Protocol):
    """The connection to which a subscriber's measurements are written."""

    encoder: Encoder

    @property
    def is_backlogged(self) -> bool: ...

    async def wait_drained(self) -> None: ...

    def write(self, data: bytes) -> None: ...

    def broadcast(self, sinks: Sequence[Any], data: bytes, /) -> None:
        """Write `data` to each of `sinks`, which have the type of this one."""

    def notify(self, op: ServerOp, **seqs: int) -> None: ...

    def send_seqs(self) -> None:
        """Include the seq in every later measurement."""

    def evict(self, reason: str) -> None:
        """Close the connection with the code that tells its client to resume."""


@dataclass(slots=True)
class SubscriptionSet:
    active: dict[int, int] = field(default_factory=dict)
    """For each subscription key, the seq after which it applies."""
    ended: list[tuple[int, int, int]] = field(default_factory=list)
    """Subscription key, that seq, and the last seq to which it applied. Kept until delivery has passed it."""

    def iterate_keys(self) -> Iterator[int]:
        yield from self.active
        yield from (subscription_key for subscription_key, _, _ in self.ended)


@dataclass(slots=True)
class ResumeRequest:
    """The subscriptions of one message that carry `since`."""

    since: int
    start_seq: int
    """The seq at which they took effect."""
    subscription_keys: set[int]
    initial_points: Ops | None = None
    """For `latest`. It stays None if a pending purge or corruption makes them uncertain."""


class Subscriber:
    __slots__ = ("idle_seconds", "initial_point_count", "resume_requests", "sink", "subscriptions")

    def __init__(self, sink: DeliverySink) -> None:
        self.sink = sink
        self.subscriptions = SubscriptionSet()
        self.resume_requests: deque[ResumeRequest] = deque()
        """While there are any, a replay serves this subscriber in place of live fan-out."""
        self.initial_point_count = 0
        """The total of `resume_requests`."""
        self.idle_seconds = 0

    @property
    def subscription_count(self) -> int:
        """An ended subscription counts towards the limit until a replay has passed it."""
        return len(self.subscriptions.active) + len(self.subscriptions.ended)

    @property
    def resume_capacity(self) -> int:
        """Repeating a `since` adds no subscription, but queues a request, so those are limited too."""
        weights = (max(len(request.subscription_keys), _MIN_RESUME_WEIGHT) for request in self.resume_requests)
        return SUBSCRIPTIONS_PER_CONNECTION - sum(weights)

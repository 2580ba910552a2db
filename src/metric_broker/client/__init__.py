"""The Python client: `Client` for scripts and notebooks, `AsyncClient` for asyncio."""

from metric_broker.client.answer import Answer
from metric_broker.client.asynchronous import AsyncClient
from metric_broker.client.blocking import Client, Subscription
from metric_broker.client.codec import Measurement
from metric_broker.client.errors import Failure, PublishError, ReplayLostError, UnreachableError
from metric_broker.client.subscription import AsyncSubscription
from metric_broker.model.errors import (
    BadRequestError,
    BrokerError,
    ConflictError,
    ForbiddenError,
    LimitError,
    NotFoundError,
    OutcomeUnknownError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)
from metric_broker.model.ops import MeasKind
from metric_broker.model.times import format_time, parse_time

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncSubscription",
    "BadRequestError",
    "BrokerError",
    "Client",
    "ConflictError",
    "Failure",
    "ForbiddenError",
    "LimitError",
    "MeasKind",
    "Measurement",
    "NotFoundError",
    "OutcomeUnknownError",
    "PublishError",
    "ReplayLostError",
    "Subscription",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "UnreachableError",
    "format_time",
    "parse_time",
]

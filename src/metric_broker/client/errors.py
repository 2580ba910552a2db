"""The client's own exceptions, and the conversion of server errors to exceptions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from metric_broker.model import errors
from metric_broker.model.addresses import format_address
from metric_broker.model.claims import describe_missing_claim
from metric_broker.model.errors import BrokerError, ErrorCode
from metric_broker.model.ops import OpType


class UnreachableError(BrokerError):
    """The server could not be reached, or its response was interrupted. Nothing was changed."""


def build_connect_error(url: str, cause: Exception) -> UnreachableError:
    return UnreachableError(
        f"Cannot reach {url}: {str(cause) or 'timed out'}. Check that `metric-broker serve` is running at that URL"
    )


class ReplayLostError(BrokerError):
    """The broker cannot replay a gap. The subscription stays live: reload, and continue iterating."""

    def __init__(self, cursor: int) -> None:
        super().__init__("Measurements may have been missed: the broker can no longer replay from this cursor")
        self.cursor = cursor


@dataclass(frozen=True, slots=True)
class Failure:
    """Points that failed in the same way: their addresses as integers, and their rows in the input."""

    cause: BrokerError
    addresses: NDArray[np.uint32]
    rows: NDArray[np.int64]

    def __str__(self) -> str:
        first = f"the first in row {self.rows[0]}, on {format_address(int(self.addresses[0]))}"
        return f"{len(self.rows):,} failed, {first}: {self.cause}"


class PublishError(BrokerError):
    """Not every point of a bulk publish is known to be stored. Those not in `failures` are stored."""

    def __init__(self, stored: int, failures: list[Failure]) -> None:
        super().__init__("; ".join([f"{stored:,} points were stored", *map(str, failures)]))
        self.stored, self.failures = stored, failures


_HTTP_ERRORS = (
    errors.UnauthorizedError,
    errors.ForbiddenError,
    errors.NotFoundError,
    errors.ConflictError,
    errors.TooLargeError,
    errors.BadRequestError,
    errors.LimitError,
    errors.UnavailableError,
)


def parse_http_error(status: int, body: bytes) -> BrokerError:
    import orjson

    error_types = [error_type for error_type in _HTTP_ERRORS if error_type.status == status]
    try:
        payload = orjson.loads(body)
        code, message = payload["code"], payload["message"]
    except ValueError, KeyError, TypeError:
        # A proxy, or another program on that port.
        code, message = None, f"The server responded with HTTP status {status}"
    error_types = [error_type for error_type in error_types if error_type.code == code] or error_types
    return error_types[0](message) if error_types else BrokerError(message)


def build_op_error(code: ErrorCode, op_type: OpType, group: int) -> BrokerError:
    """Build the exception for an `:error` op, which carries no message in the bytes encoding."""
    if code == ErrorCode.FORBIDDEN:
        return errors.ForbiddenError(describe_missing_claim("P" if op_type == OpType.PUB else "S", group))
    if code == ErrorCode.INTERNAL:
        return errors.UnavailableError("The server could not store this, as on a full disk; a retry may work")
    error_type = errors.LimitError if code == ErrorCode.LIMIT else errors.BadRequestError
    return error_type(f"The server rejected a {op_type.text} on Group {group:04X}: {code.text}")

"""Error and close codes, and the exceptions that carry them."""

import json
from enum import IntEnum
from typing import ClassVar


class ErrorCode(IntEnum):
    """Why an op failed. The bytes encoding sends the number, and JSON sends `text`."""

    FORBIDDEN = 1
    BAD_REQUEST = 2
    UNKNOWN_OP = 3
    LIMIT = 4
    INTERNAL = 5

    @property
    def text(self) -> str:
        return _ERROR_TEXTS[self]


_ERROR_TEXTS = {1: "forbidden", 2: "bad_request", 3: "unknown_op", 4: "limit", 5: "internal"}


class CloseCode(IntEnum):
    STOPPING = 1001
    PROTOCOL = 1002
    WRONG_FRAME_TYPE = 1003
    MALFORMED = 1007
    REVOKED = 1008
    TOO_BIG = 1009
    OUTCOME_UNKNOWN = 1011
    TOO_SLOW = 1013


class BrokerError(Exception):
    """An error whose message is shown to the user. It names the cause and, where there is one, the fix."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 503


def quote_value(value: object) -> str:
    """Return a received value as JSON, truncated to a length that suits an error message."""
    text = json.dumps(value[:100] if isinstance(value, str | list) else value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else f"{text[:79]}…"


class UnauthorizedError(BrokerError):
    code, status = "unauthorized", 401


class ForbiddenError(BrokerError):
    code, status = "forbidden", 403


class NotFoundError(BrokerError):
    code, status = "not_found", 404


class ConflictError(BrokerError):
    code, status = "conflict", 409


class TooLargeError(BrokerError):
    code, status = "limit", 413


class BadRequestError(BrokerError, ValueError):
    code, status = "bad_request", 422


class LimitError(BrokerError):
    code, status = "limit", 422


class UnavailableError(BrokerError):
    """Nothing was changed, and a retry may work."""


class CorruptionError(BrokerError):
    """Stored bytes fail their checksum."""


class OutcomeUnknownError(BrokerError):
    """A commit may or may not have reached the disk, so neither success nor failure can be reported."""

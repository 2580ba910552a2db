"""The ways in which an op fails, each with its code and message."""

from enum import IntEnum, auto

import numpy as np

from metric_broker.model import limits
from metric_broker.model.addresses import ADDRESS_FORMAT, GROUP_FORMAT, get_group
from metric_broker.model.claims import describe_missing_claim
from metric_broker.model.dtypes import FLOAT, YType, describe_invalid_dtype, get_dtype
from metric_broker.model.errors import ErrorCode
from metric_broker.model.ops import OpType
from metric_broker.model.times import TIME_FORMAT, TIME_RANGE


class OpError(IntEnum):
    """In the order of the checks: where several apply, the lowest is reported."""

    NONE = 0
    # Structure
    NOT_OPS = auto()
    TOO_MANY_OPS = auto()
    TOO_DEEP = auto()
    UNKNOWN_OP = auto()
    UNKNOWN_FIELD = auto()
    ADDRESS = auto()
    GROUP = auto()
    ACK = auto()
    # Dtype, then claim
    DTYPE = auto()
    CLAIM = auto()
    # Values
    X_UNEXPECTED = auto()
    X_FORMAT = auto()
    X_RANGE = auto()
    Y_FORMAT = auto()
    Y_RANGE = auto()
    SINCE_FORMAT = auto()
    SINCE_CONFLICT = auto()
    # The op was valid
    SUBSCRIPTIONS = auto()
    QUOTA = auto()
    NOT_STORED = auto()
    SKIPPED = auto()
    """Another op of an all-or-none request failed. It gets no reply and no audit entry."""


_CODES = {
    OpError.TOO_MANY_OPS: ErrorCode.LIMIT,
    OpError.TOO_DEEP: ErrorCode.LIMIT,
    OpError.UNKNOWN_OP: ErrorCode.UNKNOWN_OP,
    OpError.CLAIM: ErrorCode.FORBIDDEN,
    OpError.SUBSCRIPTIONS: ErrorCode.LIMIT,
    OpError.QUOTA: ErrorCode.LIMIT,
    OpError.NOT_STORED: ErrorCode.INTERNAL,
    OpError.SKIPPED: 0,
    OpError.NONE: 0,
}
CODE_BY_OP_ERROR = np.array([_CODES.get(op_error, ErrorCode.BAD_REQUEST) for op_error in OpError], np.uint8)

_FIXED_MESSAGES: dict[int, str] = {
    OpError.NOT_OPS: "A message must be a non-empty JSON array of op objects",
    OpError.TOO_MANY_OPS: f"A message holds at most {limits.OPS_PER_MESSAGE} ops: split it",
    OpError.TOO_DEEP: f"A field is nested over {limits.JSON_DEPTH} levels deep",
    OpError.ADDRESS: f"address {ADDRESS_FORMAT}",
    OpError.GROUP: f"group {GROUP_FORMAT}",
    OpError.ACK: "ack must be true or false",
    OpError.SINCE_FORMAT: 'since must be a seq as a decimal string, "latest" or "now"',
    OpError.SINCE_CONFLICT: "since must be the same throughout a message, and that message can hold no pub",
    OpError.SUBSCRIPTIONS: (
        f"A connection holds at most {limits.SUBSCRIPTIONS_PER_CONNECTION} subscriptions: subscribe to whole Groups"
    ),
    OpError.QUOTA: "This message exceeds the sandbox's quota of points or subscriptions",
    OpError.NOT_STORED: "The point was not stored, as the broker can't write now (see /health): send it again later",
}


def describe_op_error(op_error: int, op_type: int, address: int) -> str:
    if op_error in _FIXED_MESSAGES:
        return _FIXED_MESSAGES[op_error]
    if op_error == OpError.DTYPE:
        return describe_invalid_dtype(address)
    if op_error == OpError.CLAIM:
        return describe_missing_claim("P" if op_type == OpType.PUB else "S", get_group(address))
    dtype = get_dtype(address)
    x, y = dtype.x, dtype.y
    if op_error == OpError.X_UNEXPECTED:
        return f"x must be left out: the server sets it ({x.name}). To send your own time, use a cts Tag"
    if op_error == OpError.X_FORMAT:
        return f"x {TIME_FORMAT}" if x.is_time else f"x must be a number ({x.name})"
    if op_error == OpError.X_RANGE:
        return f"x {TIME_RANGE}" if x.is_time else f"x must be finite, within ±{np.finfo(x.numpy).max:g} ({x.name})"
    return f"y must be {_describe_format(y) if op_error == OpError.Y_FORMAT else _describe_range(y)} ({y.name})"


def _describe_format(y: YType) -> str:
    if y.is_string_in_json:
        return "a decimal string"
    return "a number" if y.kind == FLOAT else "a whole number"


def _describe_range(y: YType) -> str:
    if y.kind == FLOAT:
        return f"finite, within ±{np.finfo(y.numpy).max:g}"
    return f"from {np.iinfo(y.numpy).min} to {np.iinfo(y.numpy).max}"

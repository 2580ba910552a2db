"""Validates ops in one order for every encoding: structure (done by the decoder), dtype, claim, values."""

import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from metric_broker.broker.delivery.subscriber import Subscriber, build_subscription_key
from metric_broker.broker.write.batch import Batch
from metric_broker.kernels.decorators import Ints, Record, inline_kernel, kernel
from metric_broker.model import dtypes, limits
from metric_broker.model.addresses import get_group
from metric_broker.model.batch import NO_X, Ops
from metric_broker.model.claims import Principal
from metric_broker.model.dtypes import get_dtype_code, get_x_digit, get_y_kind
from metric_broker.model.numbers import is_finite, toggle_sort_key
from metric_broker.model.op_errors import OpError
from metric_broker.model.ops import OpType


def validate_ops(ops: Ops, principals: Sequence[Principal], sender_of_message: Ints) -> int:
    """Set each op's error and key id, and return the number of ops that are not valid pubs."""
    tables, starts = bytearray(), dict.fromkeys(principals, 0)
    for principal in starts:
        starts[principal] = len(tables) // 8
        tables += principal.key_id.to_bytes(8, sys.byteorder) + principal.permissions.packed_edges
    table_of_sender = np.fromiter(map(starts.__getitem__, principals), np.int64, len(principals))
    return _validate_ops(ops, sender_of_message, table_of_sender, np.frombuffer(tables, np.int64))


def validate_subscriptions(batch: Batch) -> None:
    """Apply the checks that span several ops."""
    ops = batch.ops
    rows = find_subscription_rows(ops)
    since_rows = rows[ops["has_since"][rows]]
    if len(since_rows):
        messages, since = ops["message"][since_rows], ops["x"][since_rows]
        differs_from_first = since != since[messages.searchsorted(messages)]
        shares_message_with_pub = np.isin(messages, ops["message"][ops["op_type"] == OpType.PUB])
        ops["error"][since_rows[differs_from_first | shares_message_with_pub]] = OpError.SINCE_CONFLICT
        rows = find_subscription_rows(ops)

    rows_by_subscriber: defaultdict[Subscriber, list[int]] = defaultdict(list)
    for row, sender in zip(rows.tolist(), batch.sender_of_message[ops["message"][rows]].tolist(), strict=True):
        if subscriber := batch.senders[sender].subscriber:
            rows_by_subscriber[subscriber].append(row)
    for subscriber, subscriber_rows in rows_by_subscriber.items():
        if subscriber.subscription_count + len(subscriber_rows) > limits.SUBSCRIPTIONS_PER_CONNECTION:
            _reject_excess_subscriptions(ops, subscriber_rows, subscriber)
        if len(since_rows):
            resume_rows = np.array(subscriber_rows)[ops["has_since"][subscriber_rows]]
            ops["error"][resume_rows[max(subscriber.resume_capacity, 0) :]] = OpError.SUBSCRIPTIONS


def _reject_excess_subscriptions(ops: Ops, rows: list[int], subscriber: Subscriber) -> None:
    count, is_subscribed = subscriber.subscription_count, dict[int, bool]()
    for row in rows:
        op_type = OpType(ops[row]["op_type"])
        subscription_key = build_subscription_key(op_type, int(ops[row]["address"]))
        subscribes = op_type in (OpType.SUB, OpType.SUB_GROUP)
        growth = subscribes - is_subscribed.get(subscription_key, subscription_key in subscriber.subscriptions.active)
        if growth > 0 and count >= limits.SUBSCRIPTIONS_PER_CONNECTION:
            ops[row]["error"] = OpError.SUBSCRIPTIONS
        else:
            count, is_subscribed[subscription_key] = count + growth, subscribes


def find_subscription_rows(ops: Ops) -> Ints:
    return np.flatnonzero((ops["op_type"] != OpType.PUB) & (ops["error"] == 0))


def is_valid_pub(ops: Ops) -> NDArray[np.bool_]:
    return np.asarray((ops["op_type"] == OpType.PUB) & (ops["error"] == 0))


@inline_kernel
def _contains_group(edges: Ints, low: int, high: int, group: int) -> bool:
    """Return whether `group` lies in one of the ranges whose boundaries are `edges[low:high]`."""
    start = low
    while low < high:
        middle = low + high >> 1
        low, high = (middle + 1, high) if edges[middle] <= group else (low, middle)
    return low - start & 1 == 1


@inline_kernel
def _check_values(op: Record) -> int:
    """Return the error of a value that is out of range. The binary decoder accepts every bit pattern."""
    x_digit = get_x_digit(op["address"])
    if x_digit > dtypes.SNS and not (op["x"] >= 0 if x_digit == dtypes.CTS else is_finite(toggle_sort_key(op["x"]))):
        op["x"] = NO_X
        return OpError.X_RANGE.value
    return OpError.Y_RANGE.value if get_y_kind(op["address"]) == dtypes.FLOAT and not is_finite(op["y"]) else 0


@kernel
def _validate_ops(ops: Ops, sender_of_message: Ints, table_of_sender: Ints, tables: Ints) -> int:
    """Each principal's table is its key id, followed by its `packed_edges`."""
    other_count = 0
    for op in ops:
        table, op_type, error = table_of_sender[sender_of_message[op["message"]]], op["op_type"], int(op["error"])
        op["key"] = tables[table]
        if not error or error > OpError.CLAIM:
            if op_type == OpType.PUB and not error:
                error = _check_values(op)
            needs_claim = op_type != OpType.UNSUB and op_type != OpType.UNSUB_GROUP
            low, high = table + 3, table + 3 + tables[table + 1]
            if op_type != OpType.PUB:
                low, high = high, high + tables[table + 2]
            # An op on a Group has Tag 0, whose dtype is valid.
            if not dtypes.IS_VALID[get_dtype_code(op["address"])]:
                error = OpError.DTYPE.value
            elif needs_claim and not _contains_group(tables, low, high, get_group(op["address"])):
                error = OpError.CLAIM.value
            op["error"] = error
        other_count += error != 0 or op_type != OpType.PUB
    return other_count

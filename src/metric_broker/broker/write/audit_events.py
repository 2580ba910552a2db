"""Builds audit events: the entries of the audit log other than stored points."""

from collections import Counter

import numpy as np

from metric_broker.broker.write.point_order import PointOrder
from metric_broker.model import limits
from metric_broker.model.addresses import make_address
from metric_broker.model.batch import NO_X, Ops
from metric_broker.model.op_errors import CODE_BY_OP_ERROR, OpError
from metric_broker.model.ops import OpType
from metric_broker.store.journal import record
from metric_broker.store.journal.record import EVENT, NO_EVENTS, Events

_SCOPE_BY_OP_TYPE = np.array([record.ADDRESS if op_type.has_tag else record.GROUP for op_type in OpType])


def build_op_events(ops: Ops, order: PointOrder) -> Events:
    """Return an event for every `:error`, and for the `:ok` of subscription ops. Acked points need none."""
    is_pub = ops["op_type"] == OpType.PUB
    is_audited = (CODE_BY_OP_ERROR[ops["error"]] != 0) | (ops["ack"] & ~is_pub)
    rows = np.flatnonzero(is_audited & (ops["op_type"] != OpType.NONE))
    audited_ops, events = ops.take(rows), np.zeros(len(rows), EVENT)
    for name in ("address", "key", "op_type"):
        events[name] = audited_ops[name]
    is_unreadable = np.isin(audited_ops["error"], (OpError.ADDRESS, OpError.GROUP, OpError.UNKNOWN_FIELD))
    events["scope"] = np.where(is_unreadable, record.NO_GROUP, _SCOPE_BY_OP_TYPE[audited_ops["op_type"]])
    events["x"] = np.where(is_pub[rows] & (audited_ops["error"] != OpError.DTYPE), audited_ops["x"], NO_X)
    events["code"], events["count"] = CODE_BY_OP_ERROR[audited_ops["error"]], 1
    events["points_before"] = order.count_points_before(rows)
    return events


def build_change_event(key_id: int, op_type: OpType, group: int | None, address: int | None, code: int = 0) -> Events:
    """Return the event of a purge, or of a change of settings or keys. `address` takes precedence over `group`."""
    scope = record.ADDRESS if address is not None else record.GROUP if group is not None else record.NO_GROUP
    target = make_address(group or 0) if address is None else address
    return np.array([(NO_X, target, key_id, 0, 1, op_type, code, scope)], EVENT)


class ErrorEventLimiter:
    """Prevents one key from filling a Domain's disk with errors: those over the limit for a second are only counted."""

    def __init__(self) -> None:
        self._error_counts: Counter[int] = Counter()
        self._first_dropped: dict[int, Events] = {}

    def admit(self, events: Events) -> Events:
        is_error = events["code"] != 0
        is_kept = np.ones(len(events), np.bool_)
        key_ids, counts = np.unique(events["key"][is_error], return_counts=True)
        for key_id, count in zip(key_ids.tolist(), counts.tolist(), strict=True):
            capacity = max(0, limits.AUDITED_REFUSALS_PER_SECOND - self._error_counts[key_id])
            self._error_counts[key_id] += count
            if count > capacity:
                dropped_rows = np.flatnonzero(is_error & (events["key"] == key_id))[capacity:]
                is_kept[dropped_rows] = False
                self._first_dropped.setdefault(key_id, events[dropped_rows[:1]])
        return events[is_kept]

    def build_overflow_events(self) -> Events:
        """Return, for each key over the limit, its first dropped event with the count of all dropped ones."""
        for key_id, event in self._first_dropped.items():
            event["count"], event["points_before"] = self._error_counts[key_id] - limits.AUDITED_REFUSALS_PER_SECOND, 0
        return np.concatenate([NO_EVENTS, *self._first_dropped.values()])

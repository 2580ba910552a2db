"""`GET /audit`."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from fastapi import Query, Request
from msgspec import Meta, Struct
from numpy.typing import NDArray

from metric_broker.model import limits
from metric_broker.model.addresses import MAX_GROUP, Ranges, format_address, format_group, make_address
from metric_broker.model.batch import NO_X
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.errors import BadRequestError, ForbiddenError, quote_value
from metric_broker.model.numbers import MIN
from metric_broker.model.ops import OpType
from metric_broker.model.times import format_time
from metric_broker.query.axis import Bounds, format_x
from metric_broker.query.context import QueryContext
from metric_broker.server.http.context import Authorized, RequestContext
from metric_broker.server.http.query_responses import run_query
from metric_broker.server.http.routes.series import Groups
from metric_broker.server.http.routing import Routes, Time
from metric_broker.store.audit.audit_log import AuditCursor
from metric_broker.store.audit.entries import (
    ATTRIBUTES,
    COUNT,
    DETAIL,
    ERROR_CODES,
    GROUP,
    NO_DETAIL,
    ORDINAL,
    TIME,
    WITHOUT_GROUP,
    AuditEntries,
    Detail,
    EntryAttributes,
    X,
)
from metric_broker.store.credentials import read_revoked_key_names
from metric_broker.store.journal import record

routes = Routes("/api/{domain}/metric", "Audit log")

_OP_TYPES_BY_FLAG = {
    "P": (OpType.PUB,),
    "S": (OpType.SUB, OpType.SUB_GROUP, OpType.UNSUB, OpType.UNSUB_GROUP),
    "W": (OpType.PURGE, OpType.SETTINGS),
}
_OP_TYPES_BY_TEXT = {op_type.text: op_type for op_type in OpType if op_type != OpType.NONE}
_PAGE_PATTERN = re.compile(r"([0-9]{1,19})_(-1|[0-9]{1,5})_([0-9]{1,9})")
_MAX_DETAIL_BYTES_PER_PAGE = 16 * limits.MIB


class AuditEntry(Struct, omit_defaults=True):
    at: Time
    key: Annotated[str, Meta(description="The id of the key, also where one of its tokens was used")]
    key_name: str | None
    op: str
    group: str | None
    address: str | None = None
    x: Time | float | None = None
    code: str | None = None
    count: Annotated[int | None, Meta(description="On an entry that stands for several errors")] = None
    detail: Annotated[dict[str, Any] | None, Meta(description="What a purge, settings or key entry changed")] = None


class AuditPage(Struct):
    entries: list[AuditEntry]
    next: str | None


class _EntryFilter:
    """The entries that a request selects and its credential may see."""

    def __init__(
        self, context: RequestContext, groups: str | None, op: str | None, code: str | None, key: str | None
    ) -> None:
        groups_by_flag = context.permissions.audit_groups
        allowed_groups = groups_by_flag["P"] | groups_by_flag["S"] | groups_by_flag["W"]
        self._groups = allowed_groups if groups is None else Ranges.from_text(groups, "groups")
        if missing := self._groups - allowed_groups:
            raise ForbiddenError(f"Missing audit_flags on Group {format_group(missing.spans[0][0])}")
        if not allowed_groups:
            raise ForbiddenError("The audit log needs a claim with audit_flags")
        self._groups_by_flag = {flag: groups_by_flag[flag] & self._groups for flag in _OP_TYPES_BY_FLAG}
        self._includes_null_group = context.principal.admin and groups is None
        self._op_type, self._is_error = _parse_op(op)
        self._code = None if code is None else _parse_code(code)
        self._key_id = None if key is None else _parse_key_id(key)

    def contains_group(self, group: int) -> bool:
        return self._includes_null_group if group == WITHOUT_GROUP else group in self._groups

    def select_entries(self, entries: AuditEntries) -> NDArray[np.bool_]:
        groups, attributes = entries[GROUP], EntryAttributes.unpack(entries[ATTRIBUTES])
        is_selected: NDArray[np.bool_] = (groups == WITHOUT_GROUP) & self._includes_null_group
        for flag, op_types in _OP_TYPES_BY_FLAG.items():
            is_selected |= self._groups_by_flag[flag].mask(groups) & np.isin(attributes.op_type, op_types)
        for values, expected in (
            (attributes.op_type, self._op_type),
            (attributes.code != 0, self._is_error),
            (attributes.code, self._code),
            (attributes.key_id, self._key_id),
        ):
            if expected is not None:
                is_selected &= values == expected
        return is_selected


def _parse_op(text: str | None) -> tuple[OpType | None, bool | None]:
    """Return the op type, and whether errors are selected; None selects all."""
    if text is None:
        return None, None
    name, separator, outcome = text.partition(":")
    if not name and outcome in ("ok", "error"):
        return None, outcome == "error"
    if name not in _OP_TYPES_BY_TEXT or (separator and outcome not in ("ok", "error")):
        raise BadRequestError(
            f"op ({quote_value(text)}) must be one of {', '.join(_OP_TYPES_BY_TEXT)}, optionally with :ok or :error"
        )
    return _OP_TYPES_BY_TEXT[name], outcome == "error" if separator else None


def _parse_code(text: str) -> int:
    if text not in ERROR_CODES:
        raise BadRequestError(f"code ({quote_value(text)}) must be one of {', '.join(filter(None, ERROR_CODES))}")
    return ERROR_CODES.index(text)


def _parse_key_id(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        # The value is not quoted, because it may be a secret that was mistaken for the id.
        raise BadRequestError("key must be the id of a key, a decimal number as in GET /keys")
    return int(text)


def _parse_page(page: str) -> AuditCursor:
    if not (match := _PAGE_PATTERN.fullmatch(page)):
        raise BadRequestError(f"page ({quote_value(page)}) must be the `next` of a response to the same request")
    return int(match[1]), int(match[2]), int(match[3])


def _format_entries(context: RequestContext, entries: AuditEntries, details: list[Detail]) -> Iterator[AuditEntry]:
    attributes = EntryAttributes.unpack(entries[ATTRIBUTES])
    key_names = {key_id: key.name for key_id, key in list(context.domain.keys.items())}
    revoked_ids = set(attributes.key_id.tolist()) - key_names.keys()
    key_names |= read_revoked_key_names(context.broker.store.database, context.domain.id, revoked_ids)
    columns = (column.tolist() for column in (*entries[[TIME, GROUP, X, COUNT, DETAIL]], *attributes))
    for time, group, x, count, detail_index, key_id, tag, op_type, code, scope in zip(*columns, strict=True):
        yield AuditEntry(
            at=format_time(time),
            key=str(key_id),
            key_name=key_names.get(key_id),
            op=f"{OpType(op_type).text}:{'error' if code else 'ok'}",
            group=None if scope == record.NO_GROUP else format_group(group),
            address=format_address(make_address(group, tag)) if scope == record.ADDRESS else None,
            x=None if x == NO_X else format_x(x, get_dtype(tag).x),
            code=ERROR_CODES[code],
            count=count if count > 1 else None,
            detail=None if detail_index == NO_DETAIL else msgspec.json.decode(details[detail_index].json),
        )


def _count_page_entries(entries: AuditEntries, details: list[Detail], limit: int) -> int:
    """Return how many entries fit in a page: `limit`, or fewer if their details are large."""
    sizes = np.array([*(len(detail.json) for detail in details), 0])[entries[DETAIL]]  # NO_DETAIL selects the 0
    return min(limit, int(sizes.cumsum().searchsorted(_MAX_DETAIL_BYTES_PER_PAGE, "right")))


@routes.add("GET", "/audit")
async def read_audit(
    context: Authorized,
    request: Request,
    groups: Groups = None,
    from_: Annotated[str | None, Query(alias="from")] = None,
    until: str | None = None,
    op: Annotated[str | None, Query(examples=["pub:error"], description="An op, :ok or :error, or both")] = None,
    code: Annotated[str | None, Query(examples=["forbidden"], description="Only errors with this code")] = None,
    key: Annotated[str | None, Query(description="Only the entries of the key with this id")] = None,
    limit: Annotated[int, Query(ge=1, le=limits.ENTRIES_PER_PAGE)] = 1000,
    page: str | None = None,
) -> AuditPage:
    """Newest first. Needs `audit_flags`, which also decide the ops shown."""
    entry_filter, bounds = _EntryFilter(context, groups, op, code, key), Bounds.parse(from_, until)
    before = min((bounds.last_x, MAX_GROUP + 1, 0), _parse_page(page) if page is not None else (-MIN, 0, 0))

    def read_page(query_context: QueryContext) -> AuditPage:
        def select_entries(entries: AuditEntries) -> NDArray[np.bool_]:
            query_context.token.check()  # a filter that matches little scans the whole log
            return entry_filter.select_entries(entries)

        details: list[Detail] = []
        entries = context.domain_store.audit.read_newest(
            limit + 1, bounds.first_x, before, entry_filter.contains_group, select_entries, details
        )
        count = _count_page_entries(entries, details, limit)
        cursor = entries[[TIME, GROUP, ORDINAL], count - 1] if entries.shape[1] > count else None
        next_page = None if cursor is None else "_".join(map(str, cursor))
        return AuditPage(list(_format_entries(context, entries[:, :count], details)), next_page)

    return await run_query(context, request, read_page)

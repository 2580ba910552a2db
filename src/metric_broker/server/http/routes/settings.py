"""Groups, defaults and discriminations."""

import asyncio
from collections.abc import Callable, Container
from typing import Annotated, Any

from fastapi import Path
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict

from metric_broker.broker.settings import Detail, SettingsService, can_read_discrimination, require_discrimination
from metric_broker.model import limits
from metric_broker.model.addresses import format_address, format_group, parse_group
from metric_broker.model.errors import BadRequestError, ForbiddenError, quote_value
from metric_broker.model.numbers import MAX
from metric_broker.model.ops import OpType
from metric_broker.server.http.context import Authorized, RequestContext
from metric_broker.server.http.preconditions import ConditionalBody
from metric_broker.server.http.routing import Name, Routes
from metric_broker.store.metadata.documents import Discrimination, GroupSettings, Retention

routes = Routes("/api/{domain}/metric", "Settings")

# Without these examples, /docs would offer a body that keeps one point for one day.
Days = Annotated[int, Meta(ge=1, le=limits.RETENTION_DAYS, examples=[limits.RETENTION_DAYS])]
MaxPoints = Annotated[int, Meta(ge=1, le=MAX, examples=[10**12])]
GroupInPath = Annotated[str, Path(examples=["000C"])]
NameInPath = Annotated[str, Path(min_length=1, max_length=limits.DISCRIMINATION_NAME_CHARACTERS)]


class DefaultsBody(ConditionalBody):
    retention_days: Days | UnsetType = UNSET
    max_points: MaxPoints | UnsetType | None = UNSET


class GroupBody(ConditionalBody):
    name: Name | UnsetType | None = UNSET
    retention_days: Days | UnsetType | None = UNSET
    max_points: MaxPoints | UnsetType | None = UNSET


class GroupInfo(Struct):
    group: str
    name: str | None
    retention_days: int | None
    max_points: int | None
    effective: Retention


class GroupList(Struct):
    groups: list[GroupInfo]


class DiscriminationBody(ConditionalBody):
    items: Annotated[dict[str, Name], Meta(max_length=limits.DISCRIMINATION_ITEMS, examples=[{"1": "HOT"}])]


class DiscriminationInfo(Struct):
    name: str
    items: dict[int, str]
    address: Annotated[str, Meta(description="Only for text states: their Tag")] | UnsetType = UNSET


class DiscriminationList(Struct):
    discriminations: list[DiscriminationInfo]


async def apply_change(
    caller: RequestContext,
    change: Callable[[SettingsService], Detail],
    group: int | None = None,
    address: int | None = None,
    precondition: Callable[[], None] | None = None,
) -> None:
    """Run `change` in a thread, and record it in the audit log with the detail that it returns."""
    async with caller.broker.audit.log_change(
        caller.principal, OpType.SETTINGS, group=group, address=address
    ) as detail:
        detail |= await asyncio.to_thread(change, SettingsService(caller.broker.store, caller.principal, precondition))


def redact_unreadable_fields[Info: Struct](
    caller: RequestContext, group: int, info: Info, visible_fields: Container[str]
) -> Info | dict[str, Any]:
    """Without S on `group`, keep only `visible_fields`, so that an empty PUT is no way to read names and labels."""
    if group in caller.permissions.groups["S"]:
        return info
    return {name: value for name, value in asdict(info).items() if name in visible_fields}


# Groups and defaults


def _describe_group(caller: RequestContext, group: int) -> GroupInfo:
    own = caller.domain.groups.get(group, GroupSettings())
    effective = caller.domain.get_retention(group)
    return GroupInfo(format_group(group), own.name, own.retention_days, own.max_points, effective)


@routes.add("GET", "/groups")
def list_groups(caller: Authorized) -> GroupList:
    """The readable Groups that have points or settings."""
    readable = caller.select_readable_groups(None)
    groups = {*caller.domain_store.reader.list_groups().tolist(), *list(caller.domain.groups)}
    return GroupList([_describe_group(caller, group) for group in sorted(groups) if group in readable])


@routes.add("GET", "/groups/{group}")
async def show_group(caller: Authorized, group: GroupInPath) -> GroupInfo:
    """Needs S."""
    caller.permissions.require("S", number := parse_group(group))
    return _describe_group(caller, number)


@routes.add("PUT", "/groups/{group}", response_type=GroupInfo)
async def change_group(caller: Authorized, group: GroupInPath, body: GroupBody) -> GroupInfo | dict[str, Any]:
    """Sets the fields given, keeps the others, and clears those that are null. Needs W."""
    number = parse_group(group)

    def check_group() -> None:
        if body.is_conditional:
            caller.permissions.require("S", number)
            body.check_expected(f"Group {format_group(number)}", _describe_group(caller, number))

    changes = body.to_changes()
    await apply_change(caller, lambda settings: settings.update_group(number, changes), number, None, check_group)
    visible_fields = {"group", "retention_days", "max_points", "effective", *changes}
    return redact_unreadable_fields(caller, number, _describe_group(caller, number), visible_fields)


@routes.add("DELETE", "/groups/{group}", 204)
async def delete_group(caller: Authorized, group: GroupInPath) -> None:
    """Removes settings, never points: rejected if the defaults would keep less. Needs W."""
    number = parse_group(group)
    await apply_change(caller, lambda settings: settings.delete_group(number), group=number)


@routes.add("GET", "/defaults")
async def show_defaults(caller: Authorized) -> Retention:
    """What a Group without a `retention_days` of its own follows."""
    return caller.domain.defaults


@routes.add("PUT", "/defaults")
async def change_defaults(caller: Authorized, body: DefaultsBody) -> Retention:
    """Needs an admin key."""
    await apply_change(
        caller,
        lambda settings: settings.update_defaults(body.to_changes()),
        precondition=lambda: body.check_expected("the defaults", caller.domain.defaults),
    )
    return caller.domain.defaults


# Discriminations


def _require_some_claim(caller: RequestContext) -> None:
    if not (caller.permissions.groups["S"] or caller.permissions.groups["W"]):
        raise ForbiddenError("Reading discriminations needs the S or W claim on some Group")


def parse_items(items: dict[str, str], field: str) -> dict[int, str]:
    """Return the texts by state code, in ascending order."""
    parsed: dict[int, str] = {}
    for code, text in items.items():
        if not (code.isascii() and code.isdigit() and len(code) <= 20 and int(code) < 2**64):
            raise BadRequestError(f"{field}: the key {quote_value(code)} must be an integer from 0 to {2**64 - 1}")
        if parsed.setdefault(int(code), text) != text:
            raise BadRequestError(f"{field}: the key {int(code)} is given twice")
    return dict(sorted(parsed.items()))


def _describe_discrimination(name: str, discrimination: Discrimination) -> DiscriminationInfo:
    address = discrimination.address
    return DiscriminationInfo(name, discrimination.items, UNSET if address is None else format_address(address))


@routes.add("GET", "/discriminations")
def list_discriminations(caller: Authorized) -> DiscriminationList:
    """The dictionaries that give discrete values their texts. A Tag's text states need S on its Group."""
    _require_some_claim(caller)
    return DiscriminationList(
        [
            _describe_discrimination(name, discrimination)
            for name, discrimination in sorted(caller.domain.discriminations.copy().items())
            if can_read_discrimination(caller.permissions, discrimination)
        ]
    )


@routes.add("GET", "/discriminations/{name:path}")
async def show_discrimination(caller: Authorized, name: NameInPath) -> DiscriminationInfo:
    _require_some_claim(caller)
    return _describe_discrimination(name, require_discrimination(caller.domain, caller.permissions, name))


@routes.add("PUT", "/discriminations/{name:path}")
async def change_discrimination(caller: Authorized, name: NameInPath, body: DiscriminationBody) -> DiscriminationInfo:
    """Replaces its items. Needs W on some Group, and on every Group that links it."""
    items = parse_items(body.items, "items")

    def check_discrimination() -> None:
        if body.is_conditional:
            _require_some_claim(caller)
            stored = caller.domain.discriminations.get(name)
            is_readable = stored is not None and can_read_discrimination(caller.permissions, stored)
            current = _describe_discrimination(name, stored) if stored and is_readable else None
            body.check_expected(f"the discrimination {quote_value(name)}", current)

    await apply_change(
        caller, lambda settings: settings.put_discrimination(name, items), precondition=check_discrimination
    )
    return DiscriminationInfo(name, items)


@routes.add("DELETE", "/discriminations/{name:path}", 204)
async def delete_discrimination(caller: Authorized, name: NameInPath) -> None:
    """Rejected while a Tag links it."""
    await apply_change(caller, lambda settings: settings.delete_discrimination(name))

"""The settings of Tags, and their allocation."""

import asyncio
from collections.abc import Mapping
from functools import partial
from itertools import batched, groupby, starmap
from typing import Annotated, Any

import numpy as np
from fastapi import Path, Request
from msgspec import UNSET, Meta, Struct, UnsetType

from metric_broker.broker.settings import Detail, SettingsService, get_default_interpolation, require_text_access
from metric_broker.ingest.resolver import UNRESOLVED, SourceResolver
from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges, format_address, get_group, parse_address
from metric_broker.model.dtypes import get_dtype, parse_dtype
from metric_broker.model.errors import BadRequestError, BrokerError
from metric_broker.model.ops import OpType
from metric_broker.model.text_states import TEXT_STATE_DTYPE
from metric_broker.server.http.context import Authorized, RequestContext
from metric_broker.server.http.preconditions import ConditionalBody
from metric_broker.server.http.routes.settings import apply_change, parse_items, redact_unreadable_fields
from metric_broker.server.http.routing import Body, HexRanges, Name, Routes
from metric_broker.store.metadata.documents import Interpolation, TagSettings
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.metadata.text_states import get_text_states

routes = Routes("/api/{domain}/metric", "Settings")

_AUDIT_ENTRIES_PER_COMMIT = 100

AddressInPath = Annotated[str, Path(examples=["000C:3E01"])]
Source = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARACTERS)]
Labels = Annotated[dict[str, str], Meta(examples=[{"site": "A"}], description="Replaces all of the Tag's labels")]
StateText = Annotated[str, Meta(max_length=limits.TEXT_STATE_CHARACTERS)]


class TagBody(ConditionalBody):
    name: Name | UnsetType | None = UNSET
    unit: Name | UnsetType | None = UNSET
    interpolation: Interpolation | UnsetType | None = UNSET
    discrimination: Name | UnsetType | None = UNSET
    metric: Name | UnsetType | None = UNSET
    labels: Labels | UnsetType | None = UNSET
    max_gap: Annotated[str, Meta(examples=["10m"])] | float | UnsetType | None = UNSET
    source: Annotated[Source, Meta(description="Only where the Tag has none")] | UnsetType | None = UNSET
    texts: Annotated[dict[str, StateText], Meta(description="Text states to add, by key")] | UnsetType | None = UNSET


class TagChange(TagBody, kw_only=True):
    address: Annotated[str, Meta(examples=["000C:3E01"])]


class TagsBody(Body):
    tags: Annotated[list[TagChange], Meta(min_length=1, max_length=limits.TAGS_PER_CHANGE)]


class TagInfo(Struct):
    address: str
    dtype: str
    name: str | None
    unit: str | None
    interpolation: Interpolation
    discrimination: str | None
    source: str | None
    metric: str | None
    labels: dict[str, str]
    max_gap: str | float | None
    text_states: Annotated[bool, Meta(description="Whether `discrimination` is the Tag's own")]


class TagList(Struct):
    tags: list[TagInfo]


class SourceBody(Body):
    source: Source
    metric: Name | None = None
    labels: dict[str, str] | None = None
    name: Name | None = None
    unit: Name | None = None
    texts: Annotated[list[str], Meta(description=f"Text states to add; needs {TEXT_STATE_DTYPE}")] | None = None


class AllocateBody(Body):
    groups: HexRanges
    dtype: Annotated[str, Meta(examples=["cts_f64"], max_length=20)]
    sources: Annotated[list[Source | SourceBody], Meta(min_length=1, max_length=limits.ENTRIES_PER_PAGE)]


class Allocated(Struct, omit_defaults=True):
    addresses: list[str]
    texts: list[dict[str, int] | None] | None = None
    """For each source that gave `texts`, the key of each text that could be stored."""


def list_tag_fields(domain: Domain, addresses: Ints) -> list[tuple[Any, ...]]:
    """Return the fields of `TagInfo`, in order, for each address."""
    return [
        (
            format_address(address),
            get_dtype(address).name,
            tag.name,
            tag.unit,
            tag.interpolation or get_default_interpolation(address),
            tag.discrimination,
            tag.source,
            tag.metric,
            tag.labels,
            tag.max_gap,
            get_text_states(domain, tag.discrimination) is not None,
        )
        for address, tag in zip(addresses.tolist(), domain.tags.get_many(addresses), strict=True)
    ]


def _describe_tags(domain: Domain, addresses: list[int]) -> list[TagInfo]:
    return [TagInfo(*fields) for fields in list_tag_fields(domain, np.array(addresses, np.int64))]


def _describe_changed_tags(
    caller: RequestContext, changes_by_address: dict[int, dict[str, Any]]
) -> list[TagInfo | dict[str, Any]]:
    infos = _describe_tags(caller.domain, list(changes_by_address))
    return [
        redact_unreadable_fields(caller, get_group(address), info, {"address", "dtype", *changes})
        for (address, changes), info in zip(changes_by_address.items(), infos, strict=True)
    ]


def _check_expected(caller: RequestContext, bodies: Mapping[int, TagBody]) -> None:
    addresses = [address for address, body in bodies.items() if body.is_conditional]
    for group in set(map(get_group, addresses)):
        caller.permissions.require("S", group)
    for address, info in zip(addresses, _describe_tags(caller.domain, addresses), strict=True):
        bodies[address].check_expected(f"Tag {info.address}", info)


def _parse_changes(body: TagBody) -> dict[str, Any]:
    changes = body.to_changes()
    changes.pop("address", None)
    if changes.get("texts"):
        changes["texts"] = parse_items(changes["texts"], "texts")
    return changes


async def _log_changes(caller: RequestContext, details: dict[int, Detail]) -> None:
    """Write one audit entry for each Group, since its readers may see no other Group's."""

    async def log_group(group: int, addresses: list[int]) -> None:
        address = addresses[0] if len(addresses) == 1 else None
        detail = (
            {format_address(number): details[number] for number in addresses} if address is None else details[address]
        )
        await caller.broker.audit.log_entry(caller.principal, OpType.SETTINGS, detail, group=group, address=address)

    groups = [(group, list(addresses)) for group, addresses in groupby(sorted(details), get_group)]
    for batch in batched(groups, _AUDIT_ENTRIES_PER_COMMIT, strict=False):
        await asyncio.gather(*starmap(log_group, batch))


@routes.add("POST", "/tags/allocate")
def allocate_tags(caller: Authorized, request: Request, body: AllocateBody) -> Allocated:
    """The Tag that each source already has in these Groups, or else the first unused one, named after it. Needs P.

    A source's other fields apply only to a new Tag. `texts` needs S too.
    """
    groups, dtype = Ranges.from_json(body.groups, "groups"), parse_dtype(body.dtype)
    sources = [SourceBody(source) if isinstance(source, str) else source for source in body.sources]
    has_texts = any(source.texts is not None for source in sources)
    if has_texts and dtype.name != TEXT_STATE_DTYPE:
        raise BadRequestError(f'texts needs the dtype "{TEXT_STATE_DTYPE}"; received "{dtype.name}"')
    if has_texts:
        require_text_access(caller.permissions, groups)
    tags = [
        TagSettings(
            name=source.name, unit=source.unit, source=source.source, metric=source.metric, labels=source.labels or {}
        )
        for source in sources
    ]
    resolver: SourceResolver = request.app.state.resolver
    addresses = resolver.resolve(caller.principal, groups, dtype, tags, all_or_none=True)
    result = Allocated(list(map(format_address, addresses.tolist())))
    if has_texts:
        texts = [text for source in sources for text in source.texts or ()]
        text_addresses = addresses.repeat([len(source.texts or ()) for source in sources])
        codes = iter(resolver.encode_texts(caller.principal, text_addresses, texts).tolist())
        result.texts = [
            None
            if source.texts is None
            else {text: code for text in source.texts if (code := next(codes)) != UNRESOLVED}
            for source in sources
        ]
    return result


@routes.add("PUT", "/tags", response_type=TagList)
async def change_tags(caller: Authorized, body: TagsBody) -> dict[str, Any]:
    """Changes several Tags as `PUT /tags/{address}` does, all or none. Needs W on each."""
    changes_by_address: dict[int, dict[str, Any]] = {}
    for index, change in enumerate(body.tags):
        address = parse_address(change.address, f"tags[{index}].address")
        if address in changes_by_address:
            raise BadRequestError(f"tags[{index}].address: {format_address(address)} is given twice")
        changes_by_address[address] = _parse_changes(change)
    precondition = partial(_check_expected, caller, dict(zip(changes_by_address, body.tags, strict=True)))
    service = SettingsService(caller.broker.store, caller.principal, precondition)
    try:
        details = await asyncio.to_thread(service.update_tags, changes_by_address)
    except BrokerError as error:
        await caller.broker.audit.log_entry(caller.principal, OpType.SETTINGS, {}, error=error)
        raise
    await _log_changes(caller, dict(zip(changes_by_address, details, strict=True)))
    return {"tags": await asyncio.to_thread(_describe_changed_tags, caller, changes_by_address)}


@routes.add("GET", "/tags/{address}")
async def show_tag(caller: Authorized, address: AddressInPath) -> TagInfo:
    """Needs S."""
    number = parse_address(address)
    caller.permissions.require("S", get_group(number))
    return _describe_tags(caller.domain, [number])[0]


@routes.add("PUT", "/tags/{address}", response_type=TagInfo)
async def change_tag(caller: Authorized, address: AddressInPath, body: TagBody) -> TagInfo | dict[str, Any]:
    """Sets the fields given, keeps the others, and clears those that are null. Needs W."""
    number, changes = parse_address(address), _parse_changes(body)
    await apply_change(
        caller,
        lambda settings: settings.update_tags({number: changes})[0],
        address=number,
        precondition=partial(_check_expected, caller, {number: body}),
    )
    return _describe_changed_tags(caller, {number: changes})[0]


@routes.add("DELETE", "/tags/{address}", 204)
async def delete_tag(caller: Authorized, address: AddressInPath) -> None:
    """Removes settings, never points. Needs W."""
    number = parse_address(address)
    await apply_change(caller, lambda settings: settings.delete_tag(number), address=number)

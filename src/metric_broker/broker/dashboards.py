"""Dashboards: their stored form, their validation, and the part of one that a credential may see."""

import re
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from metric_broker.broker.owned_documents import OwnedCollection, OwnedDocument
from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.addresses import FULL_RANGE, format_address, get_group
from metric_broker.model.durations import parse_duration
from metric_broker.model.errors import BadRequestError, LimitError, quote_value
from metric_broker.query.context import QueryContext
from metric_broker.query.selection import match_series, parse_addresses
from metric_broker.store.metadata.documents import DocumentKind
from metric_broker.store.metadata.label_view import Matcher

_Text = Annotated[str, Meta(max_length=limits.NAME_CHARACTERS)]
_GridSize = Annotated[int, Meta(ge=1, le=12)]
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_VARIABLE_REFERENCE = re.compile(rf"\$({_VARIABLE_NAME.pattern})")


class Threshold(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    color: Literal["green", "amber", "red", "blue"]
    above: float | None = None
    below: float | None = None


class Tile(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    type: Literal["chart", "value", "timeline", "table", "alerts"]
    title: _Text | None = None
    select: str | None = None
    expr: str | None = None
    addresses: Annotated[list[str], Meta(min_length=1)] | None = None
    width: _GridSize | None = None
    height: _GridSize | None = None
    unit: _Text | None = None
    stale_after: str | None = None
    thresholds: list[Threshold] = []


class Variable(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    label: _Text
    value: _Text | None = None


class DashboardDefinition(Struct, frozen=True, forbid_unknown_fields=True):
    title: _Text | None = None
    range: Annotated[str, Meta(examples=["1h"])] = "1h"
    variables: list[Variable] = []
    tiles: list[Tile] = []


class Dashboard(OwnedDocument, frozen=True, kw_only=True):
    definition: DashboardDefinition


DASHBOARDS = OwnedCollection(DocumentKind("dashboard", Dashboard), max_count=limits.DASHBOARDS)


class VisibleTiles(NamedTuple):
    tiles: list[Tile]
    groups: list[int]
    """The readable Groups that the tiles read, with any value of the variables."""


def validate_definition(definition: DashboardDefinition) -> None:
    """Raise `BadRequestError` or `LimitError`, with the position of the tile that is at fault."""
    if len(definition.tiles) > limits.TILES_PER_DASHBOARD:
        raise LimitError(f"tiles has {len(definition.tiles)} entries, and the limit is {limits.TILES_PER_DASHBOARD}")
    if (size := len(msgspec.json.encode(definition))) > limits.DASHBOARD_BYTES:
        raise LimitError(f"The dashboard has {size:,} bytes as JSON, and the limit is {limits.DASHBOARD_BYTES:,}")
    parse_duration(definition.range, "range")
    names: set[str] = set()
    for variable in definition.variables:
        if not _VARIABLE_NAME.fullmatch(variable.label) or variable.label in names:
            raise BadRequestError(
                f"variables: label ({quote_value(variable.label)}) must be unique, and consist of letters, digits "
                "and underscores, with no digit first"
            )
        names.add(variable.label)
    for index, tile in enumerate(definition.tiles):
        try:
            _validate_tile(tile)
        except (BadRequestError, LimitError) as error:
            raise type(error)(f"tiles[{index}]: {error}") from None


def _validate_tile(tile: Tile) -> None:
    source_count = sum(source is not None for source in (tile.select, tile.expr, tile.addresses))
    if tile.type == "alerts" and source_count:
        raise BadRequestError('a tile of type "alerts" takes none of select, expr and addresses')
    if tile.type != "alerts" and source_count != 1:
        raise BadRequestError(f'a tile of type "{tile.type}" needs exactly one of select, expr and addresses')
    if tile.addresses:
        parse_addresses(tile.addresses)
    if tile.stale_after is not None:
        parse_duration(tile.stale_after, "stale_after")
    if any(threshold.above is None and threshold.below is None for threshold in tile.thresholds):
        raise BadRequestError("each entry of thresholds needs `above`, `below` or both")
    _parse_selectors(tile)


def find_visible_tiles(context: QueryContext, definition: DashboardDefinition, *, can_edit: bool) -> VisibleTiles:
    """Leave out each tile that selects no readable series, or has a selector that matches only unreadable ones.

    An editor gets every tile unchanged, or saving the dashboard would delete the others.
    """
    sees_all = _can_see_all(context, can_edit=can_edit)
    variable_names = {variable.label for variable in definition.variables}
    tiles, groups = [], set[int]()
    for tile in definition.tiles:
        matches = _find_readable_series(context, tile, variable_names)
        for addresses in matches:
            groups.update(np.bincount(get_group(addresses)).nonzero()[0].tolist())
        if sees_all or not matches:
            tiles.append(tile)
        elif any(map(len, matches)) and not _has_unreadable_selector(context, tile, variable_names, matches):
            readable = set(map(format_address, matches[0].tolist())) if tile.addresses else set()
            addresses_in_order = tile.addresses and [text for text in tile.addresses if text.upper() in readable]
            tiles.append(replace(tile, addresses=addresses_in_order))
    return VisibleTiles(tiles, sorted(groups))


def find_visible_variables(context: QueryContext, definition: DashboardDefinition, *, can_edit: bool) -> list[Variable]:
    """Leave out each default `value` that no readable series has."""
    if _can_see_all(context, can_edit=can_edit):
        return definition.variables
    return [
        variable
        if not variable.value
        or len(match_series(context, [Matcher(variable.label, variable.value)], context.readable_groups))
        else Variable(variable.label)
        for variable in definition.variables
    ]


def _can_see_all(context: QueryContext, *, can_edit: bool) -> bool:
    return can_edit or context.readable_groups == FULL_RANGE


def _find_readable_series(context: QueryContext, tile: Tile, variable_names: set[str]) -> list[Ints]:
    """Return the readable addresses of the tile's `addresses`, or of each of its selectors."""
    if tile.addresses:
        addresses = parse_addresses(tile.addresses)
        return [addresses[context.readable_groups.mask(get_group(addresses))]]
    return [
        match_series(context, _widen_variables(matchers, variable_names), context.readable_groups)
        for matchers in _parse_selectors(tile)
    ]


def _has_unreadable_selector(context: QueryContext, tile: Tile, variable_names: set[str], matches: list[Ints]) -> bool:
    """Whether the tile's text would name series of other Groups. `matches` has each selector's readable addresses."""
    return any(
        not len(readable) and len(match_series(context, _widen_variables(matchers, variable_names), FULL_RANGE))
        for matchers, readable in zip(_parse_selectors(tile), matches, strict=False)
    )


def _parse_selectors(tile: Tile) -> list[list[Matcher]]:
    # Imported on first use, with the PromQL parser's library.
    from metric_broker.query.promql import parser, syntax

    if tile.expr is not None:
        return [list(selector.matchers) for selector in syntax.list_selectors(parser.parse_expression(tile.expr))]
    return [] if tile.select is None else [parser.parse_selector(tile.select)]


def _widen_variables(matchers: list[Matcher], variable_names: set[str]) -> list[Matcher]:
    """Return matchers that accept every series which `matchers` accept for some value of the variables."""
    widened = []
    for matcher in matchers:
        if variable_names.isdisjoint(_VARIABLE_REFERENCE.findall(matcher.value)):
            widened.append(matcher)
        elif not matcher.is_negated:
            widened.append(Matcher(matcher.label, "", is_negated=True))
    return widened

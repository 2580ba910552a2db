"""`/dashboards`: conditional reads and writes of dashboard documents."""

from functools import partial

import msgspec
from fastapi import Request, Response
from msgspec import Struct

from metric_broker.broker.dashboards import (
    DASHBOARDS,
    Dashboard,
    DashboardDefinition,
    Tile,
    Variable,
    find_visible_tiles,
    find_visible_variables,
    validate_definition,
)
from metric_broker.broker.owned_documents import can_modify
from metric_broker.model.addresses import format_group
from metric_broker.model.errors import ConflictError, ForbiddenError, quote_value
from metric_broker.query.context import QueryContext
from metric_broker.server.http.context import Authorized, RequestContext
from metric_broker.server.http.query_responses import run_query
from metric_broker.server.http.routing import Routes
from metric_broker.store.metadata.domain import Domain

routes = Routes("/api/{domain}/metric", "Dashboards")


class DashboardSummary(Struct):
    name: str
    title: str | None
    can_edit: bool


class DashboardList(Struct):
    dashboards: list[DashboardSummary]


class DashboardInfo(DashboardSummary):
    range: str
    variables: list[Variable]
    tiles: list[Tile]
    etag: str
    groups: list[str]
    hidden_tile_count: int


@routes.add("GET", "/dashboards")
def list_dashboards(caller: Authorized) -> DashboardList:
    """The dashboards, by name."""
    _require_reader(caller)
    return DashboardList(
        [
            DashboardSummary(name, dashboard.definition.title, can_modify(caller.domain, caller.principal, dashboard))
            for name, dashboard in sorted(DASHBOARDS.list(caller.domain).items())
        ]
    )


@routes.add("GET", "/dashboards/{name:path}", response_type=DashboardInfo)
async def show_dashboard(caller: Authorized, request: Request, name: str) -> Response:
    """A dashboard, without the tiles of which the credential may read no series."""
    _require_reader(caller)

    def read_info(context: QueryContext) -> DashboardInfo:
        dashboard = DASHBOARDS.get(context.domain, name)
        can_edit = can_modify(context.domain, caller.principal, dashboard)
        return _describe_dashboard(context, name, dashboard, can_edit=can_edit)

    return _encode_info(await run_query(caller, request, read_info))


@routes.add("PUT", "/dashboards/{name:path}", response_type=DashboardInfo)
async def put_dashboard(caller: Authorized, request: Request, name: str, body: DashboardDefinition) -> Response:
    """Create or replace a dashboard. With `If-Match` or `If-None-Match`, a concurrent change gives 409."""

    # The tiles are matched before the change, so that no limit of a query can fail a request that has taken effect.
    def prepare_info(context: QueryContext) -> DashboardInfo:
        validate_definition(body)
        return _describe_dashboard(context, name, Dashboard(definition=body), can_edit=True)

    info = await run_query(caller, request, prepare_info)
    check = partial(_check_preconditions, request, name)
    saved = await DASHBOARDS.save(caller.broker, caller.principal, name, Dashboard(definition=body), check)
    info.etag = _format_etag(saved)
    return _encode_info(info)


@routes.add("DELETE", "/dashboards/{name:path}", status=204)
async def delete_dashboard(caller: Authorized, request: Request, name: str) -> None:
    """Delete a dashboard. With `If-Match`, a concurrent change gives 409."""
    await DASHBOARDS.delete(caller.broker, caller.principal, name, partial(_check_preconditions, request, name))


def _require_reader(caller: RequestContext) -> None:
    if not caller.permissions.groups["S"]:
        raise ForbiddenError("Reading dashboards needs the S claim on some Group")


def _format_etag(dashboard: Dashboard) -> str:
    return f'"{dashboard.revision}"'


def _check_preconditions(request: Request, name: str, _: Domain, stored: Dashboard | None) -> None:
    def matches_stored(header: str) -> bool:
        # A proxy that compresses responses marks their ETags as weak.
        etags = {etag.strip().removeprefix("W/").strip('"') for etag in header.split(",")}
        return stored is not None and not etags.isdisjoint(("*", str(stored.revision)))

    if (expected := request.headers.get("if-match")) is not None and not matches_stored(expected):
        change = "deleted" if stored is None else f"changed: its ETag is {_format_etag(stored)}"
        raise ConflictError(
            f"If-Match is {expected[:100]}, but the dashboard {quote_value(name)} was {change}. Read it again"
        )
    if matches_stored(request.headers.get("if-none-match", "")):
        raise ConflictError(f"The dashboard {quote_value(name)} exists already: choose another name")


def _describe_dashboard(context: QueryContext, name: str, dashboard: Dashboard, *, can_edit: bool) -> DashboardInfo:
    definition = dashboard.definition
    tiles, groups = find_visible_tiles(context, definition, can_edit=can_edit)
    return DashboardInfo(
        name=name,
        title=definition.title,
        can_edit=can_edit,
        range=definition.range,
        variables=find_visible_variables(context, definition, can_edit=can_edit),
        tiles=tiles,
        etag=_format_etag(dashboard),
        groups=list(map(format_group, groups)),
        hidden_tile_count=len(definition.tiles) - len(tiles),
    )


def _encode_info(info: DashboardInfo) -> Response:
    return Response(msgspec.json.encode(info), headers={"ETag": info.etag}, media_type="application/json")

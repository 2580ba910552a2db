"""`POST /retention/preview`."""

from fastapi import Request
from msgspec import Struct

from metric_broker.model.addresses import Ranges, format_group
from metric_broker.query.context import QueryContext
from metric_broker.server.http.context import Authorized
from metric_broker.server.http.query_responses import run_query
from metric_broker.server.http.routes.settings import Days, MaxPoints
from metric_broker.server.http.routing import Body, HexRanges, Routes
from metric_broker.store.metadata.documents import Retention

routes = Routes("/api/{domain}/metric", "Settings")


class RetentionPreviewBody(Body):
    groups: HexRanges
    retention_days: Days
    max_points: MaxPoints | None = None


class GroupPreview(Struct):
    group: str
    count: int
    deleted: int


class RetentionPreview(Struct):
    groups: list[GroupPreview]


@routes.add("POST", "/retention/preview")
async def preview_retention(caller: Authorized, request: Request, body: RetentionPreviewBody) -> RetentionPreview:
    """Counts what the next daily sweep would delete under these settings, in each Group with points. Needs S."""
    groups = Ranges.from_json(body.groups, "groups")
    caller.permissions.require("S", groups)
    sweep = caller.broker.deletion.build_next_sweep(Retention(body.retention_days, body.max_points))

    def count_points(context: QueryContext) -> RetentionPreview:
        reader = caller.domain_store.reader
        previews = [
            GroupPreview(format_group(group), *reader.preview_sweep(sweep, group, context.token.check))
            for group in reader.list_groups(groups).tolist()
        ]
        return RetentionPreview(previews)

    return await run_query(caller, request, count_points)

"""The latest point of each series, and the position of the Domain's stream."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from fastapi import Query, Request, Response
from msgspec import Struct

import metric_broker
from metric_broker.model import limits
from metric_broker.model.times import format_time
from metric_broker.query import engine
from metric_broker.query.context import QueryContext
from metric_broker.query.selection import SeriesSelection
from metric_broker.server.http.context import Authorized
from metric_broker.server.http.formats import MEDIA_TYPES, encode_result
from metric_broker.server.http.query_responses import stream_query
from metric_broker.server.http.routes.queries import SeriesAnswer
from metric_broker.server.http.routing import Routes, Time
from metric_broker.wire.text_columns import Text

routes = Routes("/api/{domain}/metric", "Series")

Groups = Annotated[str | None, Query(examples=["000C,0064-00C7"], description="By default, all that may be read")]
Tags = Annotated[str | None, Query(examples=["3E00-3EFF"])]
Addresses = Annotated[str | None, Query(examples=["000C:3E01,0064:4F00"])]
Select = Annotated[str | None, Query(examples=['boiler_temp{site="A"}'], description="A PromQL selector")]


class Snapshot(Struct):
    seq: str
    series: list[SeriesAnswer]


class Info(Struct):
    version: str
    restarted_at: Time
    seq: str
    oldest_seq: str
    limits: dict[str, int]


@routes.add("GET", "/snapshot", response_type=Snapshot)
async def snapshot(
    caller: Authorized,
    request: Request,
    groups: Groups = None,
    tags: Tags = None,
    addresses: Addresses = None,
    select: Select = None,
) -> Response:
    """Each series' latest point, true at `seq`: subscribe with that as `since` to continue with no gap."""
    selection = SeriesSelection.from_text(groups, tags, addresses, select)

    def encode_snapshot(context: QueryContext) -> Iterator[Text]:
        return encode_result(context.domain, engine.read_snapshot(context, selection), "json")

    while True:
        await caller.broker.deletion.wait_for_deletions(caller.domain.name)
        with suppress(engine.ConcurrentDeletionError):
            return await stream_query(caller, request, encode_snapshot, MEDIA_TYPES["json"], try_event_loop=True)


@routes.add("GET", "/info")
def show_info(caller: Authorized) -> Info:
    """`oldest_seq` is the oldest cursor in the replay window."""
    journal, broker = caller.domain_store.journal, caller.broker
    oldest_seq = journal.find_window_start().seq
    all_limits = {**limits.list_limits(), "replay_bytes": broker.store.replay_window_bytes}
    return Info(
        metric_broker.__version__, format_time(broker.started_at), str(journal.end.seq), str(oldest_seq), all_limits
    )

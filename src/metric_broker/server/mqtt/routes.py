"""The REST routes of MQTT: mappings, recent topics and sessions."""

import asyncio
import heapq
from collections.abc import Iterable
from typing import Annotated

from fastapi import Query, Request
from msgspec import Meta, Struct

from metric_broker.broker.auth.credentials import require_admin
from metric_broker.broker.owned_documents import can_modify
from metric_broker.model import limits
from metric_broker.model.errors import BrokerError, ForbiddenError, quote_value
from metric_broker.model.times import format_time
from metric_broker.model.topics import TopicSet, validate_filter
from metric_broker.server.http.context import Authorized, RequestContext
from metric_broker.server.http.preconditions import ConditionalBody
from metric_broker.server.http.routing import HexRanges, Name, Routes, Time
from metric_broker.server.mqtt.domain import MqttDomain
from metric_broker.server.mqtt.recent_topics import RecentMessage
from metric_broker.server.mqtt.recording.mapping import MAPPINGS, CompiledMapping, Mapping, MappingStats
from metric_broker.server.mqtt.recording.recorder import authorize_mapping
from metric_broker.server.mqtt.service import MqttService
from metric_broker.server.mqtt.state.session import Session
from metric_broker.wire.mqtt.codes import VERSION_5
from metric_broker.wire.mqtt.decoder import NEVER_EXPIRES

routes = Routes("/api/{domain}/metric/mqtt", "MQTT")

_NonEmptyName = Annotated[str, Meta(min_length=1, max_length=limits.NAME_CHARACTERS)]
_Limit = Annotated[int, Query(ge=1, le=limits.MQTT_RECENT_TOPICS)]


class MappingBody(ConditionalBody):
    topic: Annotated[Name, Meta(examples=["tele/{device}/SENSOR"])]
    groups: HexRanges
    metric: _NonEmptyName | None = None
    fields: Annotated[list[_NonEmptyName], Meta(min_length=1, max_length=limits.MQTT_FIELD_PATTERNS)] | None = None
    time_field: _NonEmptyName | None = None
    timezone: Name | None = None


class MappingInfo(Struct):
    name: str
    topic: str
    groups: HexRanges
    metric: str
    fields: list[str] | None
    time_field: str | None
    timezone: str
    key: Annotated[str, Meta(description="The id of the key that it runs with")]
    health: Annotated[str, Meta(description="ok, or stopped")]
    points: int
    errors: int
    time_fallbacks: int
    skipped_texts: int
    last_error: str | None
    last_error_at: Time | None


class MappingList(Struct):
    mappings: list[MappingInfo]


class TopicInfo(Struct):
    topic: str
    payload: Annotated[str, Meta(description="Its start, as UTF-8; other bytes become U+FFFD")]
    bytes: int
    at: Annotated[Time | None, Meta(description="Null for a retained message from before the server started")]
    retained: bool


class TopicList(Struct):
    topics: list[TopicInfo]
    total: int


class ClientInfo(Struct):
    client_id: str
    key: str
    connected: bool
    since: Time
    version: str
    expiry_seconds: Annotated[int | None, Meta(description="Counted from a disconnect; null is never")]
    subscriptions: list[str]
    queued_messages: int
    queued_bytes: int
    will_topic: str | None


class ClientList(Struct):
    clients: list[ClientInfo]
    total: int


def _get_loaded_domain(request: Request, context: RequestContext) -> MqttDomain | None:
    service: MqttService = request.app.state.mqtt
    return service.domains.get(context.domain.name)


def _describe_mapping(request: Request, context: RequestContext, name: str, mapping: Mapping) -> MappingInfo | None:
    """Return None unless the caller may change the mapping, or may read both its topics and its Groups."""
    compiled, permissions = CompiledMapping(mapping), context.permissions
    can_read = permissions.topics["S"].covers_filter(compiled.filter) and not compiled.groups - permissions.groups["S"]
    if not can_read and not can_modify(context.domain, context.principal, mapping):
        return None
    domain = _get_loaded_domain(request, context)
    stats = (domain and domain.recorder.stats.get((name, mapping.revision))) or MappingStats()
    health, last_error = "ok", stats.last_error
    try:
        _, _, filters = authorize_mapping(context.domain, compiled, context.broker.store.clock())
        # An error quotes a topic and its payload. An admin may have saved the mapping with topics of its own.
        last_error = last_error if all(map(permissions.topics["S"].covers_filter, filters)) else None
    except BrokerError as error:
        health, last_error = "stopped", str(error)
    return MappingInfo(
        *(name, mapping.topic, mapping.groups, mapping.metric, mapping.fields, mapping.time_field, mapping.timezone),
        key=str(mapping.owner.key_id),
        health=health,
        points=stats.point_count,
        errors=stats.error_count,
        time_fallbacks=stats.time_fallback_count,
        skipped_texts=stats.skipped_text_count,
        last_error=last_error,
        last_error_at=None if stats.last_error_at is None else format_time(stats.last_error_at),
    )


@routes.add("GET", "/mappings")
def list_mappings(context: Authorized, request: Request) -> MappingList:
    """Those that the credential may change, or whose topics and Groups it may read."""
    documents = MAPPINGS.list(context.domain).items()
    return MappingList(
        [info for name, mapping in documents if (info := _describe_mapping(request, context, name, mapping))]
    )


@routes.add("GET", "/mappings/{name}")
def get_mapping(context: Authorized, name: str, request: Request) -> MappingInfo:
    """The counts are those of this node, since it started or the mapping was last saved."""
    if not (info := _describe_mapping(request, context, name, MAPPINGS.get(context.domain, name))):
        raise ForbiddenError(f"Reading the mapping {quote_value(name)} needs the S claim on its topics and its Groups")
    return info


@routes.add("PUT", "/mappings/{name}")
async def put_mapping(context: Authorized, name: str, body: MappingBody, request: Request) -> MappingInfo:
    """Creates or replaces a mapping. Needs P and W on its Groups, and S on its topics."""
    mapping = Mapping(
        topic=body.topic,
        groups=body.groups,
        metric=body.metric or name,
        fields=body.fields,
        time_field=body.time_field,
        timezone=body.timezone or "UTC",
    )
    await MAPPINGS.authorize_change(context.broker, context.principal, name)
    compiled = CompiledMapping(mapping)
    await asyncio.to_thread(compiled.validate_fields)

    def check_mapping(_: object, stored: Mapping | None) -> None:
        compiled.require_claims(context.permissions)
        if body.is_conditional:
            current = stored and _describe_mapping(request, context, name, stored)
            body.check_expected(f"the mapping {quote_value(name)}", current)

    await MAPPINGS.save(context.broker, context.principal, name, mapping, check_mapping)
    return get_mapping(context, name, request)


@routes.add("DELETE", "/mappings/{name}", 204)
async def delete_mapping(context: Authorized, name: str) -> None:
    """The series that it recorded stay."""
    await MAPPINGS.delete(context.broker, context.principal, name)


@routes.add("GET", "/topics")
async def list_topics(context: Authorized, request: Request, filter: str = "#", limit: _Limit = 1000) -> TopicList:
    """The recent and the retained topics that the credential may read, by name, each with its last payload."""
    validate_filter(filter)
    if not (readable := context.permissions.topics["S"] & TopicSet([filter])):
        raise ForbiddenError(f"Missing S claim on topics {quote_value(filter)}")
    if not (domain := await request.app.state.mqtt.find_domain(context.domain.name)):
        return TopicList([], 0)
    retained, now, topics, first_topics = domain.state.retained, domain.clock(), set[str](), list[str]()

    def add_topics(candidates: Iterable[str]) -> None:
        new_topics = [topic for topic in candidates if topic not in topics]
        topics.update(new_topics)
        first_topics[:] = sorted([*first_topics, *new_topics])[:limit]

    for topic_filter in readable.filters:
        cursor: str | None = ""
        while cursor is not None:
            page_topics, cursor, _ = retained.read_page(topic_filter, cursor)
            add_topics(topic for topic in page_topics if retained.expiry_times.get(topic, now + 1) > now)
            await asyncio.sleep(0)
    recent = domain.recent_topics.merge_batches()
    add_topics(topic for topic in recent if topic in readable)

    def describe_topic(topic: str) -> TopicInfo:
        message = recent.get(topic) or RecentMessage.from_payload(retained.messages[topic].payload, 0)
        time = format_time(message.time) if message.time else None
        text = message.payload.decode(errors="replace")
        return TopicInfo(topic, text, message.payload_bytes, time, topic in retained.messages)

    # A retained message may have been removed since its page was read.
    infos = [describe_topic(topic) for topic in first_topics if topic in recent or topic in retained.messages]
    return TopicList(infos, len(topics))


@routes.add("GET", "/clients")
async def list_clients(context: Authorized, request: Request, search: str = "", limit: _Limit = 1000) -> ClientList:
    """Needs an admin key. The sessions on all nodes, connected or not, whose client identifier contains `search`."""
    require_admin(context.principal)
    if not (domain := await request.app.state.mqtt.find_domain(context.domain.name)):
        return ClientList([], 0)
    sessions = [session for session in domain.state.sessions.values() if search in session.data.client_id]
    first_sessions = heapq.nsmallest(limit, sessions, key=lambda session: session.data.client_id)
    return ClientList(list(map(_describe_session, first_sessions)), len(sessions))


def _describe_session(session: Session) -> ClientInfo:
    data = session.data
    return ClientInfo(
        client_id=data.client_id,
        key=str(data.key_id),
        connected=data.connection_id is not None,
        since=format_time(data.changed_at),
        version="5" if data.version == VERSION_5 else "3.1.1",
        expiry_seconds=None if data.expiry_seconds == NEVER_EXPIRES else data.expiry_seconds,
        subscriptions=list(data.subscriptions),
        queued_messages=len(session.queue.deliveries),
        queued_bytes=session.queue.size_bytes,
        will_topic=data.will.topic if data.will else None,
    )

"""Rules, alerts and channels."""

import asyncio
import math
from itertools import islice
from typing import Annotated, Literal

from fastapi import Query
from msgspec import UNSET, Meta, Struct, UnsetType, field
from msgspec.structs import asdict

from metric_broker.broker.owned_documents import can_modify
from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, ConflictError, quote_value
from metric_broker.model.numbers import MAX
from metric_broker.model.times import format_time, parse_time
from metric_broker.rules import views
from metric_broker.rules.channels import ChannelInfo, describe_channels
from metric_broker.rules.definitions import RULES, Rule
from metric_broker.rules.management import put_rule
from metric_broker.rules.notifications import expand_summary
from metric_broker.rules.state import Health
from metric_broker.server.http.context import Authorized, RequestContext
from metric_broker.server.http.preconditions import ConditionalBody
from metric_broker.server.http.routing import HexRanges, Name, Routes, Time

routes = Routes("/api/{domain}/metric", "Rules")

Duration = Annotated[str, Meta(max_length=100, examples=["5m"])]


class RuleBody(ConditionalBody):
    kind: Literal["alert", "record"] | UnsetType = UNSET
    expr: Annotated[str, Meta(examples=['boiler_temp{site="A"} > 80'])] | UnsetType = UNSET
    every: Duration | UnsetType | None = UNSET
    for_: Duration | UnsetType | None = field(default=UNSET, name="for")
    keep_firing_for: Duration | UnsetType | None = UNSET
    silent_for: Duration | UnsetType | None = UNSET
    summary: Name | UnsetType | None = UNSET
    labels: dict[str, str] | UnsetType | None = UNSET
    notify: Annotated[list[Name], Meta(max_length=limits.CHANNELS)] | UnsetType | None = UNSET
    muted_until: Time | UnsetType | None = UNSET
    metric: Name | UnsetType | None = UNSET
    groups: HexRanges | UnsetType | None = UNSET
    from_: Time | UnsetType | None = field(default=UNSET, name="from")


class RuleInfo(Struct, rename={"for_": "for", "from_": "from"}):
    name: str
    kind: Literal["alert", "record"]
    expr: str
    every: str
    for_: str | None
    keep_firing_for: str | None
    silent_for: str | None
    summary: str | None
    labels: dict[str, str]
    notify: list[str]
    muted_until: str | None
    metric: str | None
    groups: list[str | list[str]] | None
    from_: str | None
    health: Health
    last_error: str | None
    last_evaluation: str | None
    can_modify: bool


class RuleList(Struct):
    rules: list[RuleInfo]


class AlertInfo(Struct):
    rule: str
    labels: dict[str, str]
    state: str
    value: float | None
    since: str
    summary: str | None
    muted: bool


class AlertList(Struct):
    alerts: list[AlertInfo]
    next: str | None
    hidden_rule_count: Annotated[int, Meta(description="The alert rules that this credential may not see")]


class TransitionInfo(Struct):
    at: str
    rule: str
    labels: dict[str, str]
    state: Literal["pending", "firing", "resolved", "inactive"]
    value: float | None


class AlertHistory(Struct):
    transitions: list[TransitionInfo]
    next: str | None


class ChannelList(Struct):
    channels: list[ChannelInfo]


def _create_viewer(caller: RequestContext) -> views.RuleViewer:
    return views.RuleViewer(caller.domain_store, caller.permissions.groups["S"], caller.broker.store.clock())


def _describe_rule(caller: RequestContext, status: views.RuleStatus) -> RuleInfo:
    return RuleInfo(
        name=status.name,
        **{name: value for name, value in asdict(status.rule).items() if name in RuleBody.__struct_fields__},
        health=status.health,
        last_error=status.last_error,
        last_evaluation=format_time(status.evaluated_at) if status.evaluated_at else None,
        can_modify=can_modify(caller.domain, caller.principal, status.rule),
    )


def _parse_value(text: str) -> float | None:
    return value if math.isfinite(value := float(text)) else None


@routes.add("GET", "/rules")
def list_rules(caller: Authorized) -> RuleList:
    """The rules that can read no Group which this credential cannot."""
    return RuleList([_describe_rule(caller, status) for status in _create_viewer(caller).list_rules()])


@routes.add("GET", "/rules/{name:path}")
def get_rule(caller: Authorized, name: str) -> RuleInfo:
    """A rule with its health."""
    return _describe_rule(caller, _create_viewer(caller).get_rule(name))


@routes.add("PUT", "/rules/{name:path}")
async def set_rule(caller: Authorized, name: str, body: RuleBody) -> RuleInfo:
    """Creates a rule, which needs W on some Group, or sets the given fields of one that this key made."""

    def check_rule(stored: Rule | None) -> None:
        if body.is_conditional:
            status = stored and _create_viewer(caller).build_status(name, stored, None)
            if stored and not status:
                raise ConflictError(
                    f"expected cannot hold: the rule {quote_value(name)} exists, and reads other Groups"
                )
            body.check_expected(f"the rule {quote_value(name)}", status and _describe_rule(caller, status))

    await put_rule(caller.broker, caller.principal, name, body.to_changes(), check_rule)
    return await asyncio.to_thread(get_rule, caller, name)


@routes.add("DELETE", "/rules/{name:path}", 204)
async def delete_rule(caller: Authorized, name: str) -> None:
    """Deletes a rule and resolves its alerts. Its history and the points that it recorded stay."""
    await RULES.delete(caller.broker, caller.principal, name)


@routes.add("GET", "/alerts")
def list_alerts(
    caller: Authorized,
    rule: str | None = None,
    limit: Annotated[int, Query(ge=1, le=limits.ENTRIES_PER_PAGE)] = 10_000,
    page: Annotated[str | None, Query(pattern=r"^[0-9a-f]{1,16}:[^\x00]+$")] = None,
) -> AlertList:
    """The pending and firing alerts of the visible rules. While `next` isn't null, send it as `page` for the rest."""
    alert_id, _, rule_name = (page or "").partition(":")
    start = views.AlertPosition(rule_name, min(int(alert_id, 16), MAX)) if page else None
    statuses, next_position, hidden_rule_count = _create_viewer(caller).list_alerts(rule, start, limit)
    alerts = [
        AlertInfo(
            status.name,
            alert.labels,
            alert.state,
            _parse_value(alert.value),
            format_time(alert.fired_at if alert.state == "firing" else alert.active_at),
            expand_summary(status.rule.summary, alert) or None,
            status.is_muted,
        )
        for status in statuses
        for alert in status.alerts
    ]
    return AlertList(alerts, next_position and f"{next_position.id:x}:{next_position.rule}", hidden_rule_count)


@routes.add("GET", "/alerts/history")
def list_alert_history(
    caller: Authorized,
    rule: Annotated[str | None, Query(pattern=r"^[^\x00]*$")] = None,
    from_: Annotated[str | None, Query(alias="from")] = None,
    until: str | None = None,
    limit: Annotated[int, Query(ge=1, le=limits.ENTRIES_PER_PAGE)] = 1000,
    page: Annotated[str | None, Query(pattern=r"^[0-9]{1,18}$")] = None,
) -> AlertHistory:
    """The transitions of alerts, newest first. While `next` isn't null, send it as `page` for older ones."""
    first_time = 0 if from_ is None else parse_time(from_, "from")
    last_time = MAX if until is None else parse_time(until, "until") - 1
    if first_time > last_time + 1:
        raise BadRequestError(f"from ({from_}) must not be later than until ({until})")
    history = _create_viewer(caller).scan_history(rule, first_time, last_time, MAX if page is None else int(page))
    entries = list(islice(history, limit + 1))
    transitions = [
        TransitionInfo(format_time(time), name, transition.labels, transition.state, _parse_value(transition.value))
        for _, time, name, transition in entries[:limit]
    ]
    return AlertHistory(transitions, str(entries[limit].id) if len(entries) > limit else None)


@routes.add("GET", "/channels")
def list_channels(caller: Authorized) -> ChannelList:
    """The names and health of the notification channels, which the operator manages on the command line."""
    return ChannelList(describe_channels(caller.domain_store.database, caller.domain))

"""`rules` and `alerts` of the Prometheus API. Each rule is a group of its own, in a file named after the Domain."""

from typing import Any

from starlette.datastructures import QueryParams

from metric_broker.model.durations import parse_duration
from metric_broker.model.errors import BadRequestError, quote_value
from metric_broker.model.times import SECOND, format_time
from metric_broker.query.context import QueryContext
from metric_broker.rules.notifications import expand_summary
from metric_broker.rules.views import RuleStatus, RuleViewer
from metric_broker.server.prometheus.endpoints import Parts, encode_success

_NEVER = "0001-01-01T00:00:00Z"


def list_alerts(context: QueryContext, _: QueryParams) -> Parts:
    statuses = RuleViewer(context.domain_store, context.readable_groups, context.now).list_rules(with_alerts=True)
    return encode_success({"alerts": [alert for status in statuses for alert in _describe_alerts(status)]})


def list_rules(context: QueryContext, parameters: QueryParams) -> Parts:
    if (kind := parameters.get("type", "")) not in ("", "alert", "record"):
        raise BadRequestError(f"type ({quote_value(kind)}) must be alert or record")
    viewer, groups = RuleViewer(context.domain_store, context.readable_groups, context.now), []
    for status in viewer.list_rules(with_alerts=True):
        description = _describe_rule(status)
        if parameters.get("exclude_alerts") == "true" and "alerts" in description:
            description["alerts"] = []
        filters = {"rule_name[]": description["name"], "rule_group[]": status.name, "file[]": context.domain.name}
        if kind in ("", status.rule.kind) and all(
            value in (parameters.getlist(key) or [value]) for key, value in filters.items()
        ):
            group = {"name": status.name, "file": context.domain.name, "rules": [description], "limit": 0}
            groups.append(group | {"interval": _convert_to_seconds(status.rule.every)} | _describe_evaluation(status))
    return encode_success({"groups": groups})


def _describe_rule(status: RuleStatus) -> dict[str, Any]:
    rule = status.rule
    description = _describe_evaluation(status) | {
        "query": rule.expr,
        "labels": rule.labels,
        "health": "err" if status.health == "error" else status.health,
        "lastError": status.last_error or "",
    }
    if rule.kind == "record":
        return description | {"type": "recording", "name": rule.metric}
    states = {alert.state for alert in status.alerts}
    annotations = {"summary": rule.summary, "silent_for": rule.silent_for}
    return description | {
        "type": "alerting",
        "name": status.name,
        "state": next((state for state in ("firing", "pending") if state in states), "inactive"),
        "duration": _convert_to_seconds(rule.for_),
        "keepFiringFor": _convert_to_seconds(rule.keep_firing_for),
        "annotations": {name: text for name, text in annotations.items() if text},
        "alerts": _describe_alerts(status),
    }


def _describe_evaluation(status: RuleStatus) -> dict[str, Any]:
    return {"lastEvaluation": format_time(status.evaluated_at) if status.evaluated_at else _NEVER, "evaluationTime": 0}


def _describe_alerts(status: RuleStatus) -> list[dict[str, Any]]:
    return [
        {
            "labels": alert.labels,
            "annotations": {"summary": expand_summary(status.rule.summary, alert)} if status.rule.summary else {},
            "state": alert.state,
            "activeAt": format_time(alert.active_at),
            "value": alert.value,
        }
        for alert in status.alerts
    ]


def _convert_to_seconds(duration: str | None) -> float:
    return parse_duration(duration or "0s", allow_zero=True) / SECOND

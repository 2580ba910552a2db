"""Builds a notification in the form of Alertmanager's webhook, and renders it as text for other channels."""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from metric_broker.model import limits
from metric_broker.model.times import format_time
from metric_broker.query.promql.label_table import format_label_set
from metric_broker.rules.state import FAILURE_ALERT_ID, Alert

_PLACEHOLDER = re.compile(r"\{\{\s*(?:\$value|\$labels\.(\w+))\s*\}\}")
_MENTION = re.compile(r"(?<![^\W_])@")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_NO_END = "0001-01-01T00:00:00Z"
_MAX_TEXT_LINES = 20


def expand_summary(template: str | None, alert: Alert) -> str:
    """Replace `{{ $value }}` and `{{ $labels.name }}`. What they give is not expanded again."""
    text = _PLACEHOLDER.sub(lambda match: alert.labels.get(match[1], "") if match[1] else alert.value, template or "")
    return text[: limits.NAME_CHARACTERS]


def build_notification(
    domain_name: str, rule_name: str, summary: str | None, alerts: Sequence[tuple[int, Alert]]
) -> str:
    """Return JSON without `receiver`. It lists firing alerts first, and counts those beyond its limits."""
    ordered = sorted(alerts, key=lambda item: item[1].state != "firing")
    listed: list[dict[str, Any]] = []
    size = 0
    for alert_id, alert in ordered[: limits.ALERTS_PER_NOTIFICATION]:
        description = _describe_alert(alert_id, alert, summary)
        if (size := size + len(msgspec.json.encode(description))) > limits.NOTIFICATION_BYTES and listed:
            break
        listed.append(description)
    firing_count = sum(alert.state == "firing" for _, alert in alerts)
    body = {
        "version": "4",
        "groupKey": f"{domain_name}/{rule_name}",
        "status": "firing" if firing_count else "resolved",
        "truncatedAlerts": len(alerts) - len(listed),
        "firingCount": firing_count,
        "resolvedCount": len(alerts) - firing_count,
        "groupLabels": {"alertname": rule_name},
        "commonLabels": _intersect_dicts([alert.labels for _, alert in alerts]),
        "commonAnnotations": _intersect_dicts([description["annotations"] for description in listed]),
        "externalURL": "",
        "alerts": listed,
    }
    return msgspec.json.encode(body).decode()


def build_test_notification(domain_name: str, now: int) -> str:
    alert = Alert({"alertname": "ChannelTest"}, "firing", "1", now, now)
    return build_notification(domain_name, "ChannelTest", "A test from Metric Broker", [(1, alert)])


def _describe_alert(alert_id: int, alert: Alert, summary: str | None) -> dict[str, Any]:
    if alert_id == FAILURE_ALERT_ID:
        annotations = {"summary": f"The rule cannot run: {alert.value}"}
    else:
        annotations = {"value": alert.value} | ({"summary": expand_summary(summary, alert)} if summary else {})
    is_firing = alert.state == "firing"
    return {
        "status": "firing" if is_firing else "resolved",
        "labels": alert.labels,
        "annotations": annotations,
        "startsAt": format_time(alert.fired_at),
        "endsAt": _NO_END if is_firing else format_time(alert.cleared_at or alert.active_at),
        "generatorURL": "",
        "fingerprint": f"{alert_id:016x}",
    }


def _intersect_dicts(dicts: Sequence[dict[str, str]]) -> dict[str, str]:
    common = dicts[0]
    for other in dicts:
        if not common.items() <= other.items():
            common = {name: value for name, value in common.items() if other.get(name) == value}
    return common


def render_text(body: str) -> tuple[str, str, bool]:
    """Return a notification's title and plain text, and whether any alert fires."""
    notification = json.loads(body)
    counts = [
        f"{status.upper()}:{count}" for status in ("firing", "resolved") if (count := notification[f"{status}Count"])
    ]
    lines = []
    for alert in notification["alerts"][:_MAX_TEXT_LINES]:
        labels = format_label_set({name: value for name, value in alert["labels"].items() if name != "alertname"})
        value = f" = {alert['annotations']['value']}" if "value" in alert["annotations"] else ""
        lines.append(
            f"{alert['status'].capitalize()}: {labels}{value} {alert['annotations'].get('summary', '')}".strip()
        )
    if omitted_count := notification["firingCount"] + notification["resolvedCount"] - len(lines):
        lines.append(f"and {omitted_count:,} more")
    title = f"[{' '.join(counts)}] {notification['groupLabels']['alertname']}"
    return _sanitize_text(title), "\n".join(map(_sanitize_text, lines)), notification["status"] == "firing"


def _sanitize_text(text: str) -> str:
    """Keep a label from forging a line, or from mentioning `@everyone` in a chat. Apprise escapes markup."""
    return _MENTION.sub("@\u200b", _CONTROL_CHARACTER.sub(" ", text))

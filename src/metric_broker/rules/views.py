"""Reads rules, alerts and their history as one credential may see them. Every method may block."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from metric_broker.broker.owned_documents import resolve_principal
from metric_broker.model.addresses import Ranges
from metric_broker.model.claims import Permissions
from metric_broker.model.errors import NotFoundError, UnauthorizedError, quote_value
from metric_broker.model.times import parse_time
from metric_broker.rules.definitions import RULES, Rule
from metric_broker.rules.state import (
    FAILURE_ALERT_ID,
    Alert,
    Health,
    RuleState,
    Transition,
    TransitionBatch,
    is_scope_readable,
)
from metric_broker.store.alert_pages import read_alert_page
from metric_broker.store.database.interface import Row
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.rule_tables import RuleTables


class RuleStatus(NamedTuple):
    name: str
    rule: Rule
    health: Health
    last_error: str | None
    evaluated_at: int | None
    is_muted: bool
    alerts: list[Alert]


class AlertPosition(NamedTuple):
    rule: str
    id: int


class AlertPage(NamedTuple):
    statuses: list[RuleStatus]
    next_position: AlertPosition | None
    hidden_rule_count: int
    """The Domain's alert rules that the credential may not see."""


class HistoryEntry(NamedTuple):
    id: int
    time: int
    rule: str
    transition: Transition


def resolve_scope(domain: Domain, rule: Rule, now: int) -> tuple[Ranges, str | None]:
    """Return the Groups on which a viewer of `rule` needs S, and an error message if its key no longer works."""
    try:
        return resolve_principal(domain, rule.owner, now).permissions.groups["S"], None
    except UnauthorizedError as error:
        return Permissions.from_json(rule.owner.claims).groups["S"], str(error)


class RuleViewer:
    """A credential sees a rule, and what it has found, only if it can read every Group that the rule can."""

    def __init__(self, domain_store: DomainStore, readable_groups: Ranges, now: int) -> None:
        self._domain, self._readable_groups, self._now = domain_store.domain, readable_groups, now
        self._database = domain_store.database
        self._tables = RuleTables(self._database, self._domain.id)

    def list_rules(self, only_name: str | None = None, *, with_alerts: bool = False) -> list[RuleStatus]:
        if only_name is not None and only_name not in RULES.list(self._domain):
            return []
        state_rows, alert_rows = (
            self._tables.read_states_and_alerts(only_name) if with_alerts else (self._tables.read_states(), [])
        )
        states = self._decode_readable_states(state_rows)
        statuses = {
            name: status
            for name, rule in RULES.list(self._domain).items()
            if only_name in (None, name) and (status := self.build_status(name, rule, states.get(name)))
        }
        self._add_alerts(statuses, states, alert_rows)
        return list(statuses.values())

    def list_alerts(self, only_name: str | None, start: AlertPosition | None, limit: int) -> AlertPage:
        """Return up to `limit` alerts from `start` on. A page may be shorter, and yet not be the last."""
        statuses = {status.name: status for status in self.list_rules(only_name)}
        state_rows, alert_rows = read_alert_page(self._database, self._domain.id, list(statuses), start, limit + 1)
        self._add_alerts(statuses, self._decode_readable_states(state_rows), alert_rows[:limit])
        hidden_rule_count = sum(
            rule.kind == "alert" and self.build_status(name, rule, None) is None
            for name, rule in RULES.list(self._domain).items()
        )
        next_position = AlertPosition(*alert_rows[limit][:2]) if len(alert_rows) > limit else None
        return AlertPage(list(statuses.values()), next_position, hidden_rule_count)

    def _decode_readable_states(self, rows: list[Row]) -> dict[str, RuleState]:
        states = {name: msgspec.json.decode(body, type=RuleState) for name, body in rows}
        return {name: state for name, state in states.items() if is_scope_readable(state.scope, self._readable_groups)}

    @staticmethod
    def _add_alerts(statuses: dict[str, RuleStatus], states: dict[str, RuleState], rows: list[Row]) -> None:
        for name, alert_id, body in rows:
            if name in statuses and name in states and alert_id != FAILURE_ALERT_ID:
                alert = msgspec.json.decode(body, type=Alert)
                statuses[name].alerts.extend([alert] if alert.state != "resolved" else [])
        for status in statuses.values():
            status.alerts.sort(key=lambda alert: list(alert.labels.items()))

    def get_rule(self, name: str) -> RuleStatus:
        if not (statuses := self.list_rules(name)):
            raise NotFoundError(f"There is no rule {quote_value(name)} that this credential may see")
        return statuses[0]

    def build_status(self, name: str, rule: Rule, state: RuleState | None) -> RuleStatus | None:
        """Return None if the rule is not visible."""
        last_error, evaluated_at = (state.last_error, state.evaluated_at) if state else (None, None)
        scope, key_error = resolve_scope(self._domain, rule, self._now)
        if scope - self._readable_groups:
            return None
        last_error = key_error or last_error
        health: Health = "error" if last_error else "ok" if evaluated_at else "unknown"
        is_muted = rule.muted_until is not None and parse_time(rule.muted_until) > self._now
        return RuleStatus(name, rule, health, last_error, evaluated_at, is_muted, [])

    def scan_history(self, rule: str | None, first_time: int, last_time: int, max_id: int) -> Iterator[HistoryEntry]:
        """Yield the transitions up to `max_id`, newest first. Those of deleted rules are among them."""
        for first_id, time, name, body in self._tables.scan_history(rule, first_time, last_time, max_id):
            batch = msgspec.json.decode(body, type=TransitionBatch)
            if is_scope_readable(batch.scope, self._readable_groups):
                for index in reversed(range(min(len(batch.transitions), max_id - first_id + 1))):
                    yield HistoryEntry(first_id + index, time, name, batch.transitions[index])

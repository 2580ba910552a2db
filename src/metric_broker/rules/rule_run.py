"""One rule in memory: its alerts' state machine, and the changes that are yet to be stored."""

import copy
import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import batched
from typing import Literal

import msgspec

from metric_broker.broker.owned_documents import resolve_principal
from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.claims import Principal
from metric_broker.model.errors import BrokerError, LimitError, OutcomeUnknownError, UnauthorizedError, UnavailableError
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.model.times import MINUTE, SECOND
from metric_broker.query.promql.source import DEFAULT_LOOKBACK
from metric_broker.rules.definitions import Rule, RulePlan, build_plan
from metric_broker.rules.notifications import build_notification
from metric_broker.rules.state import (
    FAILURE_ALERT_ID,
    Alert,
    RuleState,
    Transition,
    TransitionBatch,
    is_scope_readable,
)
from metric_broker.store.metadata.documents import Key
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.rule_tables import RuleChanges

log = logging.getLogger(__name__)

RETRY_INTERVAL = 10 * SECOND
"""How often a rule's key and mute are checked, and a rule that cannot run is tried again."""

_SAVE_INTERVAL = MINUTE
"""A state in which only the time and the cursor have changed is stored this often, or after so much of the journal."""
_SAVE_JOURNAL_BYTES = 16 * limits.MIB
_SAVES_PER_SILENCE = 20
"""After a restart, the time since the last save counts as downtime, which must stay well below `silent_for`."""
_TRANSITIONS_PER_BATCH = 500
VALUES_PER_COMMIT = 2000
_MAX_DOWNTIMES = 20


def compute_alert_id(labels: Mapping[str, str]) -> int:
    digest = hashlib.blake2b(msgspec.json.encode(labels, order="sorted"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1 or 1


class RuleRun:
    """Used by one thread at a time, which sets `is_busy`."""

    def __init__(self, domain: Domain, name: str, state: RuleState | None, alerts: dict[int, Alert]) -> None:
        self.name, self.alerts, self._domain = name, alerts, domain
        self.state = state or RuleState("")
        self.rule: Rule | None = None
        """None once the rule has been deleted."""
        self.plan: RulePlan | None = None
        self.principal: Principal | None = None
        """None while the rule may not run."""
        self.alert_ids_by_address = {alert.address: key for key, alert in alerts.items() if alert.address is not None}
        self.due_at = 0
        self.matched_tags: tuple[object, Ints] | None = None
        """What a lane last found a threshold's selector to match, and the `selection_key` at that time."""
        self.is_busy = self.is_slow = self.is_finished = False
        self._now = self._saved_at = self._saved_position = 0
        self._has_run = self._is_state_changed = False
        self._key: Key | None = None
        """The key from which `principal` was derived."""
        self._changed_ids: set[int] = set()
        self._changed_value_ids: set[int] = set()
        self._transitions: list[Transition] = []
        self._history: list[tuple[int, int, str]] = []
        self._notices: defaultdict[int, list[Alert]] = defaultdict(list)

    def set_rule(self, rule: Rule | None) -> None:
        self.rule, self.plan, self.principal, self.due_at, self.matched_tags = rule, None, None, 0, None
        self.is_slow = False

    @property
    def selection_key(self) -> object:
        """Changes whenever the rule's selectors could match other Tags."""
        return self._domain.tags_version, self.state.scope

    def is_due(self, now: int) -> bool:
        """A rule is also due if `due_at` is too far ahead, after the clock has been set back."""
        wait = self.due_at - now
        return wait <= 0 or (wait > RETRY_INTERVAL and (self.plan is None or wait > self.plan.every))

    @contextmanager
    def catch_errors(self) -> Iterator[None]:
        """Turn an error into the rule's `last_error`. That of an unavailable database propagates."""
        try:
            yield
        except UnavailableError, OutcomeUnknownError:
            raise
        except BrokerError as error:
            self.set_error(str(error))
        except Exception:
            log.exception("Domain %s: unexpected error in the rule %r", self._domain.name, self.name)
            self.set_error("Internal error: see the server's log")

    def prepare(self, now: int) -> RulePlan | None:
        """Bring the plan and the permissions up to date. Return None if the rule must not run."""
        self._now = now
        key = self._domain.keys.get(self.rule.owner.key_id) if self.rule else None
        if self.principal and key is self._key and (key is None or key.expires_at is None):
            return self.plan
        self.principal, self._key = None, key
        if self.rule is None:
            self._resolve_all()
            self.is_finished = True
            return None
        with self.catch_errors():
            try:
                principal = resolve_principal(self._domain, self.rule.owner, now)
            except UnauthorizedError:
                self._discard_alerts()
                raise
            readable_groups = principal.permissions.groups["S"]
            if self.state.kind != self.rule.kind or not is_scope_readable(self.state.scope, readable_groups):
                self._reset_state(self.rule.kind)
            if self.state.scope != (scope := readable_groups.to_json()):
                self.state.scope, self._is_state_changed = scope, True
            self.plan, self.principal = self.plan or build_plan(self.rule), principal
        return self.plan if self.principal else None

    def _reset_state(self, kind: str) -> None:
        """End all alerts under the old scope, so that none is shown to a reader of the new one."""
        self._resolve_all()
        self._close_history_batches()
        if self.state.kind != kind:
            self.state = RuleState(kind, notify=self.state.notify)
        self.state.last_error, self._is_state_changed = None, True

    def _discard_alerts(self) -> None:
        """A stopped rule cannot know whether its alerts still hold, so it notifies none as resolved."""
        for alert_id in self.alerts.keys() - {FAILURE_ALERT_ID}:
            self._remove_alert(alert_id)

    # Time

    def record_evaluation(self, now: int, started_at: int) -> None:
        """Note any downtime since the last evaluation, and schedule the next. `started_at` is the server's start."""
        assert self.plan
        state, every = self.state, self.plan.every
        if state.evaluated_at is None:
            state.downtimes, self._is_state_changed = [(0, started_at)], True
        elif not self._has_run or now - state.evaluated_at > 2 * every + MINUTE:
            state.downtimes = [*state.downtimes[1 - _MAX_DOWNTIMES :], (state.evaluated_at, now)]
            self._is_state_changed = True
        state.evaluated_at, self._now, self._has_run = now, now, True
        self.due_at = now + every - (now - self.due_at) % every if self.due_at else now + every

    def mark_downtime(self) -> None:
        """Have the time from the last evaluation to the next count as downtime, however short it is."""
        self._has_run = False

    def set_time(self, now: int) -> None:
        self._now = now

    def is_awaiting_reports(self) -> bool:
        """Return whether a series may lack a current point only because the server was down."""
        return any(
            end - start > MINUTE and 0 <= self._now - end < DEFAULT_LOOKBACK
            for start, end in self.state.downtimes[-1:]
            if start
        )

    # Alerts

    def build_alert_labels(self, series_labels: dict[str, str]) -> dict[str, str]:
        assert self.plan
        labels = dict(series_labels)
        if (metric := labels.pop(METRIC_LABEL, None)) and self.plan.selects_many_metrics:
            labels["metric"] = metric
        labels |= self.plan.rule.labels | {"alertname": self.name}
        return {name: value for name, value in sorted(labels.items()) if value}

    def activate_alert(self, alert_id: int, labels: dict[str, str], value: str, address: int | None = None) -> Alert:
        """Record that the condition holds for an alert."""
        alert = self.alerts.get(alert_id)
        if alert is None or alert.state == "resolved":
            if len(self.alerts) >= limits.ALERTS_PER_RULE:
                raise LimitError(
                    f"The rule has over {limits.ALERTS_PER_RULE:,} alerts: aggregate, or select fewer series"
                )
            is_notified = alert is not None and alert.is_notified
            alert = self.alerts[alert_id] = Alert(labels, "pending", value, self._now, is_notified=is_notified)
            self._changed_ids.add(alert_id)
            if alert_id != FAILURE_ALERT_ID and self.plan and self.plan.for_duration:
                self._transitions.append(Transition(labels, "pending", value))
        if alert.cleared_at is not None:
            alert.cleared_at = None
            self._changed_ids.add(alert_id)
        alert.value = value
        if address is not None:
            alert.address, self.alert_ids_by_address[address] = address, alert_id
        for_duration = self.plan.for_duration if self.plan and alert_id != FAILURE_ALERT_ID else 0
        if alert.state == "pending" and self._now - alert.active_at >= for_duration:
            alert.state, alert.fired_at = "firing", self._now
            self._record_transition(alert_id, alert, "firing")
        return alert

    def clear_alert(self, alert_id: int, value: str | None = None, *, immediately: bool = False) -> None:
        """Record that the condition does not hold. A firing alert resolves after `keep_firing_for`."""
        alert = self.alerts.get(alert_id)
        if alert is None or alert.state == "resolved":
            return
        if alert.cleared_at is None:
            alert.cleared_at = self._now
            self._changed_ids.add(alert_id)
        alert.value, is_firing = value or alert.value, alert.state == "firing"
        if is_firing and not immediately and self.plan and self._now - alert.cleared_at < self.plan.keep_firing_for:
            return
        alert.state, alert.cleared_at = "resolved", self._now
        self._record_transition(alert_id, alert, "resolved" if is_firing else "inactive")

    def list_active_ids(self) -> list[int]:
        return [key for key, alert in self.alerts.items() if alert.state != "resolved" and key != FAILURE_ALERT_ID]

    def mark_changed(self, *alert_ids: int) -> None:
        """Have the state stored, and the values of these alerts."""
        self._changed_value_ids.update(alert_ids)
        self._is_state_changed = True

    def set_error(self, message: str | None) -> None:
        message = message and message[: limits.NAME_CHARACTERS]
        if message == self.state.last_error:
            return
        if message and not self.state.last_error:
            log.warning("Domain %s: the rule %r cannot run: %r", self._domain.name, self.name, message)
        self.state.last_error, self._is_state_changed = message, True
        if message:
            self.activate_alert(FAILURE_ALERT_ID, {"alertname": "RuleFailure", "rule": self.name}, message)
        else:
            self.clear_alert(FAILURE_ALERT_ID, immediately=True)

    def _resolve_all(self) -> None:
        for alert_id in list(self.alerts):
            self.clear_alert(alert_id, immediately=True)

    def _record_transition(self, alert_id: int, alert: Alert, state: Literal["firing", "resolved", "inactive"]) -> None:
        self._changed_ids.add(alert_id)
        if alert_id != FAILURE_ALERT_ID:
            self._transitions.append(Transition(alert.labels, state, alert.value))
        self._enqueue_notice(alert_id, alert)

    def _enqueue_notice(self, alert_id: int, alert: Alert) -> None:
        """Unless the rule is muted, notify an alert whose state differs from its last notification."""
        is_muted = self.plan is not None and self._now < self.plan.muted_until
        if alert.is_notified != (alert.state == "firing") and not is_muted:
            alert.is_notified = not alert.is_notified
            self._changed_ids.add(alert_id)
            self._notices[alert_id].append(copy.copy(alert))
        if alert.state == "resolved" and not alert.is_notified:
            self._remove_alert(alert_id)

    def _remove_alert(self, alert_id: int) -> None:
        address = self.alerts.pop(alert_id).address
        self._changed_ids.add(alert_id)
        if address is not None and self.alert_ids_by_address.get(address) == alert_id:
            del self.alert_ids_by_address[address]

    def release_held_notices(self) -> None:
        """Notify what has changed during a mute that has ended."""
        for alert_id, alert in list(self.alerts.items()):
            self._enqueue_notice(alert_id, alert)

    # Storing

    def take_changes(self) -> RuleChanges | None:
        """Return what must be stored now, if anything. If storing it fails, this object must be discarded."""
        position = self.state.cursor[1] if self.state.cursor else 0
        silent_for = self.plan.silent_for if self.plan else 0
        save_interval = min(_SAVE_INTERVAL, silent_for // _SAVES_PER_SILENCE or _SAVE_INTERVAL)
        is_stale = (
            abs(self._now - self._saved_at) >= save_interval or position - self._saved_position >= _SAVE_JOURNAL_BYTES
        )
        has_new_channels = self.rule is not None and self.rule.notify != self.state.notify
        if not (self._changed_ids or self._is_state_changed or self.is_finished or has_new_channels or is_stale):
            return None
        self._close_history_batches()
        notifications = self._take_notifications()
        alerts = {key: _encode_json(self.alerts[key]) if key in self.alerts else None for key in self._changed_ids}
        state = None if self.is_finished else _encode_json(self.state)
        changes = RuleChanges(self.name, state, alerts, self._history, notifications)
        self._saved_at, self._saved_position, self._is_state_changed = self._now, position, False
        self._changed_value_ids -= self._changed_ids
        self._changed_ids, self._history = set(), []
        return changes

    def take_value_changes(self) -> Iterator[RuleChanges]:
        """Yield the alerts of which only the value has changed. Call it once `take_changes` has been stored.

        They need no atomicity, so they are stored in small commits, for which other Domains' acks wait only briefly.
        """
        alert_ids, self._changed_value_ids = sorted(self._changed_value_ids), set()
        for batch in batched(alert_ids, VALUES_PER_COMMIT, strict=False):
            if alerts := {key: _encode_json(self.alerts[key]) for key in batch if key in self.alerts}:
                yield RuleChanges(self.name, _encode_json(self.state), {**alerts})

    def _close_history_batches(self) -> None:
        for batch in batched(self._transitions, _TRANSITIONS_PER_BATCH, strict=False):
            self._history.append((len(batch), self._now, _encode_json(TransitionBatch(self.state.scope, list(batch)))))
        self._transitions = []

    def _take_notifications(self) -> list[tuple[str, int, str]]:
        """The n-th change of each alert goes into the n-th notification, so that firing precedes resolved."""
        rounds: list[list[tuple[int, Alert]]] = [[], [], []]
        for alert_id, notices in self._notices.items():
            # Of an alert that flapped within one evaluation, the first change and the final state are enough.
            kept = notices if len(notices) < 3 else [*notices[: 2 - (len(notices) + 1) % 2], notices[-1]]
            for notification_round, notice in zip(rounds, kept, strict=False):
                notification_round.append((alert_id, notice))
        channels = self.rule.notify if self.rule else self.state.notify
        # A channel that was just added has not heard of the alerts that fire already.
        known = (
            [(key, alert) for key, alert in self.alerts.items() if alert.is_notified and key not in self._notices]
            if set(channels) - set(self.state.notify)
            else []
        )
        summary, notifications = self.rule.summary if self.rule else None, []
        for alerts, receivers in [
            (known, set(channels) - set(self.state.notify)),
            *((notices, set(channels)) for notices in rounds),
        ]:
            if alerts and receivers:
                body = build_notification(self._domain.name, self.name, summary, alerts)
                notifications += [(channel, self._now, body) for channel in sorted(receivers)]
        self.state.notify = channels
        self._notices.clear()
        return notifications


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()

"""One Domain's rule states, alerts, alert history and notification queues. Bodies are JSON, opaque but for cursors."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched

import msgspec

from metric_broker.model import limits
from metric_broker.store.database.interface import Database, Row, Transaction, build_placeholders, insert_rows

_IDS_PER_STATEMENT = 500
_HISTORY_ROWS_PER_READ = 200


@dataclass(slots=True)
class RuleChanges:
    """What one evaluation changed of one rule."""

    rule: str
    state: str | None
    """None deletes the rule's state and alerts."""
    alerts: dict[int, str | None] = field(default_factory=dict)
    """By id; None deletes."""
    history: list[tuple[int, int, str]] = field(default_factory=list)
    """Batches of transitions: how many each holds, its time, and its body."""
    notifications: list[tuple[str, int, str]] = field(default_factory=list)
    """The channel, the time of creation, and the body."""


def find_domains_with_rules(database: Database) -> list[str]:
    """Return the Domains that have a rule, the state of a deleted one, or an unsent notification."""
    rows = database.query(
        "SELECT name FROM domains WHERE"
        " EXISTS (SELECT 1 FROM documents WHERE domain = domains.id AND kind = 'rule' AND body IS NOT NULL)"
        " OR EXISTS (SELECT 1 FROM rule_states WHERE domain = domains.id)"
        " OR EXISTS (SELECT 1 FROM notifications WHERE domain = domains.id)"
    )
    return [name for (name,) in rows]


class _CursorFields(msgspec.Struct):
    """The fields of a rule's definition, or of its state, that say which journal records it has yet to check."""

    is_checked_per_point: bool = False
    saved_position: tuple[int, int] = (0, 0)
    cursor: tuple[int, int] | None = None


def list_threshold_cursors(database: Database, domain_id: int) -> list[tuple[int, int]]:
    """Return the journal position from which each alert that is checked on every point would continue after a crash."""
    decode = msgspec.json.Decoder(_CursorFields).decode
    sql = "SELECT name, body FROM documents WHERE domain = ? AND kind = 'rule' AND body IS NOT NULL"
    rules = {msgspec.json.decode(name): decode(body) for name, body in database.query(sql, domain_id)}
    states = RuleTables(database, domain_id).read_states() if rules else []
    cursors = {name: decode(body).cursor for name, body in states}
    return [cursors.get(name) or rule.saved_position for name, rule in rules.items() if rule.is_checked_per_point]


class RuleTables:
    """Any node may read. Only the holder of the Domain's lease writes, through one instance."""

    def __init__(self, database: Database, domain_id: int) -> None:
        self._database, self._domain_id = database, domain_id
        # Ids are the previous maximum plus one, and PostgreSQL runs transactions concurrently.
        self._write_lock = threading.Lock()

    def read_states(self) -> list[Row]:
        """Return (rule, body) rows."""
        return self._database.query("SELECT rule, body FROM rule_states WHERE domain = ?", self._domain_id)

    def read_states_and_alerts(self, rule: str | None = None) -> tuple[list[Row], list[Row]]:
        """Return (rule, body) and (rule, id, body) rows of one snapshot, for one rule or for all."""
        condition, parameters = ("", ()) if rule is None else (" AND rule = ?", (rule,))
        with self._database.read() as transaction:
            states, alerts = (
                transaction.query(f"SELECT {source} WHERE domain = ?{condition}", self._domain_id, *parameters)
                for source in ("rule, body FROM rule_states", "rule, id, body FROM alerts")
            )
        return states, alerts

    def scan_history(self, rule: str | None, first_time: int, last_time: int, max_id: int) -> Iterator[Row]:
        """Yield (id, time, rule, body) rows, newest first. `id` numbers the first transition of the row's batch."""
        condition, parameters = ("", ()) if rule is None else (" AND rule = ?", (rule,))
        while rows := self._database.query(
            "SELECT id, time, rule, body FROM alert_history WHERE domain = ? AND id <= ? AND time BETWEEN ? AND ?"
            f"{condition} ORDER BY id DESC LIMIT {_HISTORY_ROWS_PER_READ}",
            *(self._domain_id, max_id, first_time, last_time, *parameters),
        ):
            yield from rows
            max_id = rows[-1][0] - 1

    def write_changes(self, changes: Sequence[RuleChanges]) -> None:
        """Commit state and notifications together, so that a crash neither loses nor repeats a notification."""
        with self._write_lock, self._database.write() as transaction:
            states = [(self._domain_id, change.rule, change.state) for change in changes if change.state]
            insert_rows(transaction, "rule_states", states, _build_upsert("rule"))
            for change in changes:
                self._write_alerts(transaction, change)
            self._append_history(transaction, changes)
            self._append_notifications(transaction, [row for change in changes for row in change.notifications])

    def _write_alerts(self, transaction: Transaction, change: RuleChanges) -> None:
        key = self._domain_id, change.rule
        if change.state is None:
            for table in ("rule_states", "alerts"):
                transaction.query(f"DELETE FROM {table} WHERE domain = ? AND rule = ?", *key)
            return
        rows = [(*key, alert_id, body) for alert_id, body in change.alerts.items() if body]
        insert_rows(transaction, "alerts", rows, _build_upsert("rule, id"))
        deleted_ids = (alert_id for alert_id, body in change.alerts.items() if not body)
        for ids in batched(deleted_ids, _IDS_PER_STATEMENT, strict=False):
            sql = f"DELETE FROM alerts WHERE domain = ? AND rule = ? AND id IN {build_placeholders(len(ids))}"
            transaction.query(sql, *key, *ids)

    def _append_history(self, transaction: Transaction, changes: Sequence[RuleChanges]) -> None:
        if not any(change.history for change in changes):
            return
        sql = "SELECT id + transition_count FROM alert_history WHERE domain = ? ORDER BY id DESC LIMIT 1"
        next_id, rows = next(iter(transaction.query(sql, self._domain_id)), (0,))[0], []
        for change in changes:
            for transition_count, time, body in change.history:
                rows.append((self._domain_id, next_id, transition_count, time, change.rule, body))
                next_id += transition_count
        insert_rows(transaction, "alert_history", rows)
        sql = "DELETE FROM alert_history WHERE domain = ? AND id < ?"
        transaction.query(sql, self._domain_id, next_id - limits.ALERT_HISTORY_TRANSITIONS)

    def _append_notifications(self, transaction: Transaction, notifications: list[tuple[str, int, str]]) -> None:
        for channel in {notification[0] for notification in notifications}:
            key = self._domain_id, channel
            sql = "SELECT coalesce(max(id), 0) FROM notifications WHERE domain = ? AND channel = ?"
            last_id = transaction.query(sql, *key)[0][0]
            queued = [notification[1:] for notification in notifications if notification[0] == channel]
            insert_rows(transaction, "notifications", [(*key, *row) for row in _attach_ids(queued, last_id + 1)])
            sql = "DELETE FROM notifications WHERE domain = ? AND channel = ? AND id <= ?"
            transaction.query(sql, *key, last_id + len(queued) - limits.NOTIFICATIONS_PER_CHANNEL)

    def count_notifications(self) -> dict[str, int]:
        """Return the length of each queue that is not empty, by channel."""
        sql = "SELECT channel, count(*) FROM notifications WHERE domain = ? GROUP BY channel"
        return dict(self._database.query(sql, self._domain_id))

    def read_next_notification(self, channel: str) -> Row | None:
        """Return the oldest (id, created_at, body) row."""
        sql = "SELECT id, created_at, body FROM notifications WHERE domain = ? AND channel = ? ORDER BY id LIMIT 1"
        return next(iter(self._database.query(sql, self._domain_id, channel)), None)

    def read_channel_states(self) -> dict[str, str]:
        rows = self._database.query("SELECT channel, body FROM channel_states WHERE domain = ?", self._domain_id)
        return dict(rows)

    def record_attempt(self, channel: str, state: str, finished: Row | None) -> None:
        """Store a channel's state, and remove `finished`, a row of `read_next_notification`."""
        with self._write_lock, self._database.write() as transaction:
            insert_rows(transaction, "channel_states", [(self._domain_id, channel, state)], _build_upsert("channel"))
            if finished:
                # Ids start again if the channel was removed and added during the attempt.
                sql = "DELETE FROM notifications WHERE domain = ? AND channel = ? AND id = ? AND created_at = ?"
                transaction.query(sql, self._domain_id, channel, *finished[:2])


def delete_channel_rows(transaction: Transaction, domain_id: int, channel: str) -> None:
    for table in ("notifications", "channel_states"):
        transaction.query(f"DELETE FROM {table} WHERE domain = ? AND channel = ?", domain_id, channel)


def _build_upsert(key_columns: str) -> str:
    return f"ON CONFLICT (domain, {key_columns}) DO UPDATE SET body = excluded.body"


def _attach_ids(rows: Sequence[Row], first_id: int) -> Iterator[Row]:
    return ((row_id, *row) for row_id, row in enumerate(rows, first_id))

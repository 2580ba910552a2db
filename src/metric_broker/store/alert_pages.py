"""Reads a bounded page of one Domain's alerts."""

from collections.abc import Sequence

from metric_broker.store.database.interface import Database, Row, build_placeholders


def read_alert_page(
    database: Database, domain_id: int, rules: Sequence[str], start: tuple[str, int] | None, limit: int
) -> tuple[list[Row], list[Row]]:
    """Return (rule, body) states and, from `start` on, (rule, id, body) alerts, both of one snapshot."""
    if not rules:
        return [], []
    condition = f"WHERE domain = ? AND rule IN {build_placeholders(len(rules))}"
    with database.read() as transaction:
        states = transaction.query(f"SELECT rule, body FROM rule_states {condition}", domain_id, *rules)
        alerts = transaction.query(
            f"SELECT rule, id, body FROM alerts {condition} AND (rule, id) >= (?, ?) ORDER BY rule, id LIMIT ?",
            *(domain_id, *rules, *(start or ("", 0)), limit),
        )
    return states, alerts

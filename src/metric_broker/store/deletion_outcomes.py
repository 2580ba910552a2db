"""The results of finished purges and sweeps, for other nodes, for the audit log, and for recovery."""

from typing import NamedTuple

from metric_broker.store.database.interface import Transaction, insert_rows
from metric_broker.store.deletions import Deletion, Purge


class Outcome(NamedTuple):
    first_address: int
    last_address: int
    """The series that a purge had sealed; an empty range for a sweep."""
    match_count: int
    """The points deleted, or those that a purge rejected by its `max_deleted` would have deleted."""


def insert_outcome(transaction: Transaction, domain_id: int, position: int, deletion: Deletion, count: int) -> None:
    addresses = (deletion.first_address, deletion.last_address) if isinstance(deletion, Purge) else (1, 0)
    insert_rows(transaction, "deletions", [(domain_id, position, *addresses, count)], "ON CONFLICT DO NOTHING")


def read_outcomes(source: Transaction, domain_id: int, first_position: int) -> dict[int, Outcome]:
    """Return the outcomes from `first_position` on, by the position at which their records end."""
    sql = f"SELECT position, {', '.join(Outcome._fields)} FROM deletions WHERE domain = ? AND position >= ?"
    return {position: Outcome(*fields) for position, *fields in source.query(sql, domain_id, first_position)}


def read_outcome(source: Transaction, domain_id: int, position: int) -> int | None:
    """Return the match count of the deletion whose record ends at `position`, or None if it has not finished."""
    rows = source.query("SELECT match_count FROM deletions WHERE domain = ? AND position = ?", domain_id, position)
    return rows[0][0] if rows else None

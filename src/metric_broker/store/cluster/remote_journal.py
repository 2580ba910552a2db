"""The statements through which a node follows a journal that other nodes append to as well."""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from metric_broker.model.errors import BrokerError, OutcomeUnknownError
from metric_broker.store.cluster.fencing import INCARNATION
from metric_broker.store.cluster.membership import IS_LIVE
from metric_broker.store.database.interface import Database, Transaction
from metric_broker.store.journal.journal import Journal, JournalEntry, JournalPosition

CHANNEL_PREFIX = "metric_broker_"
"""Followed by a node's id. The payload is the name of a Domain that has changed."""
_LOOKUP_TIMEOUT_SECONDS = 10
_LOOKUP_RETRY_SECONDS = 0.1
_READ_STATES = f"""
SELECT id, version, {INCARNATION}, checkpoint_seq, checkpoint_position,
    coalesce(newest.seq, checkpoint_seq), coalesce(newest.position, checkpoint_position),
    greatest(checkpoint_position, (SELECT max(position) FROM deletions WHERE domain = id))
FROM domains LEFT JOIN LATERAL (
    SELECT seq, position FROM journal WHERE domain = id ORDER BY seq DESC, position DESC LIMIT 1
) AS newest ON true WHERE id = ANY(CAST(? AS BIGINT[]))"""
# Notifications are sent with the commit, or not at all. Sending any takes a lock for the whole server, so a commit
# notifies only the nodes that have one of its Domains loaded.
_NOTIFY_NODES = f"""
WITH changed AS MATERIALIZED (SELECT id, name FROM domains WHERE id = ANY(CAST(? AS BIGINT[])) ORDER BY id {{}})
SELECT (SELECT count(*) FROM changed), count(pg_notify('{CHANNEL_PREFIX}' || nodes.id, name))
FROM nodes, changed WHERE nodes.id <> ? AND {IS_LIVE} AND changed.id = ANY(loaded_domains)"""
_FIND_RECORD = """
SELECT checkpoint_position, (SELECT data FROM journal WHERE domain = id AND seq = ? AND position = ?)
FROM domains WHERE id = ?"""


class DomainState(NamedTuple):
    """One Domain as the database has it."""

    version: int
    incarnation: str
    checkpoint: JournalPosition
    end: JournalPosition
    finished_position: int
    """Maintenance has finished the jobs of all records up to this position."""


def read_states(source: Transaction, domain_ids: Collection[int]) -> dict[int, DomainState]:
    return {
        domain_id: DomainState(version, incarnation, JournalPosition(*row[:2]), JournalPosition(*row[2:4]), row[4])
        for domain_id, version, incarnation, *row in source.query(_READ_STATES, list(domain_ids))
    }


def read_incarnation(source: Transaction) -> str:
    return str(source.query(f"SELECT {INCARNATION}")[0][0])


def has_records_from(source: Transaction, domain_id: int, start: JournalPosition) -> bool:
    """Return whether no record after `start` has been trimmed."""
    sql = "SELECT position - length(data) FROM journal WHERE domain = ? ORDER BY seq, position LIMIT 1"
    return any(position <= start.position for (position,) in source.query(sql, domain_id))


def notify_nodes(source: Transaction, node_id: str, domain_ids: Collection[int], *, lock_domains: bool = False) -> None:
    """Notify the nodes other than `node_id` that have one of the Domains loaded."""
    source.query(_NOTIFY_NODES.format("FOR UPDATE" if lock_domains else ""), list(domain_ids), node_id)


def read_missed_entries(source: Transaction, journal: Journal, end: JournalPosition) -> list[JournalEntry] | None:
    """Return the records from `journal.end` to `end`, or None unless they are contiguous and intact."""
    reached, entries = journal.end, list[JournalEntry]()
    if reached < end:
        for batch in journal.read_batches(reached, end, transaction=source):
            entries += batch
    for entry in entries:
        if entry.start_position != reached or not entry.is_intact:
            return None
        reached = entry.end_position
    return entries if reached == end else None


def resolve_unknown_commit(
    database: Database, entries: Sequence[tuple[int, JournalEntry]], error: OutcomeUnknownError
) -> bool:
    """Return whether the commit of `entries`, each with its Domain's id, succeeded. Raises `error` if unknown."""
    deadline = time.monotonic() + _LOOKUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            with database.write() as transaction:
                # The lock waits for the old transaction to end. And as this is a write, its own commit waits for the
                # synchronous standby, which then has the old one too.
                transaction.query("UPDATE domains SET version = version WHERE id = ?", entries[0][0])
                results = {_is_in_journal(transaction, domain_id, entry) for domain_id, entry in entries}
        except BrokerError:
            time.sleep(_LOOKUP_RETRY_SECONDS)
            continue
        if False in results or results == {True}:
            return False not in results
        break
    raise error


def _is_in_journal(source: Transaction, domain_id: int, entry: JournalEntry) -> bool | None:
    """Return None if it may have been sealed and trimmed."""
    for checkpoint_position, data in source.query(_FIND_RECORD, *entry.end_position, domain_id):
        return None if data is None and checkpoint_position >= entry.position else bool(data == entry.data)
    return False

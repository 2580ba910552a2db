"""The state that changes with every batch: a forward's progress at its site, and its cursor at the centre."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from metric_broker.model.addresses import format_group
from metric_broker.store.database.interface import Database, Transaction, insert_rows

_HELD_PREFIX = "held "
"""With a Group, the kind of the row of its held addresses."""


class Span(NamedTuple):
    """The points of a range of addresses in one Group, within a range of x. All ends are included."""

    first_address: int
    last_address: int
    first_x: int
    last_x: int


class SettingsPosition(NamedTuple):
    """A row of the `documents` table, in the order of changes."""

    version: int = 0
    kind: str = ""
    name: str = ""


class Progress(Struct, frozen=True):
    """Every point that the centre lacks is in the journal after `seq`, in one of `spans`, or on a held address."""

    seq: int | None = None
    """None until the first pass has listed the existing history."""
    spans: list[Span] = []
    settings_position: SettingsPosition = SettingsPosition()
    batch_id: int = 0
    """Of the last batch that the centre is known to have stored."""
    history_batch_id: int = 0
    """Of the last such batch that cannot be rebuilt from the journal."""
    behind_since: int | None = None
    last_error: str | None = None


Held = dict[int, str]
"""By address, why its points are not being sent."""


class Cursor(Struct, frozen=True):
    """The last batch that a centre stored from a forward."""

    batch_id: int = 0
    seq: int = 0
    """The sender's `Progress.seq` after it."""


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _write_states(transaction: Transaction, domain_id: int, forward_id: str, states: Mapping[str, object]) -> None:
    rows = [(domain_id, forward_id, kind, _encode(state)) for kind, state in states.items()]
    on_conflict = "ON CONFLICT (domain, forward_id, kind) DO UPDATE SET body = excluded.body"
    insert_rows(transaction, "forward_states", rows, on_conflict)


# At a site


def create_progress(transaction: Transaction, domain_id: int, forward_id: str, now: int) -> None:
    _write_states(transaction, domain_id, forward_id, {"progress": Progress(behind_since=now)})


def delete_progress(transaction: Transaction, domain_id: int, forward_id: str) -> None:
    transaction.query("DELETE FROM forward_states WHERE domain = ? AND forward_id = ?", domain_id, forward_id)


def read_progress(database: Database, domain_id: int, forward_id: str) -> tuple[Progress, Held]:
    progress, held = Progress(), Held()
    sql = "SELECT kind, body FROM forward_states WHERE domain = ? AND forward_id = ?"
    for kind, body in database.query(sql, domain_id, forward_id):
        if kind == "progress":
            progress = msgspec.json.decode(body, type=Progress)
        elif kind.startswith(_HELD_PREFIX):
            held |= msgspec.json.decode(body, type=Held)
    return progress, held


def save_progress(
    database: Database, domain_id: int, forward_id: str, progress: Progress, held_by_group: Mapping[int, Held]
) -> None:
    """`held_by_group` has the Groups that have changed. Nothing is written for a forward that has been removed."""
    sql = "UPDATE forward_states SET body = ? WHERE domain = ? AND forward_id = ? AND kind = 'progress' RETURNING 1"
    with database.write() as transaction:
        if transaction.query(sql, _encode(progress), domain_id, forward_id):
            states = {_HELD_PREFIX + format_group(group): held for group, held in held_by_group.items()}
            _write_states(transaction, domain_id, forward_id, states)


def find_forwarding_domains(source: Transaction) -> list[str]:
    sql = "SELECT name FROM domains WHERE id IN (SELECT domain FROM forward_states WHERE kind = 'progress')"
    return [name for (name,) in source.query(sql)]


def find_record_after(source: Transaction, domain_id: int, seq: int) -> tuple[int, int] | None:
    """Return the start position and the time of the first journal record after `seq`."""
    sql = (
        "SELECT position - length(data), time FROM journal WHERE domain = ? AND seq > ? ORDER BY seq, position LIMIT 1"
    )
    return next(iter(source.query(sql, domain_id, seq)), None)


def read_changed_settings(
    source: Transaction, domain_id: int, after: SettingsPosition, max_version: int, max_count: int
) -> list[SettingsPosition]:
    """Return the next Tags and discriminations that have changed, up to `max_version` of the Domain."""
    rows = source.query(
        "SELECT version, kind, name FROM documents WHERE domain = ? AND version BETWEEN ? AND ?"
        # The concatenation keeps SQLite on the index by version.
        " AND kind || '' IN ('tag', 'discrimination') AND (version, kind, name) > (?, ?, ?)"
        " ORDER BY version, kind, name LIMIT ?",
        *(domain_id, after.version, max_version, *after, max_count),
    )
    return list(map(SettingsPosition._make, rows))


# At a centre


def read_cursor(source: Transaction, domain_id: int, forward_id: str) -> Cursor:
    sql = "SELECT body FROM forward_states WHERE domain = ? AND forward_id = ? AND kind = 'cursor'"
    rows = source.query(sql, domain_id, forward_id)
    return msgspec.json.decode(rows[0][0], type=Cursor) if rows else Cursor()


def count_cursors(source: Transaction, domain_id: int) -> int:
    return int(
        source.query("SELECT count(*) FROM forward_states WHERE domain = ? AND kind = 'cursor'", domain_id)[0][0]
    )


def advance_cursor(transaction: Transaction, domain_id: int, forward_id: str, previous_id: int, cursor: Cursor) -> bool:
    """Store `cursor` if the last batch is `previous_id`, and return whether it is. The Domain must be locked."""
    if read_cursor(transaction, domain_id, forward_id).batch_id != previous_id:
        return False
    _write_states(transaction, domain_id, forward_id, {"cursor": cursor})
    return True

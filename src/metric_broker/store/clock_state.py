"""What the broker has learned about its wall clock, stored so that it survives restarts and reaches all nodes."""

from collections.abc import Callable

import msgspec
from msgspec import Struct

from metric_broker.model.times import DAY
from metric_broker.store.database.interface import Database
from metric_broker.store.deletions import DayShift


class ClockState(Struct, frozen=True):
    last_seen: int
    """The wall time of the latest save."""
    hold_remaining: int = 0
    """For how much more running time, in nanoseconds, automatic sweeps are suspended."""
    shifts_by_run: dict[str, list[DayShift]] = {}
    """By a random id of the server process that observed the steps."""


def load_clock_state(database: Database) -> ClockState | None:
    """Return None for a new database. One from format 1 has only the day of its last sweep."""
    if rows := database.query("SELECT body FROM clock"):
        return msgspec.json.decode(rows[0][0], type=ClockState)
    swept_day = database.query("SELECT max(swept_day) FROM domains")[0][0]
    return None if swept_day is None else ClockState(swept_day * DAY)


def update_clock_state(database: Database, update: Callable[[ClockState | None], ClockState]) -> ClockState:
    """Replace the stored state atomically, and return the new one."""
    with database.write() as transaction:
        # The upsert locks the row, even if it does not exist yet.
        ((body,),) = transaction.query(
            "INSERT INTO clock VALUES (1, '') ON CONFLICT (id) DO UPDATE SET id = 1 RETURNING body"
        )
        state = update(msgspec.json.decode(body, type=ClockState) if body else None)
        transaction.query("UPDATE clock SET body = ?", msgspec.json.encode(state).decode())
    return state

"""Detects steps of the wall clock, so that none of them makes retention delete points early.

A step is a change of the offset between the wall clock and the running clock, which is monotonic. It has two effects:
- After a step of over a day, automatic sweeps are held for a day of running time.
- The stored days of points from before a forward step are shifted by it, which keeps their true age.
"""

import logging
import secrets
import threading
from typing import NamedTuple

from metric_broker.model.times import DAY, HOUR, MINUTE, Clock, format_time
from metric_broker.store.clock_state import ClockState, load_clock_state, update_clock_state
from metric_broker.store.database.interface import Database
from metric_broker.store.deletions import DayShift

log = logging.getLogger(__name__)

_MIN_STEP = MINUTE
_MAX_TRUSTED_STEP = DAY
_HOLD_DURATION = DAY
_SAVE_INTERVAL = MINUTE


class _Interval(NamedTuple):
    """A span of running time without a step."""

    start: int
    end: int
    offset: int
    """The wall time minus the running time."""


class ClockMonitor:
    """Thread-safe. Only the constructor and `save` block."""

    def __init__(self, database: Database, clock: Clock, running_clock: Clock) -> None:
        self._database, self._clock, self._running_clock = database, clock, running_clock
        self._lock = threading.Lock()
        self._run_id = secrets.token_hex(8)
        self._started_at = self._saved_at = self._hold_end = running_time = running_clock()
        now = clock()
        self._intervals = [_Interval(running_time, running_time, now - running_time)]
        self._has_unsaved_step = True
        self._own_hold_end = running_time
        state = load_clock_state(database) or ClockState(now)
        self._stored_shifts = state.shifts_by_run
        self._hold_end += state.hold_remaining
        # A sweep that was missed by less than a day is routine.
        if now // DAY - state.last_seen // DAY > 1 or state.last_seen - now > _MAX_TRUSTED_STEP:
            self._start_hold(state.last_seen, now, running_time)
        elif state.hold_remaining:
            log.warning("After a jump of the clock, automatic sweeps wait %.1f more hours", state.hold_remaining / HOUR)

    def _start_hold(self, previous_time: int, now: int, running_time: int) -> None:
        log.warning(
            "The clock has jumped from %s to %s: automatic sweeps wait for 24 hours of running time. "
            "Meanwhile correct the clock, or raise retention_days to keep old points",
            *(format_time(max(time, 0)) for time in (previous_time, now)),
        )
        self._hold_end = self._own_hold_end = running_time + _HOLD_DURATION

    def read_time(self) -> int:
        """Return the wall time, after accounting for any step that led to it."""
        with self._lock:
            running_time, now, current = self._running_clock(), self._clock(), self._intervals[-1]
            step = now - running_time - current.offset
            # The step happened at an unknown moment since the last call, so both intervals include that span.
            self._intervals[-1] = current._replace(end=running_time)
            if abs(step) >= _MIN_STEP:
                self._intervals.append(_Interval(current.end, running_time, now - running_time))
                self._has_unsaved_step = True
            if abs(step) > _MAX_TRUSTED_STEP:
                self._start_hold(now - step, now, running_time)
            return now

    def read_trusted_time(self) -> int | None:
        """Return the wall time, or None while irreversible decisions must not be based on it."""
        now = self.read_time()
        return now if self._running_clock() >= self._hold_end else None

    def get_uptime(self) -> int:
        return self._running_clock() - self._started_at

    def list_shifts(self) -> list[DayShift]:
        """Return the shifts of all runs, as of the last `read_time`."""
        with self._lock:
            shifts_by_run = {**self._stored_shifts, self._run_id: self._compute_own_shifts()}
        return sorted({shift for shifts in shifts_by_run.values() for shift in shifts})

    def _compute_own_shifts(self) -> list[DayShift]:
        """They are relative to the current offset, so a step that was undone leaves none."""
        shifts = []
        for start, end, offset in self._intervals[:-1]:
            if (step := self._intervals[-1].offset - offset) >= _MIN_STEP:
                first_day, last_day = (start + offset) // DAY, (end + offset) // DAY
                day_count = (end + offset + step) // DAY - last_day if first_day == last_day else -(-step // DAY)
                if day_count:
                    shifts.append(DayShift(first_day, last_day, day_count))
        return shifts

    def is_save_due(self) -> bool:
        return self._has_unsaved_step or self._running_clock() - self._saved_at >= _SAVE_INTERVAL

    def save(self) -> None:
        """Merge this process's observations into the stored state, and adopt those of other nodes."""
        now = self.read_time()
        with self._lock:
            running_time, interval_count = self._running_clock(), len(self._intervals)
            own_shifts, own_hold = self._compute_own_shifts(), self._own_hold_end - running_time

        def merge_state(stored: ClockState | None) -> ClockState:
            stored = stored or ClockState(now)
            # Bounded by both clocks, so that neither downtime nor several nodes' running times add up.
            elapsed = max(min(now - stored.last_seen, running_time - self._saved_at), 0)
            shifts_by_run = {**stored.shifts_by_run, self._run_id: own_shifts}
            shifts_by_run = {run_id: shifts for run_id, shifts in shifts_by_run.items() if shifts}
            return ClockState(now, max(stored.hold_remaining - elapsed, own_hold, 0), shifts_by_run)

        state = update_clock_state(self._database, merge_state)
        with self._lock:
            self._saved_at, self._stored_shifts = running_time, state.shifts_by_run
            self._hold_end = max(running_time + state.hold_remaining, self._own_hold_end)
            self._has_unsaved_step = len(self._intervals) > interval_count

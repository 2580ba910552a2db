"""The two kinds of deletion. Each holds all that it depends on, so it gives the same result if run again."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from metric_broker.model.addresses import get_group
from metric_broker.model.errors import ConflictError
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.metadata.documents import Retention

CHECKSUM_MISMATCH = -1
"""Stands for the match count of a purge that its `checksum` rejects."""


class Purge(Struct, frozen=True):
    first_address: int
    last_address: int
    """Both in one Group. Series whose x is a time have the lower Tags, so a range also selects by kind of x."""
    first_x: int = MIN
    last_x: int = MAX
    max_deleted: int | None = None
    """If more points than this match, none is deleted."""
    checksum: str | None = None
    """For one address: if the matching points have another checksum, none is deleted.

    Run again after a crash between two of its commits, such a purge keeps the points that it had not reached.
    """

    @property
    def group(self) -> int:
        return get_group(self.first_address)

    def allows(self, match_count: int) -> bool:
        return match_count != CHECKSUM_MISMATCH and (self.max_deleted is None or match_count <= self.max_deleted)

    def check_match_count(self, match_count: int) -> int:
        """Return `match_count`, the result of the purge's job. Raises `ConflictError` if the purge was rejected."""
        if match_count == CHECKSUM_MISMATCH:
            raise ConflictError("checksum differs from that of the matching points, which were kept: read them again")
        if not self.allows(match_count):
            raise ConflictError(
                f"The purge matches {match_count} points, more than max_deleted ({self.max_deleted}): "
                "nothing was deleted"
            )
        return match_count


class DayShift(Struct, frozen=True, array_like=True, order=True):
    """The clock was `day_count` days behind while it showed the days from `first_day` to `last_day`, inclusive."""

    first_day: int
    last_day: int
    day_count: int


class Sweep(Struct, frozen=True):
    today: int
    defaults: Retention
    groups: dict[int, Retention]
    shifts: list[DayShift] = []
    is_daily: bool = False
    """Whether it closes the day before `today`, which is then the day that a future one counts as."""

    def adjust_days(self, stored_days: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the days by which retention and `max_points` judge points. A day in the future counts as today."""
        days = stored_days
        for shift in self.shifts:
            is_shifted = (stored_days >= shift.first_day) & (stored_days <= shift.last_day)
            days = np.maximum(days, stored_days + is_shifted * shift.day_count)
        days = np.minimum(days, self.today)
        return days - (stored_days > self.today) if self.is_daily else days

    def adjust_day_range(self, first_day: int, last_day: int) -> tuple[int, int]:
        """Return the min and max of `adjust_days` over an inclusive range of stored days."""
        if not self.shifts and last_day <= self.today:
            return first_day, last_day
        # The function does not decrease, except after `today` and at the ends of the shifts.
        ends = [
            day
            for shift in self.shifts
            for day in (shift.first_day - 1, shift.first_day, shift.last_day, shift.last_day + 1)
        ]
        days = self.adjust_days(np.clip([first_day, last_day, self.today, self.today + 1, *ends], first_day, last_day))
        return int(days.min()), int(days.max())

    def get_retention(self, group: int) -> Retention:
        return self.groups.get(group, self.defaults)

    def get_first_retained_day(self, group: int) -> int:
        return self.today - self.get_retention(group).retention_days


Deletion = Purge | Sweep

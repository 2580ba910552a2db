"""ParsedConverts local times to UTC."""

from datetime import datetime, timedelta

import numpy as np

from metric_broker.model.errors import BadRequestError
from metric_broker.model.time_zones import parse_time_zone
from metric_broker.model.times import DAY, MINUTE, SECOND, format_time
from metric_broker.tabular.cells import Ints, Mask
from metric_broker.tabular.options import RepeatedHour

_LOCAL_EPOCH = datetime(1970, 1, 1)


class LocalTimeConverter:
    """Arrow's `assume_timezone` is not used, because it has no daylight saving time after 2037."""

    def __init__(self, timezone: str | None, repeated_hour: RepeatedHour | None) -> None:
        self.name = timezone or "UTC"
        self._zone = parse_time_zone(self.name, "--timezone")
        self._repeated_hour = repeated_hour
        self._passes: dict[tuple[int, int], tuple[int, bool]] = {}
        """For a sensor and a day: the last time seen in the repeated hour, and whether that was its second pass."""

    def to_utc(self, local: Ints, rows: Ints, sensors: Ints) -> tuple[Ints, Mask]:
        """Return the UTC times, and which local times a clock change skips."""
        if self.name == "UTC":
            return local, np.zeros(len(local), bool)
        before, after = self._find_offsets(local)
        is_repeated = before > after
        is_later = np.full(len(local), self._repeated_hour == RepeatedHour.LATER)
        if is_repeated.any() and self._repeated_hour is None:
            raise BadRequestError(
                f"Row {rows[is_repeated][0]}: {format_time(int(local[is_repeated][0]))[:-1]} occurs twice in "
                f"{self.name}, as the clocks go back. Pass --repeated-hour in-order (the rows run oldest first), "
                "earlier or later; or a fixed offset as --timezone, if the logger ignores summer time"
            )
        if is_repeated.any() and self._repeated_hour == RepeatedHour.IN_ORDER:
            steps = np.diff(local)
            if (steps < 0).sum() > (steps > 0).sum() + 1:
                raise BadRequestError("--repeated-hour in-order needs the oldest row first: sort the file")
            repeated = zip(*(array[is_repeated].tolist() for array in (local, rows, sensors)), strict=True)
            is_later[is_repeated] = [self._is_second_pass(*point) for point in repeated]
        return local - np.where(is_later, after, before), before < after

    def _is_second_pass(self, local: int, row: int, sensor: int) -> bool:
        last, is_second = self._passes.get((sensor, local // DAY), (-1, False))
        if local <= last and is_second:
            raise BadRequestError(
                f"Row {row}: time steps back more than once in the repeated hour, so --repeated-hour in-order "
                "can't tell its two passes apart. If sensors share the file, pass --by"
            )
        is_second |= local <= last
        self._passes[sensor, local // DAY] = local, is_second
        return is_second

    def _find_offsets(self, local: Ints) -> tuple[Ints, Ints]:
        """Return the offsets before and after a clock change; they differ only in a skipped or repeated hour."""
        days, day_indexes = np.unique(local // DAY, return_inverse=True)
        at_start = self._lookup_offsets(days * (DAY // SECOND), fold=0)
        is_changing = (at_start != self._lookup_offsets((days + 1) * (DAY // SECOND), fold=1))[day_indexes]
        before, after = at_start[day_indexes], at_start[day_indexes]
        minutes, minute_indexes = np.unique(local[is_changing] // MINUTE, return_inverse=True)
        before[is_changing] = self._lookup_offsets(minutes * 60, fold=0)[minute_indexes]
        after[is_changing] = self._lookup_offsets(minutes * 60, fold=1)[minute_indexes]
        return before, after

    def _lookup_offsets(self, seconds: Ints, fold: int) -> Ints:
        moments = ((_LOCAL_EPOCH + timedelta(seconds=second)).replace(fold=fold) for second in seconds.tolist())
        offsets = [self._zone.utcoffset(moment) for moment in moments]
        return np.array(offsets, "timedelta64[ns]").view(np.int64)

"""The options of an import."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class DecimalMark(StrEnum):
    POINT = "point"
    COMMA = "comma"


class RepeatedHour(StrEnum):
    EARLIER = "earlier"
    LATER = "later"
    IN_ORDER = "in-order"


@dataclass(frozen=True, slots=True)
class ImportOptions:
    """Each field is the command's option of that name."""

    group: str | None = None
    prefix: str = ""
    x: Sequence[str] = ()
    by: Sequence[str] = ()
    skip: Sequence[str] = ()
    value: Sequence[str] = ()
    bucket: str | None = None
    replace: bool = False
    time_format: str | None = None
    timezone: str | None = None
    repeated_hour: RepeatedHour | None = None
    decimal: DecimalMark | None = None
    missing: Sequence[str] = ()
    keep: Sequence[float] = ()
    floats: bool = False
    skip_bad_rows: bool = False
    delimiter: str | None = None
    header: int | None = None
    encoding: str | None = None
    sheet: str | None = None

"""The columns of a file from `export`.

A Parquet column has one type. Where no one type holds every series, each further type gets its own column.
"""

from collections.abc import Iterable

import msgspec

BASE_COLUMNS = ("x", "address", "name", "y")
FLOAT_X = "x_float"
INTEGER_Y = {"i": "y_int64", "u": "y_uint64"}
"""By NumPy's kind code."""
SETTINGS = "settings"
ALL_COLUMNS = (*BASE_COLUMNS, SETTINGS, FLOAT_X, *INTEGER_Y.values())


class ExportedSettings(msgspec.Struct, omit_defaults=True):
    """The JSON in the column `settings`, on each series' first row."""

    source: str | None = None
    unit: str | None = None
    metric: str | None = None
    labels: dict[str, str] = {}
    texts: dict[int, str] = {}
    discrimination: str | None = None
    """The name of the shared discrimination that has the `texts`; None if they are the Tag's own."""
    max_gap: str | float | None = None
    interpolation: str | None = None


def is_export(names: Iterable[str]) -> bool:
    return {"x", "address", "y"} <= {name.lower() for name in names}

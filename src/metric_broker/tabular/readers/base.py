"""What the readers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from metric_broker.model.addresses import Ranges
from metric_broker.model.errors import BadRequestError
from metric_broker.tabular.cells import Ints
from metric_broker.tabular.options import ImportOptions
from metric_broker.tabular.series import SeriesRegistry
from metric_broker.tabular.spool import Spool

ROWS_PER_FILE = 1 << 44
"""A point's row in the spool is `file index * ROWS_PER_FILE + row number`."""


@dataclass(slots=True)
class ImportContext:
    """The state that the readers of one import share."""

    options: ImportOptions
    spool: Spool
    registry: SeriesRegistry = field(default_factory=SeriesRegistry)
    file_index: int = 0
    file_by_stem: dict[str, int] = field(default_factory=dict)
    """The files that series are named after."""

    def add_points(self, series: NDArray[Any] | int, x: Ints, y: Ints, kinds: NDArray[Any] | int, rows: Ints) -> None:
        self.spool.add(series, x, y, kinds, rows + self.file_index * ROWS_PER_FILE if self.file_index else rows)

    def require_groups(self) -> Ranges:
        if self.options.group is None:
            raise BadRequestError("Pass --group, such as --group 000C: the Groups in which the series get their Tags")
        return Ranges.from_text(self.options.group, "--group")

    def reject_options(self, file_kind: str, *names: str) -> None:
        for name in names:
            if getattr(self.options, name):
                raise BadRequestError(f"--{name} does not apply to {file_kind}: omit it")


class Reader(ABC):
    def __init__(self, context: ImportContext) -> None:
        self._context, self._options, self._registry = context, context.options, context.registry
        self.notes: list[str] = []
        """How the file was interpreted. Complete after `read`."""
        self.skipped: list[str] = []
        """What was not imported. Complete after `read`."""
        self.duplicate_hint = "Pass --replace to keep the last one"

    @abstractmethod
    def read(self) -> Iterator[float]:
        """Add the file's series and points to the context, yielding the fraction of the file that each step read."""

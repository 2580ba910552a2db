"""One measured figure, and the targets that it is held to."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray


class Unit(Enum):
    PER_SECOND = "/s"
    PER_CPU_SECOND = "/CPU s"
    SECONDS = " s"
    MILLISECONDS = " ms"
    MEGABYTES = " MB"
    BYTES = " B"

    @property
    def is_rate(self) -> bool:
        return self in (Unit.PER_SECOND, Unit.PER_CPU_SECOND)

    def format(self, value: float) -> str:
        size, prefix = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e4 else (1, "")
        digits = np.format_float_positional(value / size, precision=3, fractional=False, trim="-")
        return f"{digits}{prefix}{self.value}"


@dataclass(frozen=True)
class Times:
    """A target: a minimum ratio to the peer."""

    ratio: float


@dataclass(frozen=True)
class Bound:
    """A target in the row's unit: a floor for a rate, otherwise a ceiling."""

    value: float


Target = Times | Bound


@dataclass(frozen=True)
class Row:
    work: str
    unit: Unit
    broker: float
    peer: float | None = None
    peer_name: str = ""
    must: Target | None = None
    aim: Target | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """Above 1 where the broker is better."""
        if self.peer is None:
            return None
        return self.broker / self.peer if self.unit.is_rate else self.peer / self.broker

    @property
    def score(self) -> float:
        """Orders runs of the same row from worst to best."""
        return self.ratio or (self.broker if self.unit.is_rate else -self.broker)

    def is_within(self, target: Target) -> bool:
        if isinstance(target, Times):
            return self.ratio is not None and self.ratio >= target.ratio
        return self.broker >= target.value if self.unit.is_rate else self.broker <= target.value

    @property
    def target_summary(self) -> str:
        targets = {"must": self.must, "aim": self.aim}
        return ", ".join(f"{name} {'met' if self.is_within(t) else 'missed'}" for name, t in targets.items() if t)


def build_latency_rows(
    work: str, broker: NDArray[np.float64], peer: NDArray[np.float64] | None = None, peer_name: str = "", note: str = ""
) -> list[Row]:
    """Return the p50 and p99 of delays, which are in seconds."""
    rows = []
    for percent in (50, 99):
        broker_ms = float(np.percentile(broker, percent)) * 1000
        peer_ms = None if peer is None else float(np.percentile(peer, percent)) * 1000
        rows.append(Row(f"{work}, p{percent}", Unit.MILLISECONDS, broker_ms, peer_ms, peer_name, note=note))
    return rows

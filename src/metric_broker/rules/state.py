"""What is stored of a running rule. Field names are stored JSON keys, and times are nanoseconds."""

from typing import Literal

from msgspec import Struct

from metric_broker.model.addresses import Ranges

FAILURE_ALERT_ID = 0
"""The alert with which a rule reports that it cannot run. It is notified like any other, and is never listed."""

Health = Literal["ok", "error", "unknown"]
type GroupList = list[str | list[str]]


class Alert(Struct, omit_defaults=True, gc=False):
    labels: dict[str, str]
    state: Literal["pending", "firing", "resolved"]
    """A resolved alert is kept only while a mute holds its notification."""
    value: str
    """As Prometheus writes it, because JSON has no NaN or infinity."""
    active_at: int
    fired_at: int = 0
    cleared_at: int | None = None
    """When its condition stopped holding."""
    is_notified: bool = False
    """Whether the last notification about it said that it fires."""
    address: int | None = None
    last_x: int = 0
    """For a rule that is checked on every point, the series and the latest point that met the condition."""


class Transition(Struct, gc=False):
    labels: dict[str, str]
    state: Literal["pending", "firing", "resolved", "inactive"]
    value: str


class TransitionBatch(Struct):
    scope: GroupList
    transitions: list[Transition]


class RuleState(Struct, omit_defaults=True):
    kind: str
    scope: GroupList = []
    """The Groups that the rule could read. Only a credential that can read them all may see what it found."""
    notify: list[str] = []
    evaluated_at: int | None = None
    last_error: str | None = None
    cursor: tuple[int, int] | None = None
    """The journal position up to which points have been checked."""
    downtimes: list[tuple[int, int]] = []
    """The recent spans in which the rule was not evaluated."""
    output_signature: str = ""
    """The fields of a recording rule that determine its output. It starts again when they change."""
    first_step_ms: int = 0
    next_step_ms: int = 0
    pending_steps: list[tuple[int, int]] = []
    """Sorted spans of steps before `next_step_ms`, both ends included, that must be computed, or computed again."""


def is_scope_readable(scope: GroupList, readable_groups: Ranges) -> bool:
    return not parse_scope(scope) - readable_groups


def parse_scope(scope: GroupList) -> Ranges:
    # A union of claims may have more ranges than `Ranges.from_json` allows in a request.
    pairs = ([item, item] if isinstance(item, str) else item for item in scope)
    return Ranges.from_spans((int(first, 16), int(last, 16)) for first, last in pairs)

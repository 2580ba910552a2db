"""The documents that the registry stores for a Domain. Field names are stored JSON keys."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, quote_value
from metric_broker.model.line_sources import METRIC_LABEL

Interpolation = Literal["previous", "next", "nearest", "linear", "spline"]


class Key(Struct, frozen=True):
    hash: str
    name: str
    admin: bool
    claims: list[dict[str, Any]]
    created_at: int
    expires_at: int | None = None
    last_used_at: int | None = None


class Retention(Struct, frozen=True):
    retention_days: int = limits.RETENTION_DAYS
    max_points: int | None = None

    def is_stricter_than(self, other: Retention) -> bool:
        has_lower_cap = self.max_points is not None and (other.max_points is None or self.max_points < other.max_points)
        return self.retention_days < other.retention_days or has_lower_cap


class GroupSettings(Struct, frozen=True, omit_defaults=True):
    name: str | None = None
    retention_days: int | None = None
    max_points: int | None = None

    @property
    def retention(self) -> Retention | None:
        """None where the Group follows the Domain's defaults, `max_points` included."""
        return None if self.retention_days is None else Retention(self.retention_days, self.max_points)


class TagSettings(Struct, frozen=True, omit_defaults=True, gc=False):
    name: str | None = None
    unit: str | None = None
    interpolation: Interpolation | None = None
    discrimination: str | None = None
    source: str | None = None
    """What the Tag was allocated for."""
    metric: str | None = None
    max_gap: str | float | None = None
    """A duration, or a number where x is a float."""
    labels: dict[str, str] = {}


class Discrimination(Struct, frozen=True, omit_defaults=True):
    items: dict[int, str]
    address: int | None = None
    """The Tag whose text states these are. Such a discrimination is as private as that Tag's points."""
    sender: str | None = None
    """The identity of the site whose forward created it. No other forward may change it."""


Document = Key | Retention | GroupSettings | TagSettings | Discrimination

DOCUMENT_TYPES: dict[str, type[Document]] = {
    "key": Key,
    "defaults": Retention,
    "group": GroupSettings,
    "tag": TagSettings,
    "discrimination": Discrimination,
}


@dataclass(frozen=True, slots=True)
class DocumentKind[Type]:
    """A kind of named document that a higher layer defines. It is decoded on first use, so it needs no registration."""

    name: str
    type: type[Type]

    def decode(self, body: str) -> Type:
        return msgspec.json.decode(body, type=self.type)


def validate_tag(tag: TagSettings) -> None:
    """Check the metric, the labels and the length of each text. Raises `BadRequestError`."""
    labels = tag.labels
    if len(labels) > limits.LABELS_PER_TAG:
        raise BadRequestError(f"labels has {len(labels)} pairs, and the max is {limits.LABELS_PER_TAG}")
    if "" in labels or METRIC_LABEL in labels:
        raise BadRequestError(f'labels: a name must not be empty or "{METRIC_LABEL}", which is the setting `metric`')
    if tag.metric == "":
        raise BadRequestError("metric must not be empty: null clears it")
    longest = max(
        tag.source or "", tag.name or "", tag.metric or "", tag.unit or "", *labels, *labels.values(), key=len
    )
    if len(longest) > limits.NAME_CHARACTERS:
        raise BadRequestError(
            f"A source, name, metric, unit or label has {len(longest)} characters, and the max is "
            f"{limits.NAME_CHARACTERS}: {quote_value(longest)}"
        )


def normalize_labels(tag: TagSettings) -> TagSettings:
    """Sort the labels by name. As in Prometheus, a label with an empty value is no label."""
    if "" not in tag.labels.values() and list(tag.labels) == sorted(tag.labels):
        return tag
    return msgspec.structs.replace(tag, labels={name: value for name, value in sorted(tag.labels.items()) if value})

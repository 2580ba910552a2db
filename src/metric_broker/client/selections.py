"""Converts a call's selection of series, and its x values, to REST's parameters."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from metric_broker.client.transport import Json, drop_none
from metric_broker.client.values import X, convert_to_nanoseconds
from metric_broker.model.addresses import FULL_RANGE, Ranges, format_address, get_group, get_tag, parse_address
from metric_broker.model.dtypes import X_F16, make_tag
from metric_broker.model.errors import BadRequestError
from metric_broker.model.times import format_time

Select = str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]]
"""Groups (`"000C,0064-00C7"`), addresses (`"000C:3E01"`), entries of `series()`, or a selector (`'temp{site="A"}'`)."""

_TIME_TAGS = Ranges(((0, make_tag(X_F16 << 4) - 1),))
# A metric name cannot start with a digit, so such text is a Group or an address, however mistyped.
_HEX_TARGETS = re.compile(r"\d.*|[0-9A-Fa-f]{4}(\s*[-:,][-:,\s0-9A-Fa-f]*)?|", re.DOTALL)
_MAX_ADDRESSES_IN_URL = 500


@dataclass(frozen=True, slots=True)
class SeriesSelection:
    """The series that match every field that is not None."""

    groups: Ranges | None = None
    tags: Ranges = FULL_RANGE
    addresses: frozenset[str] | None = None
    selector: str | None = None

    def to_body(self) -> Json:
        if self.addresses is not None:
            return {"addresses": sorted(self.addresses)}
        groups = None if self.groups is None else self.groups.to_json()
        return drop_none({"groups": groups, "tags": self.tags.to_json(), "select": self.selector})

    def to_params(self) -> Json:
        """Return the URL parameters. Those of a long address list select a superset: see `filter_entries`."""
        if self.addresses is not None and len(self.addresses) <= _MAX_ADDRESSES_IN_URL:
            return {"addresses": ",".join(sorted(self.addresses))}
        groups = None if self.groups is None else self.groups.to_text()
        return drop_none({"groups": groups, "tags": self.tags.to_text(), "select": self.selector})

    def filter_entries(self, entries: Iterable[Json]) -> list[Json]:
        return [entry for entry in entries if self.addresses is None or entry["address"] in self.addresses]


def is_selector(text: str) -> bool:
    return not _HEX_TARGETS.fullmatch(text.strip())


def parse_selection(select: Select | None, tags: Select | None = None) -> SeriesSelection:
    """With `select` None, the selection is every Group that the credential may read."""
    tag_ranges = FULL_RANGE if tags is None else parse_ranges(tags, "tags")
    if select is None:
        return SeriesSelection(tags=tag_ranges)
    texts = list_texts(select, "select")
    if selectors := [text for text in texts if is_selector(text)]:
        if len(texts) > 1:
            raise BadRequestError(f"A selector must be the only item of select, but {selectors[0]!r} is one of several")
        return SeriesSelection(tags=tag_ranges, selector=selectors[0])
    items = _split_items(texts)
    if not any(":" in item for item in items):
        return SeriesSelection(parse_ranges(items, "groups"), tag_ranges)
    if tags is not None or not all(":" in item for item in items):
        raise BadRequestError(f"select ({items[0]}, …) must be either addresses, or Groups with optional tags")
    addresses = {parse_address(item) for item in items}
    groups = set(map(get_group, addresses))
    distinct_tags = set(map(get_tag, addresses))
    is_cross_product = len(groups) * len(distinct_tags) == len(addresses)
    return SeriesSelection(
        Ranges.from_spans((group, group) for group in groups),
        Ranges.from_spans((tag, tag) for tag in distinct_tags),
        None if is_cross_product else frozenset(map(format_address, addresses)),
    )


def parse_ranges(select: Select, field: str) -> Ranges:
    return Ranges.from_text(",".join(_split_items(list_texts(select, field))), field)


def list_texts(select: Select, field: str) -> list[str]:
    """Return the strings in `select`, with each series entry replaced by its address."""
    items = list(select) if isinstance(select, Iterable) and not isinstance(select, str | Mapping) else [select]
    texts = [item.get("address") if isinstance(item, Mapping) else item for item in items]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise BadRequestError(
            f'{field} must be one or more strings such as "000C", "0064-00C7" or "000C:3E01", not {select!r:.80}'
        )
    return [str(text) for text in texts]


def _split_items(texts: list[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",")]


def encode_x(x: X | None, tags: Ranges, field: str) -> str | float | None:
    """Times select only series whose x is a time, and numbers the others, so an ambiguous integer is an error."""
    if x is None:
        return None
    if isinstance(x, int | np.integer) and tags - _TIME_TAGS:
        if tags & _TIME_TAGS:
            raise BadRequestError(
                f"{field} {x} could be a time or a float x here: write {x}.0, or numpy.datetime64({x}, 'ns')"
            )
        x = float(x)
    if not isinstance(x, float | np.floating):
        return encode_time(x, field)
    if not math.isfinite(x):
        raise BadRequestError(f"{field} must be finite, not {x}")
    if not tags - _TIME_TAGS:
        raise BadRequestError(f"{field} must be a time, as x is for these Tags, not the number {x}")
    return float(x)


def encode_time(time: X | None, field: str) -> str | None:
    return None if time is None else format_time(convert_to_nanoseconds(time, field))

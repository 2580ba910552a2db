"""Groups, Tags and addresses as text, and selections of them. As a number, an address is `group << 16 | tag`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, LimitError, quote_value

MAX_GROUP = MAX_TAG = 0xFFFF
MAX_ADDRESS = 0xFFFF_FFFF
_HEX = re.compile(r"[0-9A-Fa-f]{4}")
_ADDRESS = re.compile(r"[0-9A-Fa-f]{4}:[0-9A-Fa-f]{4}")
ADDRESS_FORMAT = 'must be an address: 4 + 4 hex digits, e.g. "000C:3E01"'
GROUP_FORMAT = 'must be a Group: 4 hex digits, e.g. "000C"'
TAG_FORMAT = 'must be a Tag: 4 hex digits, e.g. "3E01"'


# These three take an int or an array, and kernels can call them (see `numbers`).
def get_group[Value: (int, NDArray[Any])](address: Value) -> Value:
    return address >> 16  # type: ignore[no-any-return]


def get_tag[Value: (int, NDArray[Any])](address: Value) -> Value:
    return address & MAX_TAG  # type: ignore[no-any-return]


def make_address(group: Any, tag: Any = 0) -> Any:
    """Combine a Group and a Tag. An array must have at least 32 bits an element."""
    return group << 16 | tag


def parse_group(text: object, field: str = "group") -> int:
    return _parse_hex(text, field, GROUP_FORMAT)


def parse_address(text: object, field: str = "address") -> int:
    if not (isinstance(text, str) and _ADDRESS.fullmatch(text)):
        raise BadRequestError(f"{field} {ADDRESS_FORMAT}; received {quote_value(text)}")
    return int(text[:4] + text[5:], 16)


def format_group(group: int) -> str:
    return f"{group:04X}"


def format_address(address: int) -> str:
    return f"{get_group(address):04X}:{get_tag(address):04X}"


def _parse_hex(text: object, field: str, expected_format: str) -> int:
    if not (isinstance(text, str) and _HEX.fullmatch(text)):
        raise BadRequestError(f"{field} {expected_format}; received {quote_value(text)}")
    return int(text, 16)


@dataclass(frozen=True, slots=True)
class Ranges:
    """A set of Groups or of Tags, as sorted spans that include both ends and don't touch."""

    spans: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_spans(cls, spans: Iterable[tuple[int, int]]) -> Self:
        merged: list[tuple[int, int]] = []
        for first, last in sorted(spans):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
            else:
                merged.append((first, last))
        return cls(tuple(merged))

    @classmethod
    def from_json(cls, items: Sequence[object], field: str) -> Self:
        """Parse `["000C", ["0064", "00C7"]]`."""
        if len(items) > limits.RANGES_PER_SELECTION:
            raise LimitError(
                f"{field} has {len(items)} entries, over the limit of {limits.RANGES_PER_SELECTION}: use ranges"
            )
        expected_format = TAG_FORMAT if field.endswith("tags") else GROUP_FORMAT
        spans = []
        for item in items:
            ends = item if isinstance(item, list | tuple) else (item, item)
            if len(ends) != 2:
                raise BadRequestError(
                    f'{field}: a range must be a pair, e.g. ["0064", "00C7"]; received {quote_value(item)}'
                )
            first, last = (_parse_hex(end, f"each entry of {field}", expected_format) for end in ends)
            if first > last:
                raise BadRequestError(f"{field}: the range {first:04X} to {last:04X} is reversed")
            spans.append((first, last))
        return cls.from_spans(spans)

    @classmethod
    def from_text(cls, text: str, field: str) -> Self:
        """Parse `000C,0064-00C7`."""
        return cls.from_json([item.split("-") if "-" in item else item for item in text.split(",")], field)

    def to_json(self) -> list[str | list[str]]:
        return [f"{first:04X}" if first == last else [f"{first:04X}", f"{last:04X}"] for first, last in self.spans]

    def to_text(self) -> str:
        return ",".join(item if isinstance(item, str) else "-".join(item) for item in self.to_json())

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __iter__(self) -> Iterator[int]:
        for first, last in self.spans:
            yield from range(first, last + 1)

    def __contains__(self, value: int) -> bool:
        return any(first <= value <= last for first, last in self.spans)

    def __invert__(self) -> Ranges:
        firsts = [0, *(last + 1 for _, last in self.spans)]
        lasts = [*(first - 1 for first, _ in self.spans), 0xFFFF]
        return Ranges(tuple((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last))

    def __or__(self, other: Ranges) -> Ranges:
        return Ranges.from_spans(self.spans + other.spans)

    def __sub__(self, other: Ranges) -> Ranges:
        return ~(~self | other)

    def __and__(self, other: Ranges) -> Ranges:
        return self - ~other

    def list_edges(self) -> list[int]:
        """Return the span boundaries. A value is a member if an odd number of them are at or below it."""
        return [edge for first, last in self.spans for edge in (first, last + 1)]

    def mask(self, values: NDArray[np.integer[Any]]) -> NDArray[np.bool_]:
        return np.asarray(np.searchsorted(self.list_edges(), values, side="right") & 1, dtype=np.bool_)


FULL_RANGE = Ranges(((0, 0xFFFF),))


@dataclass(frozen=True, slots=True)
class Selection:
    """Every selected Tag in every selected Group."""

    groups: Ranges = FULL_RANGE
    tags: Ranges = FULL_RANGE

    def mask(self, addresses: NDArray[np.integer[Any]]) -> NDArray[np.bool_]:
        return self.groups.mask(get_group(addresses)) & self.tags.mask(get_tag(addresses))

    def overlaps(self, first_address: int, last_address: int) -> bool:
        """Return whether any address from `first_address` to `last_address` is selected."""
        first_group, last_group = get_group(first_address), get_group(last_address)
        first_tag, last_tag = get_tag(first_address), get_tag(last_address)
        for group in self.groups & Ranges(((first_group, last_group),)):
            span = (first_tag if group == first_group else 0, last_tag if group == last_group else MAX_TAG)
            if self.tags & Ranges((span,)):
                return True
        return False

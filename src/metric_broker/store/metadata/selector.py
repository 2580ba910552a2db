"""Finds the series that a list of label matchers selects.

The most selective matcher gives the candidates, through the inverted index. The others filter them, by column.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.kernels.hash_table import find_distinct
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges, get_group, parse_address, parse_group
from metric_broker.model.errors import BadRequestError
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.store.metadata.label_view import (
    BUILTIN_LABELS,
    GENERIC_METRIC,
    LabelDictionary,
    Matcher,
    is_generic_selector,
)
from metric_broker.store.metadata.patterns import Pattern, parse_alternatives
from metric_broker.store.metadata.tag_table import TagTable

__all__ = ["Matcher", "select_addresses"]

ListAddresses = Callable[[Ranges], Ints]

_MAX_CANDIDATES_TO_FILTER = 2000
"""With more candidates than this, running a regular expression over all values of its label is worth trying."""
_ESTIMATED_SERIES_PER_GROUP = 256


def select_addresses(
    tags: TagTable, matchers: Sequence[Matcher], groups: Ranges, list_addresses: ListAddresses
) -> Ints:
    """Return the matching addresses in `groups`, sorted. They may include Tags that have settings but no points.

    `list_addresses` returns the sorted addresses with points in some Groups. Raises `BadRequestError` for an invalid
    regular expression, and `LimitError` past a limit.
    """
    dictionary, deadline = LabelDictionary(tags), time.monotonic() + limits.MATCHING_SECONDS
    is_generic = is_generic_selector(matchers)
    conditions = [_Condition(matcher, dictionary, deadline) for matcher in matchers]
    if is_generic:
        if not all(
            condition.matches_string(GENERIC_METRIC) for condition in conditions if condition.label == METRIC_LABEL
        ):
            return np.empty(0, np.int64)
        conditions = [condition for condition in conditions if condition.label != METRIC_LABEL]
    conditions.sort(key=lambda condition: condition.pattern is not None)

    best: _Lookup | None = None
    for condition in conditions:
        if condition.pattern and best and best.estimated_count <= _MAX_CANDIDATES_TO_FILTER:
            break
        lookup = condition.plan_lookup(groups, list_addresses)
        if lookup and (best is None or lookup.estimated_count < best.estimated_count):
            best = lookup
    addresses = best.run() if best else list_addresses(groups)
    if best and best.satisfied:
        conditions.remove(best.satisfied)
    addresses = addresses[groups.mask(get_group(addresses))]
    if conditions:
        rows = tags.find_rows(addresses)
        for condition in conditions:
            is_match = condition.match_series(addresses, rows, is_generic)
            addresses, rows = addresses[is_match], rows[is_match]
    addresses.sort()
    return addresses


class _Lookup(NamedTuple):
    """A way to get distinct candidates."""

    estimated_count: int
    run: Callable[[], Ints]
    satisfied: _Condition | None = None
    """The condition that every candidate meets."""


class _Condition:
    """A compiled matcher: a set of literals or a pattern."""

    def __init__(self, matcher: Matcher, dictionary: LabelDictionary, deadline: float) -> None:
        self.label, self._is_negated = matcher.label, matcher.is_negated
        self._dictionary, self._tags = dictionary, dictionary.tags
        literals = parse_alternatives(matcher.value) if matcher.is_regex else [matcher.value]
        self._literals = list(dict.fromkeys(literals or ()))
        self.pattern = Pattern(matcher.value, deadline) if literals is None else None

    def matches_string(self, value: str) -> bool:
        return (self.pattern.match_string(value) if self.pattern else value in self._literals) != self._is_negated

    def plan_lookup(self, groups: Ranges, list_addresses: ListAddresses) -> _Lookup | None:
        """Return None if the condition also accepts series that no index lists."""
        if self._is_negated or self.matches_string(GENERIC_METRIC if self.label == METRIC_LABEL else ""):
            return None
        if not self.pattern:
            codes = self._tags.find_strings(self._literals)
        elif self.label in BUILTIN_LABELS:
            return None
        else:
            codes = self._tags.list_label_values(self.label)
            if prefix := self.pattern.get_prefix():
                codes = self._tags.strings.filter_by_prefix(codes, prefix)
            codes = self._filter_codes(codes)
        count = self._tags.count_by_label(self.label, codes)
        find_own = partial(self._tags.find_by_label, self.label, codes)
        if self.label not in BUILTIN_LABELS:
            return _Lookup(count, find_own, self)
        count += len(self._literals) * (_ESTIMATED_SERIES_PER_GROUP if self.label == "group" else 1)
        return _Lookup(count, lambda: find_distinct(np.append(find_own(), self._find_builtin(groups, list_addresses))))

    def _find_builtin(self, groups: Ranges, list_addresses: ListAddresses) -> Ints:
        if self.label == "name":
            return self._tags.find_by_field("name", self._literals)
        numbers = []
        for literal in self._literals:
            with suppress(BadRequestError):  # such a value matches nothing
                numbers.append(parse_group(literal) if self.label == "group" else parse_address(literal))
        if self.label == "address":
            return np.array(numbers, np.int64)
        return list_addresses(groups & Ranges.from_spans((group, group) for group in numbers))

    def _filter_codes(self, codes: Ints) -> Ints:
        assert self.pattern
        return codes[self.pattern.match_values(*self._dictionary.gather(codes))]

    def _match_codes(self, codes: Ints) -> NDArray[np.bool_]:
        matching = self._filter_codes(find_distinct(codes)) if self.pattern else self._dictionary.encode(self._literals)
        return codes == matching[0] if len(matching) == 1 else np.isin(codes, matching)

    def match_series(self, addresses: Ints, rows: Ints, is_generic: bool) -> NDArray[np.bool_]:
        codes = self._tags.get_label_codes(self.label, rows)
        if self.label == METRIC_LABEL:
            codes[codes == 0] = self._dictionary.encode([GENERIC_METRIC])[0]
        is_match = self._match_codes(codes)
        if self.label in BUILTIN_LABELS:
            # A series' own label hides the built-in one, except where the series is shown with the built-in one.
            has_builtin = (codes == 0) | is_generic | (self._tags.get_row_codes("metric", rows) == 0)
            builtin_codes = self._dictionary.encode_builtin_label(self.label, addresses, rows)
            is_match = is_match & (codes != 0) | has_builtin & self._match_codes(builtin_codes)
        return np.asarray(is_match != self._is_negated)

"""Turns a request's `groups`, `tags`, `addresses` and `select` into addresses, and checks the S flag."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.addresses import FULL_RANGE, Ranges, Selection, get_group, get_tag, make_address, parse_address
from metric_broker.model.dtypes import IS_VALID, describe_invalid_dtype, get_dtype_code
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.query.axis import get_tags_by_x_kind
from metric_broker.query.context import QueryContext
from metric_broker.store.metadata import selector

_ADDRESS_LIST = re.compile(r"(?:[0-9A-Fa-f]{4}:[0-9A-Fa-f]{4},)*+")
_SERIES_COST = 128
"""What a series, or a range in a selection, counts against a `QueryContext.budget`."""


class SeriesSelection(NamedTuple):
    """Selects the series that satisfy every field. Without `groups`, all readable Groups are candidates."""

    groups: Ranges | None = None
    tags: Ranges = FULL_RANGE
    addresses: Ints | None = None
    select: str | None = None

    @classmethod
    def from_json(
        cls,
        groups: Sequence[object] | None,
        tags: Sequence[object] | None,
        addresses: Sequence[str] | None,
        select: str | None,
    ) -> SeriesSelection:
        return cls(
            None if groups is None else Ranges.from_json(groups, "groups"),
            FULL_RANGE if tags is None else Ranges.from_json(tags, "tags"),
            None if addresses is None else parse_addresses(addresses),
            select,
        )

    @classmethod
    def from_text(
        cls, groups: str | None, tags: str | None, addresses: str | None, select: str | None
    ) -> SeriesSelection:
        """Parse a URL's parameters, in which lists are separated by commas."""
        return cls(
            None if groups is None else Ranges.from_text(groups, "groups"),
            FULL_RANGE if tags is None else Ranges.from_text(tags, "tags"),
            None if addresses is None else parse_addresses(addresses.split(",")),
            select,
        )


def parse_addresses(texts: Sequence[str]) -> Ints:
    """Return the distinct addresses, sorted."""
    if len(texts) > limits.ADDRESSES_PER_SELECTION:
        raise LimitError(
            f"addresses has {len(texts):,} entries, and the limit is {limits.ADDRESSES_PER_SELECTION:,}: "
            "use groups or select, or split the request"
        )
    joined = ",".join(texts) + ","
    if len(joined) == len("000C:3E01,") * len(texts) and _ADDRESS_LIST.fullmatch(joined):
        addresses = np.frombuffer(bytes.fromhex(joined.replace(":", "").replace(",", "")), ">u4").astype(np.int64)
    else:
        addresses = np.array([parse_address(text, "each entry of addresses") for text in texts], np.int64)
    if not (is_valid := IS_VALID[get_dtype_code(addresses)]).all():
        raise BadRequestError(f"addresses: {describe_invalid_dtype(addresses.item(is_valid.argmin()))}")
    addresses.sort()
    return addresses.compress(np.append(True, addresses[1:] != addresses[:-1]))


def resolve_selection(
    context: QueryContext, selection: SeriesSelection, is_time: bool | None = None
) -> Selection | Ints:
    """Return the selected series in a form that the reader takes. They need not have points.

    Raises:
        ForbiddenError: `groups` or `addresses` has a Group without S.
    """
    x_tags = get_tags_by_x_kind(is_time)
    if (address := _find_single_address(selection)) is not None:
        context.permissions.require("S", get_group(address))
        return np.array([address] if get_tag(address) in x_tags else [], np.int64)
    if selection.groups is not None:
        context.permissions.require("S", selection.groups)
    tags = x_tags if selection.tags is FULL_RANGE else selection.tags if is_time is None else selection.tags & x_tags
    ranges = Selection(context.readable_groups if selection.groups is None else selection.groups, tags)
    addresses = selection.addresses
    if addresses is not None:
        groups = get_group(addresses)
        if not (is_readable := context.readable_groups.mask(groups)).all():
            context.permissions.require("S", groups.item(is_readable.argmin()))
    if selection.select is not None:
        context.charge(math.inf)
        # Imported on first use, with the PromQL parser's library.
        from metric_broker.query.promql.parser import parse_selector

        matches = match_series(context, parse_selector(selection.select), ranges.groups)
        addresses = matches if addresses is None else np.intersect1d(addresses, matches, assume_unique=True)
    return ranges if addresses is None else addresses[ranges.mask(addresses)]


def _find_single_address(selection: SeriesSelection) -> int | None:
    """Return the address of a selection that names exactly one, for which array operations would be the main cost."""
    match selection:
        case (Ranges([(group, last_group)]), Ranges([(tag, last_tag)]), None, None) if (group, tag) == (
            last_group,
            last_tag,
        ):
            return int(make_address(group, tag))
        case (None, tags, np.ndarray(size=1) as addresses, None) if tags is FULL_RANGE:
            return int(addresses[0])
    return None


def select_addresses(context: QueryContext, selection: SeriesSelection, is_time: bool | None = None) -> Ints:
    """Return the sorted addresses of the selected series that have points, corrupt ones included."""
    series = resolve_selection(context, selection, is_time)
    charge_for_series(context, series)
    return context.domain_store.reader.find_addresses(series)


def charge_for_series(context: QueryContext, series: Selection | Ints) -> None:
    """Charge the context's budget for `series`, at a cost that doesn't grow with their number."""
    if context.budget is None:
        return
    if isinstance(series, Selection):
        count = math.prod(
            sum(last - first + 1 for first, last in ranges.spans) for ranges in (series.groups, series.tags)
        )
        if count > 16:
            limit = int(context.budget) // _SERIES_COST + 1
            count = len(context.domain_store.reader.list_series(series, limit=limit))
    else:
        count = len(series)
    context.charge(count * _SERIES_COST)


def match_series(context: QueryContext, matchers: Sequence[selector.Matcher], groups: Ranges) -> Ints:
    """Return the sorted addresses in `groups` that `matchers` accept. They need not have points."""

    def list_addresses(groups: Ranges) -> Ints:
        return context.domain_store.reader.find_addresses(Selection(groups))

    context.check_cancelled()
    return selector.select_addresses(context.domain.tags, matchers, groups, list_addresses)

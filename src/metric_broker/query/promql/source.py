"""The series that one evaluation may read, with their labels."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.kernels.hash_table import find_distinct
from metric_broker.model.addresses import Ranges, Selection, get_group
from metric_broker.model.dtypes import CTS, FLOAT, get_x_digit, get_y_kind
from metric_broker.model.times import MINUTE
from metric_broker.query.context import QueryContext
from metric_broker.query.operators.buckets import convert_to_floats
from metric_broker.query.promql.label_table import LabelTable
from metric_broker.store.metadata.label_view import LabelDictionary, LabelView, Matcher
from metric_broker.store.metadata.selector import ListAddresses, select_addresses
from metric_broker.store.metadata.staging_tags import mask_staging_tags

DEFAULT_LOOKBACK = 5 * MINUTE


class SelectedSeries:
    """The series that one selector matches: those in readable Groups whose x is a time."""

    def __init__(self, dictionary: LabelDictionary, addresses: Ints, matchers: Sequence[Matcher]) -> None:
        self.addresses = addresses
        self._dictionary, self._matchers = dictionary, matchers

    @cached_property
    def labels(self) -> LabelTable:
        view = LabelView(self._dictionary, self.addresses, self._matchers)
        return LabelTable(self._dictionary, len(self.addresses), view.list_names(), view.get_column)

    @cached_property
    def lookbacks(self) -> Ints:
        """How long each series' sample stays current, in nanoseconds."""
        max_gaps = self._dictionary.tags.get_max_gaps_ns(self.addresses)
        return np.where(max_gaps > 0, max_gaps, DEFAULT_LOOKBACK)


class SeriesSource:
    """Resolves each selector once, so that all parts of an evaluation see the same series."""

    def __init__(self, context: QueryContext) -> None:
        self.context = context
        self.dictionary = LabelDictionary(context.domain.tags)
        self._selections: dict[tuple[Matcher, ...], SelectedSeries] = {}

    def select_series(self, matchers: tuple[Matcher, ...]) -> SelectedSeries:
        if matchers not in self._selections:
            self.context.check_cancelled()
            addresses = self.context.domain_store.reader.find_addresses(self.match_tags(matchers))
            self._selections[matchers] = SelectedSeries(self.dictionary, addresses, matchers)
        return self._selections[matchers]

    def select_among(self, matchers: Sequence[Matcher], candidates: Ints) -> SelectedSeries:
        """Return those of the sorted `candidates` that match, whether or not they have points."""
        groups = Ranges.from_spans((group, group) for group in find_distinct(get_group(candidates)).tolist())
        addresses = self._match(matchers, groups & self.context.readable_groups, lambda _: candidates)
        return SelectedSeries(self.dictionary, np.intersect1d(addresses, candidates), matchers)

    def match_tags(self, matchers: Sequence[Matcher]) -> Ints:
        """Return the matching addresses, among them Tags that have settings and no points."""
        reader = self.context.domain_store.reader
        return self._match(
            matchers, self.context.readable_groups, lambda groups: reader.find_addresses(Selection(groups))
        )

    def _match(self, matchers: Sequence[Matcher], groups: Ranges, list_addresses: ListAddresses) -> Ints:
        addresses = select_addresses(self.dictionary.tags, matchers, groups, list_addresses)
        return addresses[(get_x_digit(addresses) <= CTS) & ~mask_staging_tags(self.dictionary.tags, addresses)]


def convert_series_to_floats(addresses: Ints, offsets: Ints, y: Ints) -> Floats:
    """Return wide y values as doubles. Series `i` has `y[offsets[i]:offsets[i + 1]]`; a discrete one gives its keys."""
    kinds = get_y_kind(addresses)
    if (kinds == FLOAT).all():
        return y.view(np.float64)
    return convert_to_floats(y, kinds.repeat(np.diff(offsets)))

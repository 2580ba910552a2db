"""The label sets of many series, as one dictionary-encoded column for each label name."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import BytesOut, Ints
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.query.promql.syntax import Grouping
from metric_broker.store.metadata.label_view import LabelDictionary


class RowGroups(NamedTuple):
    ids: Ints
    """The group of each row, numbered from 0 without gaps."""
    first_rows: Ints
    """The first row of each group."""


def group_rows(code_columns: Iterable[Ints], row_count: int) -> RowGroups:
    """Group the rows that are equal in all columns. Groups are numbered in the lexicographic order of their codes."""
    keys, key_limit = np.zeros(row_count, np.int64), 1
    for codes in code_columns if row_count else ():
        min_code = int(codes.min())
        if (code_span := int(codes.max()) - min_code + 1) == 1:
            continue
        if key_limit * code_span >= 2**62:
            keys, key_limit = _rank_keys(keys, key_limit)
        keys, key_limit = keys * code_span + (codes - min_code), key_limit * code_span
    ids, group_count = _rank_keys(keys, key_limit)
    first_rows = np.full(group_count, row_count)
    np.minimum.at(first_rows, ids, np.arange(row_count))
    return RowGroups(ids, first_rows)


def _rank_keys(keys: Ints, key_limit: int) -> tuple[Ints, int]:
    """Return each key's rank among the distinct keys, and the number of those. All keys are below `key_limit`."""
    if key_limit > 8 * len(keys) + 1024:
        distinct_keys, ranks = np.unique(keys, return_inverse=True)
        return ranks, len(distinct_keys)
    is_used = np.zeros(key_limit, np.bool_)
    is_used[keys] = True
    used_keys = is_used.nonzero()[0]
    rank_by_key = np.empty(key_limit, np.int64)
    rank_by_key[used_keys] = np.arange(len(used_keys))
    return rank_by_key[keys], len(used_keys)


class LabelTable:
    """Immutable. A column is computed when it is first read, so `sum by (site)` never loads the other labels.

    A column holds codes of `dictionary`. Code 0 is the empty string, which in Prometheus means that there is no label.
    """

    def __init__(
        self, dictionary: LabelDictionary, row_count: int, names: Iterable[str], load_column: Callable[[str], Ints]
    ) -> None:
        self.dictionary, self.row_count = dictionary, row_count
        self._columns: dict[str, Ints | None] = dict.fromkeys(sorted(names))
        self._load_column = load_column

    @classmethod
    def from_label_sets(cls, dictionary: LabelDictionary, label_sets: Sequence[Mapping[str, str]]) -> LabelTable:
        names = {name for labels in label_sets for name in labels}
        return cls(
            dictionary,
            len(label_sets),
            names,
            lambda name: dictionary.encode([labels.get(name, "") for labels in label_sets]),
        )

    @classmethod
    def concatenate(cls, tables: Sequence[LabelTable]) -> LabelTable:
        return cls(
            tables[0].dictionary,
            sum(table.row_count for table in tables),
            {name for table in tables for name in table.names},
            lambda name: np.concatenate([table.get_column(name) for table in tables]),
        )

    @property
    def names(self) -> list[str]:
        """The label names, sorted. A label may be absent from every row."""
        return list(self._columns)

    def get_column(self, name: str) -> Ints:
        if name not in self._columns:
            return np.zeros(self.row_count, np.int64)
        if (column := self._columns[name]) is None:
            column = self._columns[name] = self._load_column(name)
        return column

    def factorize_column(self, name: str) -> tuple[list[str], Ints]:
        """Return a label's distinct values, and each row's index among them."""
        groups = group_rows([codes := self.get_column(name)], self.row_count)
        return self.dictionary.decode(codes[groups.first_rows]), groups.ids

    def take(self, rows: Ints) -> LabelTable:
        return LabelTable(self.dictionary, len(rows), self._columns, lambda name: self.get_column(name)[rows])

    def replace_columns(self, columns: Mapping[str, Ints]) -> LabelTable:
        def load_column(name: str) -> Ints:
            return columns[name] if name in columns else self.get_column(name)

        return LabelTable(self.dictionary, self.row_count, {*self._columns, *columns}, load_column)

    def drop_columns(self, *names: str) -> LabelTable:
        return LabelTable(self.dictionary, self.row_count, self._columns.keys() - names, self.get_column)

    def project_columns(self, grouping: Grouping) -> LabelTable:
        """Return the labels that `grouping` compares. `without` and `ignoring` also leave out the metric name."""
        if grouping.is_excluding:
            return self.drop_columns(METRIC_LABEL, *grouping.labels)
        return LabelTable(self.dictionary, self.row_count, self._columns.keys() & grouping.labels, self.get_column)

    def group_rows(self) -> RowGroups:
        return group_rows(map(self.get_column, self.names), self.row_count)

    def list_label_sets(self) -> list[dict[str, str]]:
        if not (names := self.names):
            return [{} for _ in range(self.row_count)]
        rows = zip(*(self.dictionary.decode(self.get_column(name)) for name in names), strict=True)
        return [{name: value for name, value in zip(names, row, strict=True) if value} for row in rows]

    def format_row(self, row: int) -> str:
        return format_label_set(self.take(np.array([row])).list_label_sets()[0])

    def sort_rows(self) -> Ints:
        """Return the rows in Prometheus's order, which compares label sets as sorted lists of (name, value)."""
        last_label = np.full(self.row_count, -1)
        for index, name in enumerate(self.names):
            last_label[self.get_column(name) != 0] = index
        groups = group_rows([], self.row_count)
        for index, name in enumerate(self.names):
            if len(groups.first_rows) == self.row_count:
                break
            codes = self.get_column(name)
            values = group_rows([codes], self.row_count)
            ranks = _rank_strings(*self.dictionary.gather(codes[values.first_rows]))
            # A row without this label sorts last if it has a later label, and first if its list has ended.
            row_ranks = np.where(codes != 0, ranks[values.ids], np.where(last_label > index, len(ranks), -1))
            groups = group_rows([groups.ids, row_ranks], self.row_count)
        return groups.ids.argsort(kind="stable")


def _rank_strings(data: BytesOut, offsets: Ints) -> Ints:
    """Return the rank of each of the distinct strings in the padded buffer `data`, comparing 8 bytes at a time."""
    words_by_offset = np.ndarray(len(data) - 7, ">u8", data, strides=(1,))
    lengths, ranks = np.diff(offsets), np.zeros(len(offsets) - 1, np.int64)
    for start in range(0, lengths.max(initial=0), 8):
        unused_bits = (8 * (start + 8 - lengths).clip(0, 8)).astype(np.uint64)
        words = words_by_offset[np.minimum(offsets[:-1] + start, offsets[-1])] >> unused_bits << unused_bits
        groups = group_rows([ranks, np.unique(words, return_inverse=True)[1]], len(ranks))
        ranks = groups.ids
        if len(groups.first_rows) == len(ranks):
            return ranks
    # What is left differs only in trailing NUL characters.
    return group_rows([ranks, lengths], len(ranks)).ids


def format_label_set(labels: Mapping[str, str]) -> str:
    """Return a label set as a PromQL selector, such as `boiler_temp{site="A"}`."""
    metric = labels.get(METRIC_LABEL, "")
    pairs = [
        f"{name if _is_identifier(name) else _quote_string(name)}={_quote_string(value)}"
        for name, value in sorted(labels.items())
        if name != METRIC_LABEL
    ]
    if metric and not _is_identifier(metric.replace(":", "_")):
        metric, pairs = "", [_quote_string(metric), *pairs]
    return f"{metric}{{{', '.join(pairs)}}}" if pairs or not metric else metric


def _is_identifier(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def _quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

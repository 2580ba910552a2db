"""Looks up the texts of discrete values, once for each distinct pair of discrimination and value."""

from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.model.dtypes import DISCRETE, SIGNED, get_y_kind
from metric_broker.query.operators.curves import aggregate_by_state
from metric_broker.query.result import DurationColumn, ResultBatch, ValueColumn
from metric_broker.store.metadata.registry import Domain

_UNSIGNED_MASK = 2**64 - 1


class IndexedTexts(NamedTuple):
    """Element i has the text `texts[indexes[i]]`."""

    texts: list[str]
    indexes: Ints


def find_value_texts(domain: Domain, batch: ResultBatch, column: ValueColumn) -> tuple[Ints, IndexedTexts] | None:
    """Return the rows whose value has a text, and those texts. None if no series has a discrimination."""
    if not (get_y_kind(batch.addresses) == DISCRETE).any():
        return None
    names, name_indexes = domain.tags.get_distinct("discrimination", batch.addresses)
    if not any(names):
        return None
    has_name = np.array([name is not None for name in names])[name_indexes].repeat(batch.row_counts)
    rows = (has_name if column.is_valid is None else has_name & column.is_valid).nonzero()[0]
    pairs, indexes = _find_distinct_pairs(name_indexes.repeat(batch.row_counts)[rows], column.y[rows])
    items = _list_items(domain, names)
    texts = [items[name_index].get(state & _UNSIGNED_MASK) for name_index, state in pairs]
    has_text = np.array([text is not None for text in texts], np.bool_)[indexes]
    return rows[has_text], IndexedTexts([text or "" for text in texts], indexes[has_text])


def resolve_duration_texts(
    domain: Domain, batch: ResultBatch, column: DurationColumn
) -> tuple[Ints, IndexedTexts, Floats]:
    """Return the offsets of each row's entries, their texts and their seconds. States with equal texts are added up."""
    names, name_indexes = domain.tags.get_distinct("discrimination", batch.addresses)
    variants = 2 * name_indexes + (get_y_kind(batch.addresses) == SIGNED)
    pairs, indexes = _find_distinct_pairs(variants.repeat(np.diff(column.offsets[batch.offsets])), column.states)
    items, index_by_text, text_indexes = _list_items(domain, names), dict[str, int](), []
    for variant, state in pairs:
        value = state if variant % 2 else state & _UNSIGNED_MASK
        text = items[variant // 2].get(value, str(value))
        text_indexes.append(index_by_text.setdefault(text, len(index_by_text)))
    rows = np.arange(batch.row_count).repeat(np.diff(column.offsets))
    rows, indexes, seconds = aggregate_by_state(rows, np.array(text_indexes, np.int64)[indexes], column.seconds)
    return rows.searchsorted(np.arange(batch.row_count + 1)), IndexedTexts(list(index_by_text), indexes), seconds


def _list_items(domain: Domain, names: list[str | None]) -> list[dict[int, str]]:
    discriminations = [domain.discriminations.get(name or "") for name in names]
    return [discrimination.items if discrimination else {} for discrimination in discriminations]


def _find_distinct_pairs(owners: Ints, states: Ints) -> tuple[list[tuple[int, int]], Ints]:
    """Return the distinct pairs of owner and state, and each element's index among them."""
    distinct_states, state_indexes = np.unique(states, return_inverse=True)
    codes, indexes = np.unique(owners * len(distinct_states) + state_indexes, return_inverse=True)
    pair_owners, pair_states = np.divmod(codes, max(len(distinct_states), 1))
    return list(zip(pair_owners.tolist(), distinct_states[pair_states].tolist(), strict=True)), indexes

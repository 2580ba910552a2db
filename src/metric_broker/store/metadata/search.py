"""Finds series by parts of their names, in any letter case."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import get_group
from metric_broker.store.metadata.documents import GroupSettings
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.metadata.label_view import format_addresses


def match_name(domain: Domain, addresses: Ints, part: str) -> NDArray[np.bool_]:
    """Return whether each Tag's name contains `part`."""
    tags = domain.tags
    return _match_texts(_normalize_texts(tags.strings.decode(tags.get_codes("name", addresses))), part.casefold())


def match_words(domain: Domain, addresses: Ints, words: Sequence[str]) -> NDArray[np.bool_]:
    """Return whether each of `words` is in each Tag's name, metric, labels, address or Group's name.

    A label is searched as `name=value`.
    """
    tags = domain.tags
    rows = tags.find_rows(addresses)
    offsets, name_codes, value_codes = tags.list_labels(rows)
    pairs, pair_indexes = np.unique(name_codes << 32 | value_codes, return_inverse=True)
    groups, group_indexes = np.unique(get_group(addresses), return_inverse=True)
    metrics, metric_indexes = np.unique(tags.get_row_codes("metric", rows), return_inverse=True)
    label_parts = zip(*map(tags.strings.decode, np.divmod(pairs, 1 << 32)), strict=True)
    label_texts = _normalize_texts(list(map("=".join, label_parts)))
    group_names = _normalize_texts([domain.groups.get(group, GroupSettings()).name or "" for group in groups.tolist()])
    metric_names = _normalize_texts(tags.strings.decode(metrics))
    names = _normalize_texts(tags.strings.decode(tags.get_row_codes("name", rows)))
    address_texts = format_addresses(addresses).tobytes().decode().lower()
    own_texts = [f"{name} {address_texts[9 * index : 9 * index + 9]}" for index, name in enumerate(names)]

    is_match = np.ones(len(addresses), np.bool_)
    for word in dict.fromkeys(_normalize_texts(words)):
        label_match_counts = np.append(0, _match_texts(label_texts, word)[pair_indexes].cumsum())
        is_match &= (
            _match_texts(own_texts, word)
            | _match_texts(metric_names, word)[metric_indexes]
            | _match_texts(group_names, word)[group_indexes]
            | (np.diff(label_match_counts[offsets]) > 0)
        )
        if not is_match.any():
            break
    return is_match


def _normalize_texts(texts: Sequence[str]) -> list[str]:
    return list(map(str.casefold, texts))


def _match_texts(texts: list[str], part: str) -> NDArray[np.bool_]:
    return np.array([part in text for text in texts], np.bool_)

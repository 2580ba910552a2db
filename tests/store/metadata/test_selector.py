"""The Tag table, the selector and the label views, against a plain model."""

import json
import random
import re
from collections import Counter

import numpy as np
import pytest

from metric_broker.kernels.string_table import unpack_strings
from metric_broker.model import limits
from metric_broker.model.addresses import FULL_RANGE, Ranges, format_address, get_group, make_address
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.store.metadata import patterns, selector
from metric_broker.store.metadata.documents import TagSettings
from metric_broker.store.metadata.label_view import LabelDictionary, LabelView, Matcher
from metric_broker.store.metadata.selector import select_addresses
from metric_broker.store.metadata.tag_table import TagTable

ADDRESSES = [make_address(group, 0x4F00 + index) for group in (1, 2, 0xFFFF) for index in range(20)]
LABEL_NAMES = ["site", "line", "°", "name", "group", "address"]
VALUES = ["A", "AB", "B", 'a "b"\\\n', "0001", "0002:4F03", "temp", "metric"]
PATTERNS = [
    "A.*",
    ".*",
    ".+",
    "A|B",
    "(A|temp)",
    "A|",
    "",
    "[AB]+",
    "0001",
    "000[12].*",
    "te.p|met.*",
    "(?i)ab?",
    "a.*",
]


def build_random_tag(rng):
    labels = {name: rng.choice(VALUES) for name in sorted(rng.sample(LABEL_NAMES, rng.choice([0, 1, 1, 2, 3])))}
    return TagSettings(
        name=rng.choice([None, "", *VALUES]),
        source=rng.choice([None, *VALUES]),
        metric=rng.choice([None, "temp", "temp", "B", "metric"]),
        max_gap=rng.choice([None, "10m", 1.5]),
        labels=labels,
    )


def build_table(rng):
    table, model = TagTable(), {}
    for size in (50, 10, 10):
        changes = {address: rng.random() < 0.85 and build_random_tag(rng) for address in rng.sample(ADDRESSES, size)}
        changes = {address: tag or None for address, tag in changes.items()}
        released = table.update(np.array(list(changes)), list(changes.values()))
        old_sources = {address: model.get(address, TagSettings()).source for address in changes}
        model |= {address: tag or TagSettings() for address, tag in changes.items()}
        assert released.tolist() == [
            address for address, old in old_sources.items() if old not in (None, model[address].source)
        ]
    return table, {address: model.get(address, TagSettings()) for address in ADDRESSES}


def list_addresses(groups):
    return np.array([address for address in ADDRESSES if get_group(address) in groups], np.int64)


def is_shown_generically(tag, matchers):
    names = [matcher for matcher in matchers if matcher.label == "__name__"]
    return not tag.metric or not names or Matcher("__name__", "metric") in names


def get_builtin_labels(address, tag):
    return {"address": format_address(address), "group": format_address(address)[:4], "name": tag.name or ""}


def match_reference(address, tag, matchers):
    is_generic, builtin = is_shown_generically(tag, matchers), get_builtin_labels(address, tag)
    for label, value, is_regex, is_negated in matchers:
        values = [tag.labels[label]] if label in tag.labels else []
        if label == "__name__":
            values = ["metric" if is_generic else tag.metric]
        elif label in builtin and (is_generic or not values):
            values.append(builtin[label])
        is_match = any(re.fullmatch(value, text, re.DOTALL) if is_regex else value == text for text in values or [""])
        if is_match == is_negated:
            return False
    return True


def list_label_sets_reference(tags, matchers):
    label_sets = [
        {**tag.labels, **get_builtin_labels(address, tag), "__name__": "metric"}
        if is_shown_generically(tag, matchers)
        else {**tag.labels, "__name__": tag.metric}
        for address, tag in tags.items()
    ]
    counts = Counter(str(labels) for labels in label_sets)
    return [
        {name: value for name, value in labels.items() if value}
        | ({"address": format_address(address)} if counts[str(labels)] > 1 else {})
        for address, labels in zip(tags, label_sets, strict=True)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_selectors_match_and_show_what_the_model_does(seed, monkeypatch):
    if seed % 2:  # the paths for large tables
        monkeypatch.setattr(selector, "_MAX_CANDIDATES_TO_FILTER", 0)
        monkeypatch.setattr(patterns, "_MIN_ARROW_VALUES", 0)
    rng = random.Random(seed)
    table, model = build_table(rng)
    match_count = 0
    for _ in range(200):
        matchers = [
            Matcher(label, rng.choice(PATTERNS if is_regex else [*VALUES, "", "absent"]), is_regex, rng.random() < 0.3)
            for label in rng.choices([*LABEL_NAMES, "__name__", "__name__", "absent"], k=rng.randrange(4))
            for is_regex in [rng.random() < 0.5]
        ]
        groups = rng.choice([FULL_RANGE, Ranges(((2, 0xFFFF),))])
        expected = {
            address: tag
            for address, tag in model.items()
            if get_group(address) in groups and match_reference(address, tag, matchers)
        }
        addresses = select_addresses(table, matchers, groups, list_addresses)
        assert addresses.tolist() == list(expected), matchers
        match_count += len(expected)

        dictionary = LabelDictionary(table)
        view = LabelView(dictionary, addresses, matchers)
        columns = {name: dictionary.decode(view.get_column(name)) for name in view.list_names()}
        label_sets = [
            {name: column[row] for name, column in columns.items() if column[row]} for row in range(len(expected))
        ]
        assert label_sets == list_label_sets_reference(expected, matchers), matchers
        assert all(any(column) for column in columns.values())
    assert match_count > 1000


@pytest.mark.parametrize("seed", range(3))
def test_the_table_returns_the_latest_settings_in_every_form(seed):
    table, model = build_table(random.Random(seed))
    addresses, tags = np.array(ADDRESSES), list(model.values())
    assert table.get_many(addresses) == tags
    assert [json.loads(f"{{{text}}}") for text in unpack_strings(*table.format_json(addresses))] == [
        {"name": tag.name, "metric": tag.metric, "labels": tag.labels} for tag in tags
    ]
    assert table.get_max_gaps_ns(addresses).tolist() == [600 * 10**9 * (tag.max_gap == "10m") for tag in tags]
    assert sorted(zip(*(column.tolist() for column in table.find_by_source(VALUES)), strict=True)) == sorted(
        (VALUES.index(tag.source), address) for address, tag in model.items() if tag.source
    )


def test_json_of_long_labels_outgrows_the_first_buffer():
    table, tag = TagTable(), TagSettings(labels={f"{index:02}": "\0" * 1000 for index in range(64)})
    table.update(np.array([1]), [tag])
    (text,) = unpack_strings(*table.format_json(np.array([1])))
    assert json.loads(f"{{{text}}}")["labels"] == tag.labels
    assert table.format_json(np.zeros(0, np.int64))[1].tolist() == [0]


@pytest.mark.parametrize(
    ("pattern", "error_type"),
    [("(", BadRequestError), ("a)|(b", BadRequestError), ("a" * (limits.REGEX_CHARACTERS + 1), LimitError)],
    ids=["open", "unbalanced", "long"],
)
def test_an_invalid_pattern_is_an_error_even_with_no_series(pattern, error_type):
    with pytest.raises(error_type, match="regular expression"):
        select_addresses(TagTable(), [Matcher("site", pattern, True)], FULL_RANGE, list_addresses)


def test_matching_stops_at_its_deadline(monkeypatch):
    monkeypatch.setattr(limits, "MATCHING_SECONDS", -1)
    table, _ = build_table(random.Random(0))
    with pytest.raises(LimitError, match="Matching labels"):
        select_addresses(table, [Matcher("site", ".+", True)], FULL_RANGE, list_addresses)

"""`label_replace` and `label_join`. Each computes one string for each distinct input, not for each series."""

import re
from typing import Any

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model.errors import BadRequestError
from metric_broker.query.promql.budget import EvaluationError, SampleBudget
from metric_broker.query.promql.label_table import group_rows
from metric_broker.query.promql.vector import Vector
from metric_broker.store.metadata.patterns import compile_regex

_REFERENCE = re.compile(r"\$(?:(\$|\w+)|\{(\w+)\})")


def replace_label(
    vector: Vector, budget: SampleBudget, destination: str, replacement: str, source: str, pattern: str
) -> Vector:
    _check_label_names("label_replace", destination)
    try:
        regex = compile_regex(pattern, has_captures=True)
    except BadRequestError as error:
        raise EvaluationError(f"invalid regular expression in label_replace(): {pattern[:200]} ({error})") from None
    template = _parse_template(replacement, regex)
    values, value_indexes = vector.labels.factorize_column(source)
    is_match: list[bool] = []

    def expand_template(value: str) -> list[str]:
        is_match.append((match := regex.fullmatch(value.encode())) is not None)
        if match is None:
            return []
        captures = [(capture or b"").decode(errors="replace") for capture in (match.group(), *match.groups())]
        return [part if isinstance(part, str) else captures[part] for part in template]

    codes = budget.encode_labels(vector.labels.dictionary, map(expand_template, values))
    column = np.where(
        np.array(is_match, np.bool_)[value_indexes], codes[value_indexes], vector.labels.get_column(destination)
    )
    return _set_label(vector, destination, column)


def join_labels(vector: Vector, budget: SampleBudget, destination: str, separator: str, *sources: str) -> Vector:
    _check_label_names("label_join", destination, *sources)
    labels = vector.labels
    groups = group_rows(map(labels.get_column, sources), labels.row_count)
    values = {name: labels.dictionary.decode(labels.get_column(name)[groups.first_rows]) for name in set(sources)}
    parts_by_group = (
        [part for name in sources for part in (separator, values[name][group])][1:]
        for group in range(len(groups.first_rows))
    )
    return _set_label(vector, destination, budget.encode_labels(labels.dictionary, parts_by_group)[groups.ids])


def _set_label(vector: Vector, name: str, codes: Ints) -> Vector:
    return vector.replace_labels(vector.labels.replace_columns({name: codes}))


def _check_label_names(function: str, *names: str) -> None:
    if not all(names):
        raise EvaluationError(f'invalid label name in {function}(): ""')


def _parse_template(replacement: str, regex: Any) -> list[str | int]:
    """Return literal parts and capture indexes. As in Go, `$1x` is the capture `1x`, and a missing one is empty."""
    indexes = {str(index): index for index in range(regex.groups + 1)}
    indexes |= {name.decode(): index for name, index in regex.groupindex.items()}
    parts: list[str | int] = []
    position = 0
    for match in _REFERENCE.finditer(replacement):
        name = match[1] or match[2]
        parts += replacement[position : match.start()], "$" if name == "$" else indexes.get(name, "")
        position = match.end()
    return [*parts, replacement[position:]]

"""Names the series of a table's value columns."""

import re
from collections import Counter

from metric_broker.tabular.cells import split_words

_GENERIC_NAME = re.compile(
    r"((var|tag|sensor|raw|num|numeric|measured|item|point|metric) ?)?(values?|val|readings?|measurements?)( ?\d+)?"
    r"|(y|data|result|state|col(umn)?|field|payload|unnamed|(mess)?wert|valeur|valor)( ?\d+)?"
)


def is_generic_name(name: str) -> bool:
    """Whether a column's name, such as `value` or none, does not say what was measured."""
    return not name or _GENERIC_NAME.fullmatch(" ".join(split_words(name))) is not None


def build_column_names(headers: dict[int, str], generic: set[int], file_stem: str) -> dict[int, str]:
    """Return a distinct name for each column. The `generic` ones are named after `file_stem`, which may be empty."""
    with_header = [column for column in generic if headers[column]]
    names = dict(headers)
    for column in generic:
        is_alone = len(with_header if headers[column] else generic) == 1
        names[column] = file_stem if is_alone else f"{file_stem} {headers[column] or column + 1}".strip()
    counts = Counter(names.values())
    return {column: name if counts[name] == 1 else f"{name} ({column + 1})" for column, name in names.items()}

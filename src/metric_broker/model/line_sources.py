"""The source, name, metric and labels that a field of InfluxDB's line protocol gives its Tag."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, quote_value

BUCKET_LABEL = "db"
METRIC_LABEL = "__name__"

_COMMA, _EQUALS = re.compile(r"(?<!\\),"), re.compile(r"(?<!\\)=")
_SOURCE = re.compile(r"((?:[^ \n]|(?<=\\) )++) ((?:[^ ,=\n]|(?<=\\)[ ,=])++)")
_PLAIN_SERIES_KEY = re.compile(r"[^\\,=]++(?:,[^\\,=]++=[^\\,=]++)*+")
_GROUP_LIKE = re.compile(r"[0-9A-Fa-f-]*")
# As in InfluxDB, each part of a line has its own escapes, and any other backslash is literal.
_MEASUREMENT_ESCAPE, _TAG_ESCAPE, _FIELD_ESCAPE = (
    re.compile(rf"\\([{characters}])") for characters in (", ", ", =", ', ="')
)
_STRING_ESCAPE = re.compile(r'\\(["\\])')
_MEASUREMENT_ESCAPES = str.maketrans({character: f"\\{character}" for character in ", "})
_TAG_ESCAPES = str.maketrans({character: f"\\{character}" for character in ", ="})


class LineSource(NamedTuple):
    source: str
    """`measurement,tag=value field`, tags sorted, then ` db=bucket` for a named bucket.

    Escapes stay, or `m,a=b\\ c d` and `m,a=b c\\ d` would be one source.
    """
    name: str
    metric: str
    labels: dict[str, str]


def parse_bucket_name(bucket: str) -> str | None:
    """Return the name that a `bucket` or `db` value gives, or None if it can only mean a Group or a range."""
    # Clients of InfluxDB 1.8 append a retention policy, as in `telegraf/autogen`.
    database, _, retention_policy = bucket.partition("/")
    if _GROUP_LIKE.fullmatch(database):
        return None
    return database if retention_policy in ("", "autogen") else bucket


def parse_line_source(series_key: bytes, field: bytes, bucket: str | None = None) -> LineSource:
    """Parse `measurement,tag=value` and a field name, as they are sent. `bucket` is a name from `parse_bucket_name`.

    Raises `BadRequestError` if they are invalid.
    """
    try:
        return _combine_parts(series_key.decode(), field.decode(), bucket)
    except UnicodeDecodeError:
        raise BadRequestError("the measurement, tags and field names must be UTF-8") from None


def build_line_source(measurement: str, tags: Mapping[str, str], field: str, bucket: str | None = None) -> LineSource:
    """Like `parse_line_source`, for unescaped parts. A tag with an empty value is left out."""
    pairs = (
        f",{name.translate(_TAG_ESCAPES)}={value.translate(_TAG_ESCAPES)}" for name, value in tags.items() if value
    )
    series_key = measurement.translate(_MEASUREMENT_ESCAPES) + "".join(pairs)
    return _combine_parts(series_key, field.translate(_TAG_ESCAPES), bucket)


def parse_stored_source(source: str) -> LineSource | None:
    """Return None unless `source` has the form `measurement[,tags] field`."""
    try:
        return _combine_parts(match[1], match[2], None) if (match := _SOURCE.fullmatch(source)) else None
    except BadRequestError:
        return None


def unescape_string(value: bytes) -> str:
    """Return the text between the quotes of a string value. Raises `UnicodeDecodeError` unless it is UTF-8."""
    return _unescape(value.decode(), _STRING_ESCAPE)


def _unescape(text: str, escape: re.Pattern[str]) -> str:
    return escape.sub(r"\1", text) if "\\" in text else text


def _combine_parts(series_key: str, field: str, bucket: str | None) -> LineSource:
    source, name, measurement, labels = _parse_series_key(series_key, bucket)
    source, field_name = f"{source} {field}", _unescape(field, _FIELD_ESCAPE)
    if bucket is not None:
        # No other source of line protocol has a second unescaped space.
        source += f" {BUCKET_LABEL}={bucket.translate(_TAG_ESCAPES)}"
        if len(source) > limits.NAME_CHARACTERS:
            raise BadRequestError(
                f"the measurement, tags, field name and bucket have {len(source)} characters together, "
                f"and the max is {limits.NAME_CHARACTERS}"
            )
    return LineSource(source, f"{name} {field_name}", f"{measurement}_{field_name}", labels.copy())


@lru_cache(64)  # the fields of a line share one
def _parse_series_key(series_key: str, bucket: str | None) -> tuple[str, str, str, dict[str, str]]:
    """Return it with its tags sorted; the same unescaped; the unescaped measurement; and the labels."""
    # Senders mostly sort their tags and need no escapes, and a new fleet's first write is bound by this function.
    parts = series_key.replace("=", ",").split(",")
    tag_names = parts[1::2]
    labels = dict(zip(tag_names, parts[2::2], strict=False))
    if _PLAIN_SERIES_KEY.fullmatch(series_key) and tag_names == sorted(labels):
        source, name, measurement = series_key, series_key, parts[0]
    else:
        source, name, measurement, labels = _normalize_series_key(series_key)
    # A tag that cannot be a label still tells its series apart, through the source.
    labels.pop(METRIC_LABEL, None)
    if bucket is not None or len(labels) > limits.LABELS_PER_TAG:
        pairs = labels if bucket is None else {BUCKET_LABEL: bucket, **labels}  # as in VictoriaMetrics, a `db` tag wins
        labels = dict(sorted(list(pairs.items())[: limits.LABELS_PER_TAG]))
    return source, name, measurement, labels


def _normalize_series_key(series_key: str) -> tuple[str, str, str, dict[str, str]]:
    is_escaped = "\\" in series_key
    measurement, *tags = _COMMA.split(series_key) if is_escaped else series_key.split(",")
    if not measurement:
        raise BadRequestError("the measurement is missing")
    pairs = sorted([_EQUALS.split(tag) if is_escaped else tag.split("=") for tag in tags])
    for pair in pairs:
        if len(pair) != 2 or "" in pair:
            raise BadRequestError(f"the tag {quote_value('='.join(pair))} must have the form name=value")
    source = name = ",".join([measurement, *map("=".join, pairs)])
    if is_escaped:
        measurement = _unescape(measurement, _MEASUREMENT_ESCAPE)
        pairs = [[_unescape(part, _TAG_ESCAPE) for part in pair] for pair in pairs]
        name = ",".join([measurement, *map("=".join, pairs)])
    labels = dict(pairs)
    if len(labels) < len(pairs):
        tag_names = [pair[0] for pair in pairs]
        raise BadRequestError(f"the tag {quote_value(max(tag_names, key=tag_names.count))} is given twice")
    return source, name, measurement, labels

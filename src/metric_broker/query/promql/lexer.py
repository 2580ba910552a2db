"""Prepares a query for promql-parser, by replacing the literals that the library must not see with placeholders.

The library holds the GIL while it compiles each regular expression, in a dialect that is not Prometheus's, takes
quadratic time in the depth of the tree, and panics on a negative `@` time.
"""

import math
import re
from dataclasses import dataclass

from metric_broker.model import limits
from metric_broker.model.durations import parse_duration
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.model.times import SECOND

MAX_TIME_MS = 10**15
"""Far outside the times that points can have, and small enough that sums of times and durations fit an int64."""

_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|`[^`]*+`?|#[^\n]*+""", re.DOTALL)
_STRING = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|`[^`]*+`""")
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_SHORT_ESCAPES = dict(zip(b"abfnrtv\\\"'", b"\a\b\f\n\r\t\v\\\"'", strict=True))
_OPERATOR = re.compile(r"[-+*/%^(\[<>]|[=!]=(?! ?\")|\b(?:and|or|unless|atan2)\b", re.IGNORECASE)
_SEPARATED_NUMBER = re.compile(r"(?<![\w:.])[0-9.][0-9a-fA-FxX.]*+(?:_[0-9a-fA-F.]++)++")
_ZERO_OFFSET = re.compile(r"\boffset [-+]?0+(?:ms|[smhdwy])?(?![\w.])", re.IGNORECASE)
_AT_TIME = re.compile(r"@(?! ?(?:start|end)) ?([-+]?) ?((?:[eE][-+](?=[0-9])|[\w.])*+)")


@dataclass(frozen=True, slots=True)
class MaskedQuery:
    text: str
    strings: dict[str, str]
    """The value of each string placeholder."""
    times_ms: list[int]
    """The time that `@ n` stands for, at index n."""

    def restore_strings(self, message: str) -> str:
        """Return one of the library's error messages with the query's own strings in place of the placeholders."""
        return re.sub(r"\$[0-9]+", lambda match: self.strings.get(match[0], match[0])[:100], message)


def mask_literals(query: str) -> MaskedQuery:
    """Raise `LimitError` if `query` is too long or too deep, and `BadRequestError` for an invalid literal."""
    _check_limit(len(query), limits.PROMQL_CHARACTERS, "characters")
    strings: dict[str, str] = {}
    times_ms: list[int] = []

    def mask_string(match: re.Match[str]) -> str:
        if match[0].startswith("#"):
            return " "
        placeholder = f"${len(strings)}"
        strings[placeholder] = _decode_string(match[0])
        # An empty string stays, because the library checks that a selector has a matcher that rejects it.
        return f'"{placeholder}"' if strings[placeholder] else '""'

    def mask_time(match: re.Match[str]) -> str:
        time_ms = _parse_number(match[2]) * (-1000 if match[1] == "-" else 1000)
        if not abs(time_ms) <= MAX_TIME_MS:
            raise BadRequestError(
                f"parse error: @ must be followed by start(), end() or seconds since 1970 within ±{MAX_TIME_MS // 1000}"
            )
        times_ms.append(round(time_ms))
        return f"@ {len(times_ms) - 1}"

    text = " ".join(_STRING_OR_COMMENT.sub(mask_string, query).split())
    _check_limit(len(text), limits.PROMQL_SYNTAX_CHARACTERS, "characters outside its strings")
    _check_limit(len(_OPERATOR.findall(text)), limits.PROMQL_OPERATORS, "operators and opening brackets")
    text = _SEPARATED_NUMBER.sub(lambda match: match[0].replace("_", ""), text)
    # The library rejects `offset 0s`, which dashboards send when a variable holds the offset.
    return MaskedQuery(_AT_TIME.sub(mask_time, _ZERO_OFFSET.sub("", text)), strings, times_ms)


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise LimitError(f"The query has {count:,} {unit}; the limit is {limit:,}")


def _parse_number(literal: str) -> float:
    """Return the value of a number, which may be written as a duration, or NaN if `literal` is none."""
    try:
        return float(literal)
    except ValueError:
        pass
    try:
        return parse_duration(literal, allow_zero=True) / SECOND
    except BadRequestError:
        return math.nan


def _decode_string(literal: str) -> str:
    """Return the value of a string literal. As in Go, `\\x` and octal escapes are bytes of UTF-8."""
    if not _STRING.fullmatch(literal):
        raise BadRequestError(f"parse error: unterminated quoted string {literal[:100]!r}")
    if literal[0] == "`":
        return literal[1:-1]
    try:
        return _ESCAPE.sub(_decode_escape, literal[1:-1].encode()).decode()
    except ValueError, KeyError, OverflowError:
        raise BadRequestError(
            f"parse error: the string {literal[:100]!r} has an unknown escape sequence, or is not valid UTF-8"
        ) from None


def _decode_escape(match: re.Match[bytes]) -> bytes:
    escape = match[1]
    if len(escape) == 1:
        return bytes([_SHORT_ESCAPES[escape[0]]])
    if escape[:1] in b"uU":
        return chr(int(escape[1:], 16)).encode()
    return bytes([int(escape[1:], 16) if escape[:1] == b"x" else int(escape, 8)])

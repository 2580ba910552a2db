"""Time formats, and the detection of the one that fits a column."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metric_broker.model.errors import BadRequestError
from metric_broker.model.times import DAY, MAX_TIME, SECOND
from metric_broker.tabular.cells import (
    MONTH_NAME,
    MONTHS,
    WEEKDAY,
    Ints,
    Mask,
    match_cells,
    quote_cell,
    to_mask,
    try_cast,
)


class ParsedTimes(NamedTuple):
    ns: Ints
    is_valid: Mask
    is_local: Mask
    """True where the cell has no offset, so that `ns` is a local time."""

    @classmethod
    def create_invalid(cls, count: int) -> ParsedTimes:
        return cls(np.zeros(count, np.int64), np.zeros(count, bool), np.zeros(count, bool))


class TimeFormat(NamedTuple):
    name: str
    """As --time-format takes it."""
    parse: Callable[[pa.Array], ParsedTimes]


EPOCH_UNITS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
# From 1990 to 2100. The span is under a factor of 1000, so a number lies within it in one unit at max_count.
_PLAUSIBLE_SECONDS = (631_152_000, 4_102_444_800)
_ANY_SECONDS = (0, MAX_TIME // SECOND)
_EXCEL_DAY_OF_EPOCH = 25_569

_FIELDS = {
    "Y": r"(?P<Y>\d{4})",
    "y": r"(?P<y>\d\d)",
    "m": r"(?P<m>\d\d?)",
    "b": rf"(?P<m>{MONTH_NAME})",
    "d": r"(?P<d>\d\d?)",
    "j": r"(?P<j>\d{1,3})",
    "H": r"(?P<H>\d\d?)",
    "M": r"(?P<M>\d\d?)",
    "S": r"(?P<S>\d\d?)",
    "f": r"(?P<f>\d{1,9})0*",
    "p": r"(?P<p>[ap])\.?m\.?",
    "z": r"(?P<z>z|utc|gmt|(?:utc|gmt)?[-+]\d\d(?::?[0-5]\d)?)",
    "a": WEEKDAY,
    "%": "%",
}
_SYNONYMS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%B": "%b", "%A": "%a", "%I": "%H", "%e": "%d", "%Z": "%z"}
_SPACE = "[ \xa0\u202f]"
_BETWEEN = "[-/., ]{1,2}"
_MONTH = rf"(?P<m>\d\d?|{MONTH_NAME})"
_YEAR = rf"(?:{_FIELDS['Y']}|{_FIELDS['y']})"
_END = rf"(?:[.,]{_FIELDS['f']})?)?)?{_SPACE}?(?:{_FIELDS['p']})?{_SPACE}?{_FIELDS['z']}?)?"
_CLOCK = rf"(?:(?:[T_]|,?{_SPACE}+){_FIELDS['H']}(?::(?P<M>\d\d)(?::(?P<S>\d\d){_END}"
_COMPACT = rf"(?P<Y>(?:19|20)\d\d)(?P<m>\d\d)(?P<d>\d\d)(?:[T_ ]?(?P<H>\d\d)(?::?(?P<M>\d\d)(?::?(?P<S>\d\d){_END}"


def list_time_formats(requested: str | None) -> list[TimeFormat]:
    """Return the candidate formats: those that --time-format names, or else all that can be detected."""
    if requested is None:
        return [*_TEXT_FORMATS, *(_build_epoch_format(unit, _PLAUSIBLE_SECONDS) for unit in EPOCH_UNITS)]
    named = [
        *_TEXT_FORMATS,
        *(_build_epoch_format(unit, _ANY_SECONDS) for unit in EPOCH_UNITS),
        TimeFormat("excel", _parse_excel),
    ]
    if matching := [candidate for candidate in named if candidate.name == {"%s": "epoch-s"}.get(requested, requested)]:
        return matching
    if "%" not in requested:
        names = ", ".join(dict.fromkeys(candidate.name for candidate in named))
        raise BadRequestError(
            f'--time-format must be a pattern such as "%d/%m/%Y %H:%M", or one of {names}, number; not {requested!r}'
        )
    return [TimeFormat(requested, partial(_parse_fields, _translate_pattern(requested)))]


def choose_time_format(formats: Sequence[TimeFormat], column: Iterable[tuple[pa.Array, Ints]]) -> TimeFormat | None:
    """Read chunks of cells, with their row numbers, until one format fits best. Return None if none fits."""
    ambiguities: dict[tuple[TimeFormat, TimeFormat], str] = {}
    has_parsed = False
    for texts, rows in column:
        results = {candidate: candidate.parse(texts) for candidate in formats}
        max_count = max(times.is_valid.sum() for times in results.values())
        has_parsed |= bool(max_count)
        if not has_parsed and pc.any(pc.not_equal(texts, "")).as_py():
            return None
        formats = [candidate for candidate in formats if results[candidate].is_valid.sum() == max_count]
        if len(formats) == 1:
            break
        for one, other in combinations(formats, 2):
            if (differs := results[one].ns != results[other].ns).any():
                ambiguities.setdefault(
                    (one, other), f"Row {rows[differs][0]}: the time {quote_cell(texts[differs.argmax()])}"
                )
    for (one, other), ambiguity in ambiguities.items():
        if one in formats and other in formats:
            choices = " or ".join(f"--time-format {candidate.name}" for candidate in formats)
            raise BadRequestError(
                f"{ambiguity} could be {one.name} or {other.name}, and no row shows which. Pass {choices}"
            )
    return formats[0] if has_parsed else None


def convert_timestamps(cells: pa.Array) -> ParsedTimes:
    """Convert an Arrow column of timestamps."""
    unit = EPOCH_UNITS[cells.type.unit]
    counts = cells.cast(pa.int64()).fill_null(0).to_numpy()
    is_valid = to_mask(cells.is_valid()) & (counts >= -DAY // unit) & (counts <= MAX_TIME // unit)
    return ParsedTimes(np.where(is_valid, counts * unit, 0), is_valid, np.full(len(cells), cells.type.tz is None))


def _translate_pattern(requested: str) -> str:
    """Translate a strptime pattern to a regular expression. Arrow's own strptime has no fractions of a second."""
    full = re.sub("%.", lambda code: _SYNONYMS.get(code[0], code[0]), requested.replace("%-", "%"))
    codes = re.findall("%(.?)", full)
    if unknown := set(codes) - set(_FIELDS):
        raise BadRequestError(f"--time-format can't take %{min(unknown)}; it takes %{' %'.join(_FIELDS)}")
    if "%I" in requested and "p" not in codes:
        raise BadRequestError("--time-format has %I, which needs %p to tell morning from afternoon")
    has_day = "j" in codes or ("d" in codes and {"m", "b"} & set(codes))
    if not ({"Y", "y"} & set(codes) and has_day):
        raise BadRequestError(f"--time-format needs a year, a month and a day, which {requested!r} lacks")
    pattern = re.sub("%(.)|.", lambda part: _FIELDS[part[1]] if part[1] else _escape_literal(part[0]), full)
    try:
        re.compile(pattern)
    except re.error:
        raise BadRequestError(f"--time-format {requested!r} has a field twice") from None
    return pattern


def _escape_literal(character: str) -> str:
    return f"{_SPACE}+" if character == " " else re.escape(character)


def _parse_year_first(texts: pa.Array) -> ParsedTimes:
    for zone in ("UTC", None):  # Arrow reads a column of ISO 8601 many times faster.
        if (stamps := try_cast(texts, pa.timestamp("ns", zone))) is not None:
            return convert_timestamps(stamps)
    return _parse_fields(_build_date_pattern(_FIELDS["Y"], _MONTH, _FIELDS["d"]), texts)


def _build_date_pattern(*parts: str) -> str:
    return rf"(?:{WEEKDAY},? )?{_BETWEEN.join(parts)}\.?{_CLOCK}"


def _extract_groups(pattern: str, texts: pa.Array) -> tuple[Mask, dict[str, pa.Array]]:
    """Return which cells match, and the named groups of those."""
    extracted = pc.extract_regex(texts, f"(?i)^{pattern}$")
    groups = extracted.drop_null()
    return to_mask(extracted.is_valid()), {field.name: groups.field(field.name) for field in groups.type}


def _map_distinct(texts: pa.Array, convert: Callable[[str], int]) -> Ints:
    encoded = texts.dictionary_encode()
    values = np.array([convert(text.lower()) for text in encoded.dictionary.to_pylist()], np.int64)
    return np.asarray(values[encoded.indices.to_numpy()])


def _parse_nanoseconds(decimals: pa.Array) -> Ints:
    return np.asarray(pc.utf8_rpad(decimals, 9, "0").cast(pa.int64()).to_numpy())


def _parse_offset_seconds(zone: str) -> int:
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    return (int(digits[:2]) * 3600 + int(digits[2:]) * 60) * (-1 if "-" in zone else 1)


def _parse_month(text: str) -> int:
    return int(text) if text.isdigit() else MONTHS.index(text[:3]) + 1


def _parse_fields(pattern: str, texts: pa.Array) -> ParsedTimes:
    is_match, groups = _extract_groups(pattern, texts)
    absent = pa.repeat("", int(is_match.sum()))

    def parse_field(name: str, convert: Callable[[str], int] = int, default: int = 0) -> Ints:
        return _map_distinct(groups.get(name, absent), lambda text: convert(text) if text else default)

    year = parse_field("Y") + parse_field("y", lambda text: int(text) + (2000 if int(text) < 69 else 1900))
    month, day = parse_field("m", _parse_month, 1), parse_field("j" if "j" in groups else "d")
    months = (year - 1970) * 12 + month - 1
    days = _find_first_day(months) + day - 1
    is_in_range = (
        (month >= 1) & (month <= 12) & (day >= 1) & (days < _find_first_day(months + (12 if "j" in groups else 1)))
    )

    hour, minute, second, half = parse_field("H"), parse_field("M"), parse_field("S"), parse_field("p", "ap".index, -1)
    is_in_range &= (half < 0) | (hour <= 12)
    clock = np.where(half < 0, hour, hour % 12 + 12 * half) * 3600 + minute * 60 + second
    offset = parse_field("z", _parse_offset_seconds)
    is_in_range &= (minute < 60) & (second < 60) & (clock <= 86_400) & (np.abs(offset) < 86_400)
    seconds = days * 86_400 + clock - offset
    is_in_range &= (seconds >= -86_400) & (seconds <= MAX_TIME // SECOND)

    times = ParsedTimes.create_invalid(len(texts))
    times.ns[is_match] = np.where(is_in_range, seconds * SECOND + _parse_nanoseconds(groups.get("f", absent)), 0)
    times.is_valid[is_match] = is_in_range
    times.is_local[is_match] = parse_field("z", len) == 0
    return times


def _find_first_day(months: Ints) -> Ints:
    return months.astype("datetime64[M]").astype("datetime64[D]").view(np.int64)


def _build_epoch_format(unit: str, seconds: tuple[int, int]) -> TimeFormat:
    return TimeFormat(f"epoch-{unit}", partial(_parse_epoch, EPOCH_UNITS[unit], seconds))


def _parse_epoch(unit: int, seconds: tuple[int, int], texts: pa.Array) -> ParsedTimes:
    is_match, integer_part, billionths = _parse_decimals(texts)
    is_within = (integer_part // (SECOND // unit) >= seconds[0]) & (integer_part // (SECOND // unit) <= seconds[1])
    times = ParsedTimes.create_invalid(len(texts))
    times.ns[is_match] = np.where(is_within, integer_part * unit + billionths * unit // SECOND, 0)
    times.is_valid[is_match] = is_within
    return times


def _parse_excel(texts: pa.Array) -> ParsedTimes:
    """Parse days since 1900, in local time. They are floats, accurate to a millisecond."""
    is_match, integer_part, billionths = _parse_decimals(texts)
    days = integer_part - _EXCEL_DAY_OF_EPOCH
    is_within = (days >= 0) & (days < MAX_TIME // DAY)
    milliseconds = np.rint(billionths * 0.0864).astype(np.int64)
    times = ParsedTimes.create_invalid(len(texts))
    times.ns[is_match] = np.where(is_within, days * DAY + milliseconds * 10**6, 0)
    times.is_valid[is_match] = is_within
    times.is_local[:] = True
    return times


def _parse_decimals(texts: pa.Array) -> tuple[Mask, Ints, Ints]:
    """Return which cells are numbers, their integer parts and their billionths. A float would round off nanoseconds."""
    if match_cells(texts, r"\d{1,19}").all():
        return np.ones(len(texts), bool), _parse_digits(texts), np.zeros(len(texts), np.int64)
    if (has_exponent := match_cells(texts, r"[1-9]([.,]\d{1,18})?e\+?(0?\d|1[0-8])")).any():
        exact = pc.replace_substring(texts.filter(has_exponent), ",", ".").cast(pa.decimal128(38, 18))
        texts = pc.replace_with_mask(texts, has_exponent, exact.cast(pa.string()))
    is_match, groups = _extract_groups(r"(?P<integer_part>\d{1,19})(?:[.,](?P<decimals>\d{0,9})\d*)?", texts)
    return is_match, _parse_digits(groups["integer_part"]), _parse_nanoseconds(groups["decimals"])


def _parse_digits(digits: pa.Array) -> Ints:
    """The result is negative where it overflows."""
    return np.asarray(digits.cast(pa.uint64()).to_numpy()).view(np.int64)


_TEXT_FORMATS = (
    TimeFormat("year-first", _parse_year_first),
    TimeFormat("day-first", partial(_parse_fields, _build_date_pattern(_FIELDS["d"], _MONTH, _YEAR))),
    TimeFormat("month-first", partial(_parse_fields, _build_date_pattern(_MONTH, _FIELDS["d"], _YEAR))),
    TimeFormat("year-first", partial(_parse_fields, _build_date_pattern(_FIELDS["y"], _FIELDS["m"], _FIELDS["d"]))),
    TimeFormat("compact", partial(_parse_fields, _COMPACT)),
)

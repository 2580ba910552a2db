"""Infers each series' y type from all of its values, and rejects mixed values and sentinels."""

from collections.abc import Callable

import numpy as np

from metric_broker.model.dtypes import parse_dtype
from metric_broker.model.errors import BadRequestError
from metric_broker.model.text_states import TEXT_STATE_DTYPE
from metric_broker.tabular.cells import quote_cell
from metric_broker.tabular.detection.sentinels import is_outlier, is_sentinel
from metric_broker.tabular.options import ImportOptions
from metric_broker.tabular.series import Series
from metric_broker.tabular.spool import FLOAT, SIGNED, TEXT, UNSIGNED, Points

_BOOLEANS = {"false": 0, "true": 1}
_NO_ROW = np.iinfo(np.int64).max
_MAX_LISTED_SENTINELS = 5


class ValueChecker:
    """Accumulates statistics by series, with no Python per series unless it has a sentinel or a long integer."""

    def __init__(self, series: list[Series], options: ImportOptions, describe_row: Callable[[int], str]) -> None:
        self._series, self._options, self._describe_row = series, options, describe_row
        self._is_inferred = np.array([member.is_inferred for member in series], bool)
        self._counts = np.zeros(len(series), np.int64)
        self._first_rows = np.full((TEXT + 1, len(series)), _NO_ROW)
        """By kind of value and series."""
        self._first_y = np.zeros((TEXT + 1, len(series)), np.int64)
        self._min, self._max = np.full(len(series), np.inf), np.full(len(series), -np.inf)
        """Of the values that are not sentinels."""
        self._sentinel_rows: dict[tuple[int, float], int] = {}

    def add(self, points: Points) -> None:
        starts = points.find_series_starts()
        indexes, ends = points.series[starts], np.append(starts[1:], len(points))
        self._counts[indexes] += ends - starts
        if not self._is_inferred[indexes].any():
            return
        for kind in np.flatnonzero(np.bincount(points.kinds)) if points.kinds.any() else [FLOAT]:
            subset = points[points.kinds == kind] if points.kinds.any() else points
            firsts = subset[subset.find_series_starts()]
            firsts = firsts[self._first_rows[kind, firsts.series] == _NO_ROW]
            self._first_rows[kind, firsts.series], self._first_y[kind, firsts.series] = firsts.rows, firsts.y
        floats = points.to_floats()
        minima, maxima = np.fmin.reduceat(floats, starts), np.fmax.reduceat(floats, starts)
        for position in np.flatnonzero((is_sentinel(minima) | is_sentinel(maxima)) & self._is_inferred[indexes]):
            segment = slice(starts[position], ends[position])
            values, is_candidate = floats[segment], is_sentinel(floats[segment])
            is_candidate &= (values == minima[position]) | (values == maxima[position]) | (np.abs(values) > 1000)
            distinct, first_indexes = np.unique(values[is_candidate], return_index=True)
            for value, row in zip(distinct.tolist(), points.rows[segment][is_candidate][first_indexes], strict=True):
                self._sentinel_rows.setdefault((int(indexes[position]), value), int(row))
            minima[position] = np.fmin.reduce(values[~is_candidate], initial=np.inf)
            maxima[position] = np.fmax.reduce(values[~is_candidate], initial=-np.inf)
        self._min[indexes] = np.fmin(self._min[indexes], minima)
        self._max[indexes] = np.fmax(self._max[indexes], maxima)

    def finish(self) -> list[str]:
        """Set each series' `point_count` and `dtype`. Return descriptions of the series that cannot be stored."""
        skipped = []
        has_kind = self._first_rows != _NO_ROW
        for series, count in zip(self._series, self._counts.tolist(), strict=True):
            series.point_count = count
        for index in np.flatnonzero(self._is_inferred & has_kind[FLOAT + 1 :].any(axis=0)).tolist():
            series = self._series[index]
            if not has_kind[TEXT, index]:
                is_unsigned = has_kind[UNSIGNED, index] or (self._max[index] > 2.0**63 and self._min[index] >= 0)
                series.dtype = parse_dtype(f"{series.dtype.x.name}_{'u64' if is_unsigned else 'i64'}")
            elif has_kind[:TEXT, index].any():
                raise self._build_mixed_values_error(index)
            elif {text.lower() for text in series.texts} <= _BOOLEANS.keys():
                series.dtype = parse_dtype(f"{series.dtype.x.name}_d8")
                series.stored_codes = {code: _BOOLEANS[text.lower()] for text, code in series.texts.items()}
                series.texts = {}
            elif series.dtype.x.is_time:
                series.dtype = parse_dtype(TEXT_STATE_DTYPE)
            else:
                series.point_count = 0
                skipped.append(f"{series.origin}: text states need a time as x")
        self._reject_sentinels()
        return skipped

    def _build_mixed_values_error(self, index: int) -> BadRequestError:
        series = self._series[index]
        text = next(text for text, code in series.texts.items() if code == self._first_y[TEXT, index])
        return BadRequestError(
            f"In {series.origin}, {quote_cell(text)} in {self._describe_row(self._first_rows[TEXT, index])} is text, "
            f"and {series.describe()} has a number in {self._describe_row(self._first_rows[:TEXT, index].min())}. Pass "
            "--missing TEXT to skip such cells; or the column to --value to store all as states, to --by or to --skip"
        )

    def _reject_sentinels(self) -> None:
        outliers = [
            (index, value, row)
            for (index, value), row in self._sentinel_rows.items()
            if value not in self._options.keep and is_outlier(value, self._min[index], self._max[index])
        ]
        if not outliers:
            return
        index, _, row = outliers[0]
        texts = list(dict.fromkeys(_format_number(value) for _, value, _ in outliers))[:_MAX_LISTED_SENTINELS]
        raise BadRequestError(
            f"{self._series[index].describe()} has {texts[0]} in {self._describe_row(row)}, far from its other values: "
            f"that usually marks a missing reading. Pass {' '.join(f'--missing {text}' for text in texts)} to skip "
            f"such cells (--missing COLUMN={texts[0]} in one column only), or --keep {texts[0]} to store them"
        )

    def reject_inexact_integers(self, series: Series, points: Points) -> None:
        """Raise unless the 64-bit integer type that was inferred holds all of these points."""
        limits = np.iinfo(series.dtype.y.numpy)
        floats, is_float = points.to_floats(), points.kinds == FLOAT
        is_invalid = is_float & ((floats % 1 != 0) | (floats < limits.min) | (floats >= limits.max + 1))
        is_invalid |= (points.kinds == SIGNED) & (points.y < limits.min)
        if is_invalid.any():
            raise BadRequestError(
                f"{series.describe()} has integers that f64 would round, and {floats[is_invalid][0]} in "
                f"{self._describe_row(points.rows[is_invalid][0])}, which {series.dtype.y.name} cannot hold. "
                "Pass --floats to round, or --skip COLUMN"
            )


def _format_number(value: float) -> str:
    return repr(value).removesuffix(".0")

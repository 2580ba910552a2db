"""The curve through a series' points, in exact fractions and without optimization."""

from bisect import bisect_right
from fractions import Fraction
from itertools import pairwise

STEPPED = ["previous", "next", "nearest"]


def list_interpolations(sample):
    return STEPPED if sample.dtype.y.is_discrete else [*STEPPED, "linear"]


def estimate_value(points, x, interpolation, max_gap=None):
    row = bisect_right(points, x, key=lambda point: point[0]) - 1
    if row < 0:
        return None
    (x0, y0), (x1, y1) = points[row], points[min(row + 1, len(points) - 1)]
    if x == x0:
        return y0
    if max_gap is not None and max(x, x1) - x0 > max_gap:
        return None
    if interpolation == "linear" and x0 < x1:
        fraction = (Fraction(x) - Fraction(x0)) / (Fraction(x1) - Fraction(x0))
        return Fraction(y0) + (Fraction(y1) - Fraction(y0)) * fraction
    return y1 if interpolation == "next" or (interpolation == "nearest" and x1 - x < x - x0) else y0


def split_segments(points, start, until, interpolation, max_gap, now):
    """Yield the length and the mean value of each straight part of the curve from `start` to `until`."""
    first, last = (bisect_right(points, x, key=lambda point: point[0]) for x in (start, until))
    parts = []
    for (x0, y0), (x1, y1) in pairwise(points[max(first - 1, 0) : last + 1]):
        if max_gap is None or x1 - x0 <= max_gap:
            middle = (Fraction(x0) + Fraction(x1)) / 2
            parts += {
                "previous": [(x0, x1, y0)],
                "next": [(x0, x1, y1)],
                "nearest": [(x0, middle, y0), (middle, x1, y1)],
                "linear": [(x0, x1, None)],
            }[interpolation]
    if interpolation == "previous" and now is not None:
        x, y = points[-1]
        parts.append((x, now if max_gap is None else min(now, x + max_gap), y))
    for low, high, y in parts:
        low, high = Fraction(max(low, start)), Fraction(min(high, until))
        if low < high:
            yield high - low, estimate_value(points, (low + high) / 2, "linear") if y is None else y

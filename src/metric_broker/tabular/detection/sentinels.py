"""Finds the values, such as -9999, that loggers write in place of a reading."""

import math

import numpy as np
from numpy.typing import NDArray

from metric_broker.tabular.cells import Mask

# A positive 99 is absent: it is too common as a real percentage.
_NINES = [10**digits - 1 + fraction for digits in range(2, 10) for fraction in (0, 0.9, 0.99, 0.999)]
_INTEGER_LIMITS = [limit / scale for limit in (-32768, -32767, 32767, 65535) for scale in (1, 10, 100)]
_SENTINELS = np.array(
    [
        *(round(-value, 3) for value in _NINES),
        *(round(value, 3) for value in _NINES if value > 100),
        *_INTEGER_LIMITS,
        *(sign * value for sign in (1, -1) for value in (6999, 7999, 8888, 2**31 - 1)),
        *(-(2**31), 2**32 - 1, -127, -7777),
    ]
)
# The fill values of netCDF, SCPI and float32.
_FILL_MAGNITUDES = (9.9e36, 3.5e38)


def is_sentinel(values: NDArray[np.float64]) -> Mask:
    magnitudes = np.abs(values)
    return np.isin(values, _SENTINELS) | ((magnitudes >= _FILL_MAGNITUDES[0]) & (magnitudes <= _FILL_MAGNITUDES[1]))


def is_outlier(sentinel: float, min_reading: float, max_reading: float) -> bool:
    """Whether `sentinel` is further from the other readings of its series than half of its own magnitude.

    So a pressure of 999 among 1003 to 1020 is a reading, and a wind direction of 999 is not.
    """
    if math.isinf(min_reading):  # The series has no other reading.
        return sentinel <= -999 or sentinel >= 9999
    return max(min_reading - sentinel, sentinel - max_reading) > abs(sentinel) / 2

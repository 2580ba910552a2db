"""Searches sorted arrays inside kernels."""

import numpy as np

from metric_broker.kernels.decorators import Ints, inline_kernel


@inline_kernel
def search_right(values: Ints, value: int, start: int, stop: int) -> int:
    """Return the first index from `start` whose element exceeds `value`, or `stop`.

    The search is exponential, so its cost follows the distance from `start`.
    """
    step = 1
    while start < stop:
        probe = min(start + step - 1, start + stop >> 1)
        if values[np.uint64(probe)] <= value:
            start, step = probe + 1, min(2 * step, stop)
        else:
            stop = probe
    return start

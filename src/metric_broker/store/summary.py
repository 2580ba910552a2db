"""The summary of a run of points. A chunk keeps one for each page, and a query makes one for each bucket."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints, kernel, make_array_type
from metric_broker.model.numbers import compute_rank, convert_to_float

SUMMARY = np.dtype(
    [(f"{which}_{axis}", "<i8") for which in ("first", "min", "max", "last") for axis in "xy"]
    + [("sum", "<f8"), ("count", "<i8")]
)
"""Of equal values, the min and the max are the earliest."""
Summaries = Annotated[NDArray[np.void], make_array_type(SUMMARY)]


def summarize_runs(x: Ints, y: Ints, starts: Ints, kind: int) -> Summaries:
    """Return a summary for each run, which goes from its start to the next, and is not empty."""
    summaries = np.empty(len(starts), SUMMARY)
    _summarize_runs(x, y, starts, kind, summaries)
    return summaries


@kernel
def _summarize_runs(x: Ints, y: Ints, starts: Ints, kind: int, summaries: Summaries) -> None:
    for number in range(len(starts)):
        start = starts[number]
        values = y[start : starts[number + 1] if number + 1 < len(starts) else len(y)]
        min_index, max_index, total = 0, 0, 0.0
        min_rank = max_rank = compute_rank(values[0], kind)
        for i in range(len(values)):
            rank = compute_rank(values[i], kind)
            if rank < min_rank:
                min_index, min_rank = i, rank
            if rank > max_rank:
                max_index, max_rank = i, rank
            total += convert_to_float(values[i], kind)
        summary, last = summaries[number], len(values) - 1
        summary["first_x"], summary["first_y"] = x[start], values[0]
        summary["min_x"], summary["min_y"] = x[start + min_index], values[min_index]
        summary["max_x"], summary["max_y"] = x[start + max_index], values[max_index]
        summary["last_x"], summary["last_y"] = x[start + last], values[last]
        summary["sum"], summary["count"] = total, len(values)

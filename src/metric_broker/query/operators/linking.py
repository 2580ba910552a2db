"""Lets an operator on pairs of consecutive points see the pair that two batches of one series share."""

import numpy as np

from metric_broker.store.batch import PointBatch
from metric_broker.store.points import NO_POINTS, Points, concatenate_points


class BatchLinker:
    def __init__(self) -> None:
        self._last_point = NO_POINTS

    def prepend_last_point(self, batch: PointBatch) -> PointBatch:
        """Return `batch`, with the previous batch's last point in front if it continues that series."""
        if len(self._last_point.x):
            x, y = concatenate_points([self._last_point, Points(batch.x, batch.y)])
            batch = batch._replace(offsets=np.array([0, len(x)]), x=x, y=y)
        self._last_point = Points(batch.x[-1:], batch.y[-1:]) if batch.is_partial else NO_POINTS
        return batch

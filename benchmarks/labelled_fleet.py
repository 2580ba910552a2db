"""Writes series with a metric and labels, the same to the broker and to VictoriaMetrics."""

import numpy as np
import orjson

from benchmarks.load.adapters import BytesAdapter
from benchmarks.points import MILLISECOND, Points
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.victoria import Victoria
from metric_broker.model.addresses import format_address

SERIES_PER_REQUEST = 10_000

LabelSets = list[dict[str, str]]
"""One for each series, with `__name__`."""


def build_label_sets(metric: str, series_count: int, site_count: int) -> LabelSets:
    """Sorting by `sensor` gives the order of the series, and series i is at site i modulo `site_count`."""
    return [
        {"__name__": metric, "sensor": f"{index:06}", "site": f"{index % site_count:04}"}
        for index in range(series_count)
    ]


def assign_labels(broker: MetricBrokerServer, addresses: list[int], label_sets: LabelSets) -> None:
    tags = [
        {
            "address": format_address(address),
            "metric": labels["__name__"],
            "labels": {name: value for name, value in labels.items() if name != "__name__"},
        }
        for address, labels in zip(addresses, label_sets, strict=True)
    ]
    for start in range(0, len(tags), SERIES_PER_REQUEST):
        broker.request("PUT", f"{broker.api}/tags", orjson.dumps({"tags": tags[start : start + SERIES_PER_REQUEST]}))


def write_to_broker(broker: MetricBrokerServer, points: Points, label_sets: LabelSets) -> None:
    """`points` come a round at a time, in the order of `label_sets`."""
    assign_labels(broker, points.address[: len(label_sets)].tolist(), label_sets)
    BytesAdapter(broker).write(points)


def write_to_victoria(victoria: Victoria, points: Points, label_sets: LabelSets) -> None:
    x, y = (
        np.ascontiguousarray(column.reshape(-1, len(label_sets)).T) for column in (points.x // MILLISECOND, points.y)
    )
    for start in range(0, len(label_sets), SERIES_PER_REQUEST // 10):
        lines = [
            orjson.dumps({"metric": labels, "timestamps": x[row], "values": y[row]}, option=orjson.OPT_SERIALIZE_NUMPY)
            for row, labels in enumerate(label_sets[start : start + SERIES_PER_REQUEST // 10], start)
        ]
        victoria.request("POST", "/api/v1/import", b"\n".join(lines))

"""Writes labelled series, and reads them through the Prometheus API."""

import json

from metric_broker.model.errors import BadRequestError
from metric_broker.model.times import format_time

API = "/metric/prometheus/api/v1"


class PrometheusClient:
    """Times are milliseconds. Results are lists of (labels, {time: value})."""

    def __init__(self, domain, group="0100"):
        self.domain, self.group = domain, group

    def allocate_series(self, labels):
        own_labels = {name: value for name, value in labels.items() if name != "__name__"}
        source = {"source": json.dumps(labels, sort_keys=True), "metric": labels["__name__"], "labels": own_labels}
        body = {"groups": [self.group], "dtype": "cts_f64", "sources": [source]}
        return self.domain.call("POST", "/metric/tags/allocate", body)["addresses"][0]

    def add_samples(self, labels, samples):
        address = self.allocate_series(labels)
        self.domain.publish(address, [format_time(time * 10**6) for time in samples], samples.values())
        return address

    def request(self, route, **parameters):
        """Return the response's `data`. Raise `BadRequestError` for a 400 or 422."""
        response = self.domain.http.post(f"{API}/{route}", data=parameters)
        if response.status_code in (400, 422):
            raise BadRequestError(response.json()["error"])
        assert (response.status_code, response.json()["status"]) == (200, "success"), response.text
        return response.json()["data"]

    def query_instant(self, query, time_ms):
        return _list_series(self.request("query", query=query, time=time_ms / 1000))

    def query_range(self, query, times_ms):
        """`times_ms` is a `range`."""
        start, end, step = times_ms[0] / 1000, times_ms[-1] / 1000, times_ms.step / 1000
        return _list_series(self.request("query_range", query=query, start=start, end=end, step=step))


def _list_series(data):
    result = [{"metric": {}, "value": data["result"]}] if data["resultType"] == "scalar" else data["result"]
    return [
        (
            series["metric"],
            {round(time * 1000): float(value) for time, value in series.get("values") or [series["value"]]},
        )
        for series in result
    ]

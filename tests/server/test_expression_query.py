"""`POST /query/expr`."""

import csv
import io

import pyarrow as pa
import pytest

from tests.support.cli import run_cli
from tests.support.prometheus import PrometheusClient

T_MS = 1_700_000_040_000
RANGE = {"from": "2023-11-14T22:14:00Z", "until": "2023-11-14T22:16:00Z", "every": "1m"}
STEPS = ["2023-11-14T22:14:00Z", "2023-11-14T22:15:00Z"]


@pytest.fixture(scope="module")
def plant(server):
    client = PrometheusClient(server.create_domain("expressions"))
    client.add_samples({"__name__": "temp", "site": "B"}, {T_MS: 0, T_MS + 60_000: 4})
    client.add_samples({"__name__": "temp", "site": "A"}, {T_MS + 1000: 2.5})
    return client.domain


def query_series(domain, expr, **fields):
    return domain.call("POST", "/metric/query/expr", {"expr": expr, **fields})["series"]


def test_steps_start_at_from_and_end_before_until(plant):
    common = {"address": None, "dtype": "cts_f64", "metric": "temp"}
    expected = [
        common | {"name": 'temp{site="A"}', "labels": {"site": "A"}, "x": STEPS[1:], "y": [2.5]},
        common | {"name": 'temp{site="B"}', "labels": {"site": "B"}, "x": STEPS, "y": [0, 4]},
    ]
    assert [{name: series[name] for name in expected[0]} for series in query_series(plant, "temp", **RANGE)] == expected
    assert query_series(plant, '1 / temp{site="B"}', **RANGE)[0]["y"] == [None, 0.25]
    assert len(query_series(plant, "1", **RANGE | {"every": None})[0]["x"]) == 120


@pytest.mark.parametrize(
    ("every", "until", "expected"),
    [
        ("1d", "2026-03-31", ["03-27T23", "03-28T23", "03-29T22"]),
        ("24h", "2026-03-30T23:00", ["03-27T23", "03-28T23", "03-29T23"]),
        ("1mo", "2026-05-01", ["03-27T23", "04-27T22"]),
    ],
)
def test_steps_follow_the_calendar_of_the_time_zone(plant, every, until, expected):
    options = ["--from", "2026-03-28", "--until", until, "--every", every, "--timezone", "Europe/Berlin", "--json"]
    (series,) = run_cli(plant, "query", "--expr", "1", *options).json["series"]
    assert series["x"] == [f"2026-{hour}:00:00Z" for hour in expected]


def test_without_from_the_expression_is_evaluated_once(plant):
    assert [series["y"] for series in query_series(plant, "sort_desc(temp)", until=STEPS[1])] == [[4], [2.5]]
    (points,) = query_series(plant, 'metric{site="B"}[2m]', until=STEPS[1])
    assert (points["address"], points["x"], points["y"]) == ("0100:4F00", STEPS, [0, 4])
    assert query_series(plant, "temp") == []


@pytest.mark.parametrize("response_format", ["rows", "csv", "arrow"])
def test_flat_formats_name_each_series_by_its_labels(plant, response_format):
    body = {"expr": "max by (site) (temp)", **RANGE}
    response = plant.http.post("/metric/query/expr", params={"format": response_format}, json=body)
    rows = {
        "rows": response.json,
        "csv": lambda: csv.DictReader(io.StringIO(response.text)),
        "arrow": lambda: pa.ipc.open_stream(response.content).read_all().to_pylist(),
    }[response_format]()
    expected = [('{site="A"}', 2.5), ('{site="B"}', 0), ('{site="B"}', 4)]
    assert [(row["name"], float(row["y"])) for row in rows] == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"expr": "sum("}, "parse error"),
        ({"expr": '"text"'}, '"string"'),
        ({"from": None}, "every (1m) needs from"),
        ({"until": RANGE["from"]}, "before until"),
        ({"every": "daily"}, "every must be a duration"),
        ({"timezone": "Berlin"}, "IANA"),
        ({"every": "1ms", "until": "2024-01-01T00:00:00Z"}, "widen every"),
        ({"groups": ["0100"]}, "groups"),
    ],
)
def test_invalid_request_names_its_cause(plant, fields, cause):
    response = plant.http.post("/metric/query/expr", json={"expr": "temp", **RANGE} | fields)
    assert response.status_code == 422
    assert cause in response.json()["message"]

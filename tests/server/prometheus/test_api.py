"""Prometheus's read API, on a real server."""

import json
import random
import sqlite3
import subprocess
from contextlib import closing
from fractions import Fraction

import httpx
import pytest

from metric_broker.model import limits
from metric_broker.model.times import SECOND, format_time
from tests.support.prometheus import API, PrometheusClient
from tests.support.requirements import require_program

T = 1_700_000_000
BOILER = {"__name__": "metric", "address": "000C:4F00", "group": "000C", "name": 'boiler "A" °C'}
PUMP = {"__name__": "metric", "address": "000D:4000", "group": "000D"}


def publish_seconds(domain, address, points):
    domain.publish(address, [format_time(round(x * 1000) * 10**6) for x in points], points.values())


def fetch_data(domain, route, **params):
    return PrometheusClient(domain).request(route, **params)


def select_addresses(domain, query):
    return [series["metric"]["address"] for series in fetch_data(domain, "query", query=query, time=T + 60)["result"]]


@pytest.fixture(scope="module")
def plant(server):
    domain = server.create_domain("prometheus")
    publish_seconds(domain, "000C:4F00", {T: 20.5, T + 30: 22, T + 60: 21})
    publish_seconds(domain, "000D:4000", {T: 1, T + 10.5: 0})
    domain.publish("000C:6F00", [1.5], [7])
    domain.call("PUT", "/metric/tags/000C:4F00", {"name": BOILER["name"]})
    return domain


def test_grafanas_health_check_and_label_browser_get_responses(plant):
    assert fetch_data(plant, "query", query="1+1", time=4) == {"resultType": "scalar", "result": [4, "2"]}
    assert plant.call("GET", f"{API}/status/buildinfo")["data"]["version"] == "3.9.1"
    assert list(plant.call("GET", f"{API}/metadata")["data"]) == ["metric"]
    browser_params = {"start": T - 3600, "end": T + 3600, "limit": 40_000}
    assert plant.call("GET", f"{API}/label/__name__/values", **browser_params)["data"] == ["metric"]
    assert fetch_data(plant, "labels", **browser_params) == ["__name__", "address", "group", "name"]
    browser_params["match[]"] = '{__name__="metric",group="000D"}'
    assert fetch_data(plant, "labels", **browser_params) == ["__name__", "address", "group"]
    assert fetch_data(plant, "label/address/values", **browser_params) == ["000D:4000"]
    assert fetch_data(plant, "series", **browser_params) == [PUMP]


def test_series_are_listed_once_within_the_range_and_the_limit(plant):
    overlapping_selectors = {"match[]": ["metric", '{group="000C"}']}
    assert fetch_data(plant, "series", **overlapping_selectors) == [BOILER, PUMP]
    assert fetch_data(plant, "series", start=T + 20, **overlapping_selectors) == [BOILER]
    assert fetch_data(plant, "series", end="2020-01-01T00:00:00+01:00", **overlapping_selectors) == []
    truncated = plant.call("GET", f"{API}/series", limit=1, **overlapping_selectors)
    assert (truncated["data"], len(truncated["warnings"])) == ([BOILER], 1)


def test_promtool_reads_every_kind_of_response(plant):
    url = f"{plant.url}/api/{plant.name}/metric/prometheus".replace("//", f"//user:{plant.key}@")

    def run_promtool(kind, *arguments):
        command = [require_program("promtool"), "query", "-o", "json", kind, url, *arguments]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    span = f"--start={T}", f"--end={T + 60}"
    assert run_promtool("instant", f"--time={T + 45}", "metric") == [
        {"metric": BOILER, "value": [T + 45, "22"]},
        {"metric": PUMP, "value": [T + 45, "0"]},
    ]
    assert run_promtool("range", *span, "--step=1m", '{group="000C"}') == [
        {"metric": BOILER, "values": [[T, "20.5"], [T + 60, "21"]]}
    ]
    assert run_promtool("series", *span, "--match=metric") == [BOILER, PUMP]
    assert run_promtool("labels", *span, "group") == ["000C", "000D"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (r'metric{name="boiler \"A\" \u00b0C"}', [BOILER]),
        ('metric{name=~`b\\w+ \\Q"A"\\E .C`} # it\'s a comment', [BOILER]),
        ('metric{name=~"boiler"}', []),
        ('{name!=""}', [BOILER]),
        ('metric{name=""}', [PUMP]),
        ("{'metric', 'name'!~'(?i)BOIL.*'}", [PUMP]),
        ('(metric{group=~"000C|000D", address!="000C:4F00", unknown=""})', [PUMP]),
        ('metric{address="000C:4F00"}', [BOILER]),
        ('metric{group="000c"}', []),
        ('metric{group="none"}', []),
        ('metric{name=~"(.*)*(.*)*(.*)*x"}', []),
        ("other", []),
    ],
)
def test_matchers_select_as_in_prometheus(plant, query, expected):
    assert select_addresses(plant, query) == [labels["address"] for labels in expected]


def test_a_point_is_seen_for_just_under_five_minutes(plant):
    data = fetch_data(plant, "query_range", query='{group="000D"}', start=T - 0.001, end=T + 400, step="310s500ms")
    assert data["result"] == [{"metric": PUMP, "values": [[T + 310.499, "0"]]}]
    assert fetch_data(plant, "query", query='{group="000D"}', time=T + 310.5)["result"] == []


def test_a_range_gives_the_points_and_functions_but_last_drop_the_name(plant):
    points = fetch_data(plant, "query", query='{group="000C"}[1m]', time=T + 60)
    assert points == {
        "resultType": "matrix",
        "result": [{"metric": BOILER, "values": [[T + 30, "22"], [T + 60, "21"]]}],
    }
    (duty,) = fetch_data(plant, "query", query='avg_over_time({group="000D"}[1h])', time=T + 60)["result"]
    assert duty == {"metric": {"address": "000D:4000", "group": "000D"}, "value": [T + 60, "0.5"]}
    (last,) = fetch_data(plant, "query", query='last_over_time({group="000D"}[1y] offset 1m)', time=T + 60)["result"]
    assert last == {"metric": PUMP, "value": [T + 60, "1"]}


def test_a_point_shows_as_soon_as_it_is_acknowledged(domain):
    domain.call("POST", "/metric/data", {"measurements": [{"address": "000C:3700", "y": str(2**64 - 1)}]})
    (series,) = fetch_data(domain, "query", query="metric")["result"]
    assert float(series["value"][1]) == 2.0**64


def test_only_readable_groups_show(plant):
    reader = plant.with_claims({"groups": ["000D"], "flags": "S"}, {"groups": ["000C"], "flags": "PW"})
    assert select_addresses(reader, "metric") == ["000D:4000"]
    assert select_addresses(reader, '{address="000C:4F00"}') == []
    assert fetch_data(reader, "series", **{"match[]": "metric"}) == [PUMP]
    assert fetch_data(reader, "label/name/values") == []
    assert "name" not in fetch_data(reader, "labels")
    other_domain = httpx.get(f"{plant.url}/api/default{API}/labels", headers=plant.http.headers)
    assert (other_domain.status_code, other_domain.json()["status"]) == (401, "error")


MODELS = {"min": min, "max": max, "avg": lambda ys: float(sum(map(Fraction, ys)) / len(ys)), "last": lambda ys: ys[-1]}


def test_functions_agree_with_a_plain_model_on_sealed_and_unsealed_points(domain):
    rng = random.Random(5)
    xs = [T + x for x in range(16_000) if x // 1000 % 4 != 3 and rng.random() < 0.8]
    points = {x: rng.uniform(-1, 9) for x in xs} | {xs[5000]: 1.7e308, xs[5001]: 1.7e308}
    publish_seconds(domain, "000C:4F00", points)
    domain.call("POST", "/metric/retention/run")
    late = {T + rng.randrange(17_000): rng.uniform(0, 20) for _ in range(5)}
    publish_seconds(domain, "000C:4F00", late)
    ordered = sorted((points | late).items())
    for _ in range(60):
        function, window = rng.choice(list(MODELS)), rng.choice([1, 7, 300, 2500])
        start, step, offset = (
            T + rng.randrange(-500, 17_500),
            rng.choice([1, 7, 300, 1500]),
            rng.randrange(1, 99),
        )
        times = range(start, start + 15 * step + 1, step)
        windows = {t: [y for x, y in ordered if t - offset - window < x <= t - offset] for t in times}
        query = f"{function}_over_time(metric[{window}s] offset {offset}s)"
        result = fetch_data(domain, "query_range", query=query, start=start, end=times[-1], step=step)["result"]
        actual = {t: float(y) for series in result for t, y in series["values"]}
        assert actual == pytest.approx({t: MODELS[function](ys) for t, ys in windows.items() if ys}, rel=1e-11), query


@pytest.mark.parametrize(
    ("params", "status", "cause"),
    [
        ({"query": "histogram_sum(metric)"}, 400, "native histograms"),
        ({"query": "metric + on () metric"}, 422, "many-to-many matching not allowed"),
        ({"query": "metric[5m]"}, 400, '"range vector" for range query'),
        ({"query": "metric[1e300]"}, 400, "parse error"),
        ({"query": "metric offset 1e18"}, 400, "parse error"),
        ({"query": "metric{"}, 400, "parse error"),
        ({"query": 'metric{name=~"("}'}, 400, "regular expression"),
        ({"query": r"metric{name=~`\pL{1000}`}"}, 400, "too large"),
        ({"query": f'metric{{name=~"{"a" * (limits.REGEX_CHARACTERS + 1)}"}}'}, 422, "regular expression has 50,001"),
        ({"query": "(" * 3000 + "1" + ")" * 3000}, 422, "outside its strings"),
        ({"query": " " * limits.PROMQL_CHARACTERS + "1"}, 422, "100,001 characters"),
        ({"query": " " * limits.FORM_BYTES}, 413, "form is over"),
        ({"step": "0"}, 400, "step"),
        ({"step": "0.001"}, 422, "60,000 steps"),
        ({"start": "yesterday"}, 400, "start"),
        ({"end": T - 1}, 400, "end"),
    ],
)
def test_invalid_request_gets_a_clear_error(plant, params, status, cause):
    defaults = {"query": "metric", "start": T, "end": T + 60, "step": 15}
    response = plant.http.post(f"{API}/query_range", data=defaults | params)
    assert (response.status_code, response.json()["status"]) == (status, "error")
    assert cause in response.json()["error"]


def test_result_of_too_many_values_is_rejected(domain):
    addresses = [f"{group:04X}:4F{tag:02X}" for group in range(4) for tag in range(250)]
    measurements = [{"address": address, "x": format_time(T * SECOND), "y": 1} for address in addresses]
    domain.call("POST", "/metric/data", {"measurements": measurements})
    params = {"query": "metric", "start": T, "end": T + 110, "step": 0.01}
    response = domain.http.get(f"{API}/query_range", params=params)
    assert (response.status_code, response.json()["errorType"]) == (422, "execution")
    assert "widen the step" in response.json()["error"]


def test_response_of_many_parts_is_valid_json(domain):
    for tag in range(12):
        publish_seconds(domain, f"000C:4F{tag:02X}", {T: tag / 4})
    times = range(T * 1000, T * 1000 + 110_000, 10)
    actual = PrometheusClient(domain).query_range("metric", times)
    assert [samples for _, samples in actual] == [dict.fromkeys(times, tag / 4) for tag in range(12)]


@pytest.mark.parametrize(
    ("query", "text"),
    [("1/0", "+Inf"), ("-1/0", "-Inf"), ("0/0", "NaN"), ("-0", "-0"), ("100", "100"), ("1e-7", "1e-7")],
)
def test_values_are_written_as_prometheus_clients_parse_them(plant, query, text):
    assert fetch_data(plant, "query", query=query, time=-1.5)["result"] == [-1.5, text]


def test_string_literal_is_a_result(plant):
    assert fetch_data(plant, "query", query='"a\\"b"', time=4) == {"resultType": "string", "result": [4, 'a"b']}


def test_every_kind_of_y_is_a_double(domain):
    values = {"4300": str(2**63), "4700": str(2**64 - 1), "4800": -5, "4D00": 1.5, "4E00": 0.25}
    for tag, y in values.items():
        publish_seconds(domain, f"000C:{tag}", {T: y})
    for query in ("metric", "min_over_time(metric[1m])", "quantile_over_time(0, metric[1m])"):
        actual = PrometheusClient(domain).query_instant(query, T * 1000)
        assert [samples[T * 1000] for _, samples in actual] == [float(y) for y in values.values()]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ('metric{group="000C", name=~"boiler.*"}', 21),
        ('last_over_time(metric{group="000C"}[1d])', 21),
        ('min_over_time(metric{group="000C"}[5m])', 20.5),
        ('max_over_time(metric{group="000C"}[5m])', 22),
        ('avg_over_time(metric{group="000C"}[5m])', 63.5 / 3),
        ('metric{group="000C"} offset 1m', 20.5),
    ],
)
def test_queries_of_the_first_release_keep_their_results(plant, query, expected):
    ((labels, samples),) = PrometheusClient(plant).query_instant(query, (T + 60) * 1000)
    assert (labels | {"__name__": "metric"}, *samples.values()) == (BOILER, pytest.approx(expected))


def test_value_that_a_corrupt_record_replaced_is_an_error_and_not_a_result(own_server):
    domain = own_server.open_default_domain()
    publish_seconds(domain, "000C:4F00", {T: 1})
    domain.call("POST", "/metric/retention/run")
    publish_seconds(domain, "000C:4F00", {T: 2})
    own_server.kill()
    with closing(sqlite3.connect(own_server.data / "broker.db")) as database, database:
        last_position = "SELECT max(position) FROM journal WHERE first_address <= last_address"
        database.execute(f"UPDATE journal SET data = zeroblob(length(data)) WHERE position = ({last_position})")
    own_server.start()
    for query in ("metric", "last_over_time(metric[1h])", "sum(max_over_time(metric[1h]))", "metric[1h]"):
        response = domain.http.get(f"{API}/query", params={"query": query, "time": T + 60})
        assert (response.status_code, "000C:4F00" in response.json()["error"]) == (503, True), query

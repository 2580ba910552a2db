"""The requests of Grafana's Prometheus data source, on series written as line protocol."""

import json
import re

import httpx
import pytest

from tests.support.prometheus import API, PrometheusClient

T = 1_700_000_000
TIME_RANGE = {"start": T - 3600, "end": T + 3600}
AWKWARD = 'Hall "1", east\\wing °C'
LINES = rf"""
boiler,site=A,line=1 temp=70,supply=80,return=60 {T}
boiler,site=A,line=2 temp=74,supply=82,return=61 {T}
boiler,site=B,line=1 temp=90,supply=84,return=62 {T}
air\ flow,room\ name=Hall\ "1"\,\ east\wing\ °C m³/h=12 {T}
"""


@pytest.fixture(scope="module")
def grafana(server):
    domain = server.create_domain("grafana")
    params = {"bucket": "0100", "precision": "s"}
    response = httpx.post(f"{domain.url}/api/v2/write", params=params, content=LINES, headers=domain.http.headers)
    assert response.status_code == 204, response.text
    return PrometheusClient(domain)


def list_label_values(grafana, name, selector=None):
    params = {"limit": 40_000, **TIME_RANGE, **({"match[]": selector} if selector else {})}
    return grafana.domain.call("GET", f"{API}/label/{name}/values", **params)["data"]


def query_values(grafana, query):
    """Send a panel's range query, whose bounds Grafana aligns to the step."""
    series = grafana.query_range(query, range(T * 1000, T * 1000 + 15_001, 15_000))
    return [(labels, samples[T * 1000]) for labels, samples in series]


def test_builder_lists_metrics_then_their_labels_and_values(grafana):
    boiler_metrics = ["boiler_return", "boiler_supply", "boiler_temp", "metric"]
    assert list_label_values(grafana, "__name__") == ["air flow_m³/h", *boiler_metrics]
    assert list_label_values(grafana, "__name__", '{site="B"}') == boiler_metrics
    assert list_label_values(grafana, "__name__", '{__name__=~"(?i).*SUP.*"}') == ["boiler_supply"]
    selector = '{__name__="boiler_temp"}'
    assert grafana.request("labels", **{"match[]": selector}, **TIME_RANGE) == ["__name__", "line", "site"]
    assert list_label_values(grafana, "line", '{__name__="boiler_temp",site="B"}') == ["1"]
    assert grafana.request("labels", **TIME_RANGE) == [
        "__name__",
        "address",
        "group",
        "line",
        "name",
        "room name",
        "site",
    ]


def test_explore_gets_a_graph_a_table_and_no_exemplars(grafana):
    assert query_values(grafana, "avg by(site) (boiler_temp)") == [({"site": "A"}, 72), ({"site": "B"}, 90)]
    table = grafana.request("query", query="topk(1, boiler_temp)", time=T + 0.123, timeout="60s")
    labels = {"__name__": "boiler_temp", "line": "1", "site": "B"}
    assert table == {"resultType": "vector", "result": [{"metric": labels, "value": [T + 0.123, "90"]}]}
    assert grafana.request("query_exemplars", query="boiler_temp", **TIME_RANGE) == []


def test_two_metrics_match_on_their_own_labels(grafana):
    assert query_values(grafana, 'boiler_supply{site="A"} - boiler_return') == [
        ({"line": "1", "site": "A"}, 20),
        ({"line": "2", "site": "A"}, 21),
    ]


def test_variables_list_values_and_expand_to_regular_expressions(grafana):
    assert list_label_values(grafana, "site", "boiler_temp") == ["A", "B"]
    series = grafana.request("series", **{"match[]": 'boiler_temp{site="B"}'}, **TIME_RANGE)
    assert series == [{"__name__": "boiler_temp", "line": "1", "site": "B"}]
    assert query_values(grafana, 'count(boiler_temp{site=~"(A|B)", line=~".*"})') == [({}, 3)]


def test_names_and_values_with_special_characters_can_be_picked_and_queried(grafana):
    assert list_label_values(grafana, "U__room_20_name") == [AWKWARD]
    expected = [({"__name__": "air flow_m³/h", "room name": AWKWARD}, 12)]
    pattern = re.sub(r"[\\^$*+?.()|[\]{}]", r"\\\g<0>", AWKWARD)
    for matcher in (f"={json.dumps(AWKWARD)}", f"=~{json.dumps(f'({pattern}|other)')}"):
        assert query_values(grafana, f'{{"air flow_m³/h", "room name"{matcher}}}') == expected
    assert query_values(grafana, 'sum by("room name") ({"air flow_m³/h"})') == [({"room name": AWKWARD}, 12)]
    for name in list_label_values(grafana, "name"):
        assert [labels["name"] for labels, _ in query_values(grafana, f"metric{{name={json.dumps(name)}}}")] == [name]


def test_selector_reads_no_group_without_the_flag_s(grafana):
    outsider = PrometheusClient(grafana.domain.with_claims({"groups": ["0100"], "flags": "PW"}))
    assert query_values(outsider, 'boiler_temp or {address="0100:4F00"} or {site=~".+"}') == []
    assert list_label_values(outsider, "__name__") == list_label_values(outsider, "site") == []

"""Selecting series by `addresses` and `select`, and the Tag settings that queries use and return."""

import pytest

from metric_broker.model.times import DAY, MINUTE, format_time
from metric_broker.query.operators.aggregation import NAMED_FUNCTIONS
from tests.support.queries import expect_error, format_offset, query

BOILER_A, BOILER_B, PUMP = "0220:4F04", "0201:4F00", "0201:4001"
RANGE = {"from": format_offset(0), "until": format_offset(9)}
FIELDS_BY_KIND = {
    "raw": {},
    "at": {"x": format_offset(1)},
    "resample": {**RANGE, "points": 2},
    "aggregate": {**RANGE, "functions": ["count"]},
    "plot": {**RANGE, "width": 2},
}


@pytest.fixture
def plant(domain):
    tags = [
        {"address": BOILER_A, "metric": "boiler_temp", "labels": {"site": "A", 'a "b"': "°C\n"}, "unit": '"°C'},
        {"address": BOILER_B, "metric": "boiler_temp", "labels": {"site": "B"}},
        {"address": PUMP, "metric": "pump", "labels": {"site": "A"}},
        {"address": "0201:4F07", "metric": "boiler_temp", "name": "no points"},
    ]
    domain.call("PUT", "/metric/tags", {"tags": tags})
    for address in (BOILER_A, BOILER_B, PUMP, "0220:4F00"):
        domain.publish(address, [format_offset(1)], [1])
    return domain


def select_everywhere(domain, **selection):
    """Return the addresses that every kind of query, and `/snapshot`, agree on."""
    responses = [
        domain.call("POST", f"/metric/query/{kind}", selection | fields) for kind, fields in FIELDS_BY_KIND.items()
    ]
    parameters = {name: value if isinstance(value, str) else ",".join(value) for name, value in selection.items()}
    responses.append(domain.call("GET", "/metric/snapshot", **parameters))
    [addresses] = {tuple(series["address"] for series in response["series"]) for response in responses}
    return list(addresses)


def test_addresses_select_exactly_those_series_in_address_order(plant):
    addresses = [BOILER_A, BOILER_B.lower(), BOILER_A, "0201:4F07"]
    assert select_everywhere(plant, addresses=addresses) == [BOILER_B, BOILER_A]
    assert select_everywhere(plant, addresses=addresses, groups=["0220"]) == [BOILER_A]
    assert select_everywhere(plant, addresses=addresses, tags=["4F00"]) == [BOILER_B]


def test_a_selector_is_narrowed_by_groups_and_addresses(plant):
    assert select_everywhere(plant, select="boiler_temp") == [BOILER_B, BOILER_A]
    assert select_everywhere(plant, select='{site="A"}') == [PUMP, BOILER_A]
    assert select_everywhere(plant, select='{site="A"}', groups=["0201"]) == [PUMP]
    assert select_everywhere(plant, select='{site="A"}', addresses=[BOILER_A, BOILER_B]) == [BOILER_A]
    assert select_everywhere(plant, select="absent") == []


def test_a_selector_covers_readable_groups_and_an_address_needs_s(plant):
    reader = plant.with_claims({"groups": ["0201"], "flags": "S"}, {"groups": ["0220"], "flags": "PW"})
    assert select_everywhere(reader, select="boiler_temp") == [BOILER_B]
    for selection in ({"addresses": [BOILER_B, BOILER_A]}, {"select": "boiler_temp", "groups": ["0220"]}):
        for kind, fields in FIELDS_BY_KIND.items():
            assert "0220" in expect_error(reader, "POST", f"/query/{kind}", selection | fields, 403, "forbidden")
    assert "0220" in expect_error(reader, "GET", f"/snapshot?addresses={BOILER_A}", None, 403, "forbidden")


def test_each_series_carries_its_metric_and_labels(plant):
    series = plant.call("POST", "/metric/query/raw", {"groups": ["0220"]})["series"]
    assert [(entry["metric"], entry["labels"], entry["unit"]) for entry in series] == [
        (None, {}, None),
        ("boiler_temp", {"site": "A", 'a "b"': "°C\n"}, '"°C'),
    ]
    assert query(plant, "raw", BOILER_A)["series"] == series[1:]


def test_an_invalid_selection_is_rejected_with_its_cause(domain):
    for body, cause in [
        ({}, "`groups`, `addresses` or `select`"),
        ({"tags": ["4F00"]}, "`groups`, `addresses` or `select`"),
        ({"addresses": []}, "addresses"),
        ({"addresses": [BOILER_A, "0220"]}, "addresses"),
        ({"addresses": [f"{BOILER_A},{BOILER_B}"]}, "addresses"),
        ({"addresses": ["0220:4C00"]}, "invalid dtype"),
        ({"select": "sum(boiler_temp)"}, "select"),
        ({"select": ""}, "no expression"),
    ]:
        assert cause in expect_error(domain, "POST", "/query/raw", body), body
    assert "100,000" in expect_error(domain, "POST", "/query/raw", {"addresses": [PUMP] * 100_001}, code="limit")


def test_a_tags_max_gap_is_the_default_of_estimates_and_aggregates(domain):
    start = 20_000 * DAY
    for address in (PUMP, BOILER_B):
        domain.publish(address, [format_time(start)], [1])
    domain.call("PUT", f"/metric/tags/{PUMP}", {"max_gap": "10m"})
    x = [format_time(start + 10 * MINUTE), format_time(start + 3 * DAY)]
    assert [series["y"] for series in query(domain, "at", "0201", x=x)["series"]] == [[1, None], [1, 1]]
    assert query(domain, "at", PUMP, x=x, max_gap="1w")["series"][0]["y"] == [1, 1]
    days = {"start": format_time(start), "until": format_time(start + 4 * DAY), "every": "1d"}
    [series] = query(domain, "aggregate", PUMP, **days, functions=["durations"])["series"]
    assert series["durations"] == [{"1": 600}, None, None, None]


def test_a_float_tags_max_gap_is_a_number(domain):
    domain.publish("000C:6F01", [0, 1, 4], [0, 2, 8])
    domain.call("PUT", "/metric/tags/000C:6F01", {"max_gap": 1.5})
    assert query(domain, "at", "000C", x=[0.5, 2])["series"][0]["y"] == [1, None]


def test_every_function_and_format_takes_no_series_and_series_without_points_in_range(plant):
    functions = [*NAMED_FUNCTIONS, "p5"]
    earlier = {"from": format_offset(-9), "until": format_offset(-1), "every": "4s", "functions": functions}
    for response_format in ("json", "rows", "csv", "arrow"):
        for kind, fields in {**FIELDS_BY_KIND, "aggregate": earlier}.items():
            for group in ("0001", "0201"):
                response = plant.http.post(
                    f"/metric/query/{kind}?format={response_format}", json={"groups": [group], **fields}
                )
                assert response.status_code == 200, (kind, response.text)
    rows = plant.call("POST", "/metric/query/aggregate", {"groups": ["0201"], **earlier}, format="rows")
    assert [[row[name] for name in functions] for row in rows] == [[0] + [None] * (len(functions) - 1)] * 4

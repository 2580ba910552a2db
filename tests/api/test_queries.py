"""The five kinds of query, `/series` and `/snapshot`, over HTTP. tests/query compares their numbers with models."""

import pytest

from metric_broker.model.times import HOUR, SECOND, format_time, parse_time
from tests.support.queries import expect_error, format_offset, query, seal

LINE, STATE, PROFILE = "000C:4F01", "000C:4001", "000C:6F01"
U64_MAX = "18446744073709551615"


def query_series(domain, kind, address, **fields):
    [series] = query(domain, kind, address, **fields)["series"]
    return series


@pytest.fixture(params=["head", "sealed"])
def publish(request, domain):
    def publish(address, xs, ys):
        domain.publish(address, xs, ys)
        if request.param == "sealed":
            seal(domain)

    return publish


def test_a_resample_uses_neighbors_outside_its_range(domain, publish):
    publish(LINE, [format_offset(0), format_offset(100)], [0, 50])
    fields = {"start": format_offset(40), "until": format_offset(60), "points": 2}
    line = {
        "address": LINE,
        "dtype": "cts_f64",
        "name": None,
        "unit": None,
        "x": [format_offset(40), format_offset(60)],
        "y": [20, 30],
    }
    assert query(domain, "resample", LINE, **fields) == {
        "series": [{**line, "metric": None, "labels": {}}],
        "next": None,
    }
    for interpolation, ys in {"previous": [0, 0], "next": [50, 50], "nearest": [0, 50], "spline": [20, 30]}.items():
        assert query_series(domain, "resample", LINE, **fields, interpolation=interpolation)["y"] == pytest.approx(ys)


def test_estimates_follow_the_tags_interpolation_at_once(domain):
    domain.publish(LINE, [format_offset(10), format_offset(20)], [1, 3])
    xs = [format_offset(99), format_offset(15), format_offset(0), format_offset(20), format_offset(15)]
    assert query_series(domain, "at", LINE, x=xs)["y"] == [3, 2, None, 3, 2]
    domain.call("PUT", f"/metric/tags/{LINE}", {"interpolation": "nearest"})
    assert query_series(domain, "at", LINE, x=xs)["y"] == [3, 1, None, 3, 1]
    assert query_series(domain, "at", LINE, x=xs, max_gap="10s")["y"] == [None, 1, None, 3, 1]
    assert query_series(domain, "at", LINE, x=xs, max_gap="9999ms")["y"] == [None, None, None, 3, None]
    assert query_series(domain, "at", LINE, x="2026-11-02T11:00:20+01:00")["x"] == [format_offset(20)]


def test_points_nanoseconds_apart_in_2026_interpolate(domain, publish):
    times = [f"2026-11-02T10:00:00.00000000{digit}Z" for digit in range(1, 5)]
    publish(LINE, [times[0], times[1], times[3]], [0, 10, 20])
    series = query_series(domain, "resample", LINE, start=times[0], until=times[3], points=4)
    assert (series["x"], series["y"]) == (times, [0, 10, 15, 20])


@pytest.mark.parametrize("interpolation", ["linear", "spline"])
def test_the_largest_doubles_interpolate(domain, publish, interpolation):
    publish(LINE, [format_offset(0), format_offset(4)], [-1.7e308, 1.7e308])
    actual = query_series(
        domain, "resample", LINE, start=format_offset(0), until=format_offset(4), points=5, interpolation=interpolation
    )["y"]
    assert actual == pytest.approx([-1.7e308, -0.85e308, 0, 0.85e308, 1.7e308])


def test_64_bit_extremes_are_exact_and_sums_never_wrap(domain, publish):
    address, ys = "000C:4701", [U64_MAX, "18446744073709551614", U64_MAX]
    publish(address, [format_offset(0), format_offset(1), format_offset(2)], ys)
    actual = query_series(
        domain,
        "aggregate",
        address,
        start=format_offset(0),
        until=format_offset(3),
        functions=["min", "max", "last", "sum", "mean"],
    )
    assert (actual["min"], actual["max"], actual["last"]) == ([ys[1]], [U64_MAX], [U64_MAX])
    assert (actual["sum"], actual["mean"]) == ([3 * 2.0**64], [2.0**64])
    assert query_series(domain, "at", address, x=format_offset(0))["y"] == [1.8446744073709552e19]
    assert query_series(domain, "plot", address, start=format_offset(0), until=format_offset(3), width=1)["y"] == ys


@pytest.mark.parametrize(("start", "hours"), [("2013-03-09T00:00:00-05:00", 23), ("2013-11-02T00:00:00-04:00", 25)])
def test_days_in_new_york_have_23_and_25_hours(domain, start, hours):
    first = parse_time(start)
    domain.publish(LINE, [format_time(first + hour * HOUR) for hour in range(-5, 90)], [1] * 95)
    until = format_time(first + (48 + hours) * HOUR)
    fields = {"start": start, "until": until, "every": "1d", "timezone": "America/New_York"}
    actual = query_series(domain, "aggregate", LINE, **fields, functions=["count", "integral"])
    assert (actual["count"], actual["integral"]) == ([24, hours, 24], [86_400, hours * 3600, 86_400])
    assert actual["x"][2] == format_time(first + (24 + hours) * HOUR)


def test_a_counter_rises_by_30_however_the_buckets_fall(domain, publish):
    publish(
        "000C:4601", [format_offset(10), format_offset(20), format_offset(30), format_offset(40)], [100, 110, 5, 20]
    )
    for every in (None, "1s", "7s", "10s", "15s", "25s"):
        for start in (0, 3, 10, 20):
            fields = {
                "start": format_offset(start),
                "until": format_offset(41),
                "every": every,
                "functions": ["increase"],
            }
            assert sum(filter(None, query_series(domain, "aggregate", "000C:4601", **fields)["increase"])) == 30


def test_empty_buckets_and_inapplicable_functions_give_null(domain):
    domain.publish(LINE, [format_offset(0), format_offset(25)], [0, 50])
    domain.publish(STATE, [format_offset(0), format_offset(25)], [1, 2])
    functions = ["count", "sum", "max", "delta", "time_weighted_mean", "durations"]
    response = query(
        domain, "aggregate", "000C", start=format_offset(0), until=format_offset(30), every="10s", functions=functions
    )
    state, line = ([series[name] for name in functions] for series in response["series"])
    nulls = [None] * 3
    assert line == [[1, 0, 1], [0, None, 50], [0, None, 50], [20, 20, 10], [10, 30, 45], nulls]
    assert (state[:3], state[3:5]) == ([[1, 0, 1], nulls, [1, None, 2]], [nulls, nulls])
    assert state[5][:2] == [{"1": 10}, {"1": 10}]


def test_discrete_values_read_as_their_texts_at_once(domain):
    address, times = "000C:4301", [format_time(second * SECOND) for second in range(5)]
    domain.publish(address, times[1:4], ["1", U64_MAX, "3"])
    domain.call("PUT", "/metric/discriminations/heat", {"items": {"1": "HOT", U64_MAX: "COLD"}})
    domain.call("PUT", f"/metric/tags/{address}", {"discrimination": "heat"})
    assert query_series(domain, "raw", address)["y"] == ["HOT", "COLD", "3"]
    assert query_series(domain, "at", address, x=times)["y"] == [None, "HOT", "COLD", "3", "3"]
    domain.call("PUT", "/metric/discriminations/heat", {"items": {"1": "WARM", "3": "WARM"}})
    actual = query_series(
        domain, "aggregate", address, start=times[0], until=times[4], functions=["durations", "first", "max"]
    )
    assert (actual["durations"], actual["first"], actual["max"]) == ([{"WARM": 2, U64_MAX: 1}], ["WARM"], [U64_MAX])
    assert domain.call("GET", "/metric/snapshot")["series"][0]["y"] == ["WARM"]


def test_numbers_select_series_with_a_float_x_and_compare_unrounded(domain, publish):
    publish(LINE, [format_offset(0)], [1])
    publish(PROFILE, [-2, -0.0, 0.1, 4], [1, 2, 3, 4])
    tenth = 0.10000000149011612
    assert len(query(domain, "raw", "000C")["series"]) == 2
    assert query_series(domain, "raw", "000C", until=format_offset(1))["address"] == LINE
    assert query_series(domain, "raw", "000C", start=0, until=0.1000000015)["x"] == [0, tenth]
    assert query_series(domain, "raw", "000C", start=-0.0, until=tenth)["x"] == [0]
    assert query_series(domain, "at", "000C", x=[-1, 2, 5], max_gap=2)["y"] == [1.5, None, 4]
    actual = query_series(domain, "aggregate", "000C", start=-4, until=4, every=2, functions=["count", "integral"])
    assert (actual["x"], actual["count"], actual["integral"][:2]) == ([-4, -2, 0, 2], [0, 1, 2, 0], [None, 3])


def test_only_raw_leaves_out_series_with_no_point_in_the_range(domain):
    domain.publish(LINE, [format_offset(0), format_offset(1), format_offset(50), format_offset(51)], [1, 2, 3, 4])
    domain.call("PUT", "/metric/tags/000C:4F02", {"name": "no points"})
    fields = {"start": format_offset(2), "until": format_offset(50)}
    assert query(domain, "raw", "000C", **fields) == {"series": [], "next": None}
    assert query_series(domain, "plot", "000C", **fields, width=10)["y"] == [2, 3]
    assert query_series(domain, "aggregate", "000C", **fields, functions=["count"])["count"] == [0]


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_pages_run_through_series_in_address_order_and_are_stable_under_writes(domain, order):
    addresses, seconds = ["000C:4F01", "000C:4F02", "0064:4F00"], [1, 2, 3][:: 1 if order == "asc" else -1]
    for address in reversed(addresses):
        domain.publish(address, map(format_offset, seconds), seconds)
    body, actual, sizes = {"groups": ["000c", ["0064", "00C7"]], "order": order, "limit": 4, "page": None}, [], []
    while not sizes or body["page"]:
        response = domain.call("POST", "/metric/query/raw", body)
        points = [(series["address"], y) for series in response["series"] for y in series["y"]]
        actual, sizes, body["page"] = actual + points, [*sizes, len(points)], response["next"]
        domain.publish(addresses[0], [format_offset(100 + len(sizes))], [0])
        seal(domain)
    assert (actual, sizes) == ([(address, second) for address in addresses for second in seconds], [4, 4, 1])


def test_a_selection_with_a_group_that_may_not_be_read_is_rejected(domain):
    reader = domain.with_claims({"groups": [["000C", "000D"]], "flags": "S"}, {"groups": ["000E"], "flags": "PW"})
    for address in (LINE, "000E:4F01"):
        domain.publish(address, [format_offset(0)], [1])
    time_range = {"from": format_offset(0), "until": format_offset(1)}
    kinds = {
        "raw": {},
        "at": {"x": format_offset(0)},
        "resample": {**time_range, "points": 2},
        "plot": {**time_range, "width": 2},
    }
    for kind, fields in {**kinds, "aggregate": {**time_range, "functions": ["count"]}}.items():
        body = {"groups": [["000C", "000E"]], **fields}
        assert "000E" in expect_error(reader, "POST", f"/query/{kind}", body, 403, "forbidden")
    for path in ("/series", "/snapshot"):
        assert [series["address"] for series in reader.call("GET", f"/metric{path}")["series"]] == [LINE]
        assert "000E" in expect_error(reader, "GET", f"{path}?groups=000C-000E", None, 403, "forbidden")


def test_bad_queries_are_rejected_with_the_field_at_fault(domain):
    domain.publish(STATE, [format_offset(0)], [1])
    time_range = {"from": format_offset(0), "until": format_offset(1)}
    count_fields = {**time_range, "functions": ["count"]}
    for path, fields, cause in [
        ("raw", {"untill": format_offset(1)}, "untill"),
        ("raw", {"groups": []}, "groups"),
        ("raw", {"groups": [12]}, "groups"),
        ("raw", {"groups": [["000D", "000C"]]}, "reversed"),
        ("raw", {"tags": ["E01"]}, "tags"),
        ("raw", {"from": format_offset(1), "until": format_offset(0)}, "from"),
        ("raw", {"from": 0, "until": format_offset(0)}, "both"),
        ("raw", {"from": "2026-02-30T00:00:00Z"}, "from"),
        ("raw", {"until": "1969-12-31T23:59:59Z"}, "until"),
        ("raw", {"from": True}, "from"),
        ("raw", {"from": 10**400}, "from"),
        ("raw", {"limit": 0}, "limit"),
        ("raw", {"order": "newest"}, "order"),
        ("raw", {"page": "2"}, "page"),
        ("raw?format=xml", {}, "format"),
        ("raw?limit=5", {}, "limit"),
        ("at", {}, "`x`"),
        ("at", {"x": []}, "`x`"),
        ("at", {"x": [format_offset(0), 1]}, "x mixes"),
        ("at", {"x": format_offset(0), "interpolation": "linear"}, STATE),
        ("at", {"x": format_offset(0), "max_gap": 5}, "max_gap"),
        ("at", {"x": format_offset(0), "max_gap": "1mo"}, "max_gap"),
        ("at", {"x": 1, "max_gap": -1}, "max_gap"),
        ("resample", {**time_range, "points": 0}, "points"),
        ("resample", {"from": format_offset(0), "points": 2}, "until"),
        ("plot", {**time_range, "width": 1.5}, "width"),
        ("aggregate", {**time_range, "functions": ["p101"]}, "functions"),
        ("aggregate", {**count_fields, "from": 0, "until": 1, "every": "1s"}, "every"),
        *(("aggregate", {**count_fields, "every": every}, "every") for every in ("0s", "1y", "-1h", 60)),
        *(
            ("aggregate", {**count_fields, "timezone": zone}, "timezone")
            for zone in ("Mars/Base", "America", "", "a\0")
        ),
    ]:
        assert cause in expect_error(domain, "POST", f"/query/{path}", {"groups": ["000C"], **fields}), fields


def test_results_over_a_million_values_are_rejected_with_a_hint(domain):
    for address in (LINE, STATE):
        domain.publish(address, [format_offset(0)], [1])
    centuries = {"groups": ["000C"], "from": "1970-01-01T00:00:00Z", "until": "2170-01-01T00:00:00Z"}
    for kind, fields, hint in [
        ("aggregate", {"every": "1s", "functions": ["mean"]}, "widen"),
        ("aggregate", {"every": "4h", "functions": ["min", "max"]}, "fewer functions"),
        ("aggregate", {"from": -1e308, "until": 1e308, "every": 5e-324, "functions": ["min"]}, "widen"),
        ("resample", {"points": 500_001}, "fewer points"),
        ("resample", {"points": 2**63 - 1}, "fewer points"),
        ("plot", {"width": 10**9}, "width"),
        ("raw", {"limit": 1_000_001}, "pages"),
    ]:
        assert hint in expect_error(domain, "POST", f"/query/{kind}", {**centuries, **fields}, code="limit")


def test_the_list_of_series_counts_replaced_points_once(domain, publish):
    publish(LINE, [format_offset(1), format_offset(2)], [1, 2])
    domain.publish(LINE, [format_offset(2), format_offset(0), format_offset(0)], [5, 6, 7])
    domain.publish("000D:5F01", [0.5, -3], [1, 2])
    domain.call("PUT", f"/metric/tags/{LINE}", {"name": "Große Pumpe"})
    first = domain.call("GET", "/metric/series", limit=1)
    second = domain.call("GET", "/metric/series", limit=1, page=first["next"])
    fields = ("address", "dtype", "name", "count", "first_x", "last_x")
    assert [[series[field] for field in fields] for series in first["series"] + second["series"]] == [
        [LINE, "cts_f64", "Große Pumpe", 3, format_offset(0), format_offset(2)],
        ["000D:5F01", "f16_f64", None, 2, -3, 0.5],
    ]
    assert second["next"] is None
    for selection in ({"name": "GROSSE p"}, {"tags": "4F00-4FFF"}, {"groups": "000C,0064-00C7"}):
        assert domain.call("GET", "/metric/series", **selection)["series"] == first["series"]
    assert domain.call("GET", "/metric/series", name="%")["series"] == []


def test_a_snapshot_has_the_greatest_x_and_not_the_last_published(domain, publish):
    publish(LINE, [format_offset(5), format_offset(9)], [1, 2])
    domain.publish(LINE, [format_offset(9), format_offset(3)], [3, 4])
    snapshot = domain.call("GET", "/metric/snapshot")
    assert snapshot["series"] == query(domain, "raw", LINE, order="desc", limit=1)["series"]
    assert (snapshot["series"][0]["y"], snapshot["seq"]) == ([3], domain.call("GET", "/metric/info")["seq"])


def test_distribution_functions_and_integer_durations(domain, publish):
    publish("000C:4801", [format_offset(second) for second in (0, 1, 2, 5)], [-2, 4, 4, 10])
    functions = ["stddev", "median", "p0", "p90", "p100", "delta", "durations"]
    fields = {"start": format_offset(-5), "until": format_offset(5), "functions": functions}
    actual = query_series(domain, "aggregate", "000C", **fields)
    assert [actual[name][0] for name in functions] == [pytest.approx(8**0.5), 4, -2, 4, 4, 12, {"-2": 1, "4": 4}]

"""A Tag's metric, labels, `max_gap` and text states; changing many Tags at once; searching and selecting series."""

import pytest

from metric_broker.model import limits
from tests.support.queries import expect_error, format_offset

NUMERIC, TEXT, FLOAT_X = "000C:4F00", "000C:4100", "000C:6F00"


def get_tag(domain, address, *fields):
    tag = domain.call("GET", f"/metric/tags/{address}")
    return tuple(tag[field] for field in fields)


def put_tags(domain, *changes):
    return domain.call("PUT", "/metric/tags", {"tags": changes})["tags"]


def allocate_tags(domain, *sources, dtype="cts_f64"):
    return domain.call("POST", "/metric/tags/allocate", {"groups": ["000C"], "dtype": dtype, "sources": sources})


def list_addresses(domain, route="series", **parameters):
    return [series["address"] for series in domain.call("GET", f"/metric/{route}", **parameters)["series"]]


@pytest.fixture
def fleet(domain):
    tags = {
        "0001:4F00": {"name": "Kessel Süd", "metric": "boiler_temp", "labels": {"site": "A", "line": "1"}},
        "0001:4F01": {"name": "Kessel Nord", "metric": "boiler_temp", "labels": {"site": "B", "line": "1"}},
        "0002:4F00": {"metric": "boiler_temp", "labels": {"site": "A", "hall way": 'a, "b" \\ °'}},
        "0002:4F01": {"name": "flow"},
        "0003:4FAB": {},
    }
    put_tags(domain, *({"address": address, **fields} for address, fields in tags.items()))
    put_tags(domain, {"address": "0001:4FFF", "metric": "boiler_temp", "labels": {"site": "A"}})  # it has no points
    domain.call("PUT", "/metric/groups/0002", {"name": "Werk Ost"})
    measurements = [{"address": address, "x": format_offset(0), "y": 1} for address in tags]
    domain.call("POST", "/metric/data", {"measurements": measurements})
    return list(tags)


def test_put_replaces_all_labels_and_keeps_the_other_settings(domain):
    fields = "metric", "labels", "max_gap"
    assert get_tag(domain, NUMERIC, *fields) == (None, {}, None)
    put_tags(domain, {"address": NUMERIC, "metric": "°C", "labels": {"b": "1", "a": "2", "c": ""}, "max_gap": "10m"})
    assert get_tag(domain, NUMERIC, *fields) == ("°C", {"a": "2", "b": "1"}, "10m")
    domain.call("PUT", f"/metric/tags/{NUMERIC}", {"labels": {"site": "A"}, "name": ""})
    assert get_tag(domain, NUMERIC, *fields, "name") == ("°C", {"site": "A"}, "10m", "")
    put_tags(domain, {"address": NUMERIC, **dict.fromkeys(fields)}, {"address": FLOAT_X, "max_gap": 0.5})
    assert get_tag(domain, NUMERIC, *fields) == (None, {}, None)
    assert get_tag(domain, FLOAT_X, "max_gap") == (0.5,)


def test_a_change_of_many_tags_is_all_or_none(domain):
    valid = {"address": "000C:4F05", "name": "changed"}
    for change, expected_text in [
        ({"address": NUMERIC, "labels": {str(index): "x" for index in range(65)}}, "64"),
        ({"address": NUMERIC, "labels": {"__name__": "x"}}, "__name__"),
        ({"address": NUMERIC, "labels": {"": "x"}}, "empty"),
        ({"address": NUMERIC, "labels": {"a": "x" * 1001}}, "1000"),
        ({"address": NUMERIC, "labels": {"a": 1}}, "labels"),
        ({"address": NUMERIC, "metric": ""}, "metric"),
        *(({"address": NUMERIC, "max_gap": max_gap}, "max_gap") for max_gap in (600, "10", "0s", "1mo")),
        *(({"address": FLOAT_X, "max_gap": max_gap}, "max_gap") for max_gap in ("10m", 0, -1)),
        ({"address": NUMERIC, "texts": {"1": "ON"}}, "discrete"),
        ({"address": "000C:4000", "texts": {"256": "ON"}}, "255"),
        ({"address": TEXT, "texts": {str(code): "x" for code in range(1001)}}, "1000"),
        ({"address": "000C:4C00"}, "dtype"),
        ({"address": "000c:4f05"}, "twice"),
        ({"name": "x"}, "address"),
    ]:
        assert expected_text in expect_error(domain, "PUT", "/tags", {"tags": [valid, change]}), change
    writer = domain.with_claims({"groups": ["000C"], "flags": "W"})
    expect_error(writer, "PUT", "/tags", {"tags": [valid, {"address": "000D:4F00"}]}, 403, "forbidden")
    assert get_tag(domain, valid["address"], "name") == (None,)
    assert domain.call("GET", "/metric/discriminations") == {"discriminations": []}


def test_the_largest_change_is_accepted(domain):
    changes = [
        {"address": f"{index // 256:04X}:4F{index % 256:02X}", "labels": {"n": str(index)}}
        for index in range(limits.TAGS_PER_CHANGE)
    ]
    assert [tag["labels"] for tag in put_tags(domain, *changes)] == [change["labels"] for change in changes]
    assert "tags" in expect_error(domain, "PUT", "/tags", {"tags": [*changes, {"address": "FFFF:4F00"}]})


def test_allocation_with_p_alone_fills_a_new_tag_and_never_changes_an_old_one(domain):
    sender = domain.with_claims({"groups": ["000C"], "flags": "P"})
    source = {"source": "s", "metric": "temp", "labels": {"site": "A"}, "unit": "°C"}
    assert allocate_tags(sender, source, "t") == {"addresses": [NUMERIC, "000C:4F01"]}
    assert allocate_tags(sender, {"source": "s", "metric": "other", "name": "n"}) == {"addresses": [NUMERIC]}
    assert get_tag(domain, NUMERIC, *source, "name") == (*source.values(), "s")
    body = {"groups": ["000C"], "dtype": "cts_f64", "sources": ["u", {"source": "v", "labels": {"": "x"}}]}
    assert "labels" in expect_error(sender, "POST", "/tags/allocate", body)
    assert "cts_d16" in expect_error(
        sender, "POST", "/tags/allocate", {**body, "sources": [{"source": "v", "texts": []}]}
    )
    assert get_tag(domain, "000C:4F02", "source") == (None,)


def test_a_key_without_s_cannot_learn_which_text_states_a_tag_has(domain):
    allocate_tags(domain, {"source": "s", "texts": ["ON"]}, dtype="cts_d16")
    writer, messages = domain.with_claims({"groups": ["000C"], "flags": "PW"}), set()
    for text in ("ON", "OFF"):
        body = {"groups": ["000C"], "dtype": "cts_d16", "sources": [{"source": "s", "texts": [text]}]}
        messages.add(expect_error(writer, "POST", "/tags/allocate", body, 403, "forbidden"))
        messages.add(expect_error(writer, "PUT", f"/tags/{TEXT}", {"texts": {"1": text}}, 403, "forbidden"))
    assert ["texts" in message for message in messages] == [True]


def test_a_source_can_be_set_once_and_is_then_found(domain):
    for _ in range(2):
        put_tags(domain, {"address": "000C:4F07", "source": "s"})
    assert allocate_tags(domain, "s") == {"addresses": ["000C:4F07"]}
    for source in ("t", None):
        expect_error(domain, "PUT", "/tags/000C:4F07", {"source": source}, 409, "conflict")


def test_a_tags_text_states_only_grow_and_stay_while_it_has_points(domain):
    domain.call("PUT", f"/metric/discriminations/texts-{TEXT}", {"items": {"1": "of a user"}})
    allocated = allocate_tags(domain, {"source": "s", "texts": ["ON", "x" * 101, "OFF", "ON"]}, "t", dtype="cts_d16")
    assert allocated == {"addresses": [TEXT, "000C:4101"], "texts": [{"ON": 1, "OFF": 2}, None]}
    put_tags(domain, {"address": TEXT, "texts": {"2": "OFF", "3": "IDLE"}})
    assert allocate_tags(domain, {"source": "s", "texts": ["new"]}, dtype="cts_d16")["texts"] == [{"new": 4}]
    domain.publish(TEXT, [format_offset(0), format_offset(1)], [1, 3])

    (name,) = get_tag(domain, TEXT, "discrimination")
    for method, path, body in [
        ("PUT", f"/tags/{TEXT}", {"texts": {"1": "other"}}),
        ("PUT", f"/tags/{TEXT}", {"discrimination": None}),
        ("PUT", f"/tags/{TEXT}", {"discrimination": f"texts-{TEXT}"}),
        ("PUT", "/tags/000C:4101", {"discrimination": f"texts-{TEXT}", "texts": {"2": "x"}}),
        ("PUT", f"/discriminations/{name}", {"items": {}}),
        ("DELETE", f"/discriminations/{name}", None),
    ]:
        expect_error(domain, method, path, body, 409, "conflict")
    put_tags(domain, {"address": TEXT, "discrimination": name, "name": "renamed"})
    domain.call("DELETE", f"/metric/tags/{TEXT}")
    assert [y for _, y in domain.read_points(TEXT)] == ["ON", "IDLE"]

    domain.call("POST", "/metric/purge", {"target": TEXT})
    domain.call("DELETE", f"/metric/tags/{TEXT}")
    assert domain.call("GET", "/metric/discriminations")["discriminations"] == [
        {"name": f"texts-{TEXT}", "items": {"1": "of a user"}}
    ]


def test_search_finds_all_words_in_any_order_and_case(domain, fleet):
    for search, indexes in {
        "SÜD kessel": [0],
        "kessel": [0, 1],
        "site=a TEMP": [0, 2],
        "ost": [2, 3],
        "werk °": [2],
        "3:4fab": [4],
        "kessel flow": [],
        " ": [0, 1, 2, 3, 4],
    }.items():
        assert list_addresses(domain, search=search) == [fleet[index] for index in indexes], search
    page = domain.call("GET", "/metric/series", search="temp", limit=2)
    assert (len(page["series"]), list_addresses(domain, search="temp", page=page["next"])) == (2, [fleet[2]])
    reader = domain.with_claims({"groups": ["0002"], "flags": "S"})
    assert list_addresses(reader, search="temp") == [fleet[2]]
    assert "20" in expect_error(domain, "GET", f"/series?search={'a+' * 21}", None, 422, "limit")


@pytest.mark.parametrize("route", ["series", "snapshot"])
def test_select_and_addresses_choose_series_within_the_readable_groups(domain, fleet, route):
    select = 'boiler_temp{site="A"}'
    domain.call("PUT", f"/metric/tags/{fleet[0]}", {"name": "renamed"})
    (series, _) = domain.call("GET", f"/metric/{route}", select=select)["series"]
    assert (series["name"], series["metric"], series["labels"]) == (
        "renamed",
        "boiler_temp",
        {"line": "1", "site": "A"},
    )
    assert list_addresses(domain, route, select=select, groups="0002") == [fleet[2]]
    assert list_addresses(domain, route, select=r'{"hall way"="a, \"b\" \\ °"}') == [fleet[2]]
    assert list_addresses(domain, route, select='metric{group="0003"}') == [fleet[4]]
    assert list_addresses(domain, route, addresses=f"{fleet[4]},{fleet[1]},0009:4F00") == [fleet[1], fleet[4]]
    reader = domain.with_claims({"groups": ["0002"], "flags": "S"})
    assert list_addresses(reader, route, select=select) == [fleet[2]]
    expect_error(reader, "GET", f"/{route}?addresses={fleet[0]},{fleet[2]}", None, 403, "forbidden")
    assert "select" in expect_error(domain, "GET", f"/{route}?select=rate(x[5m])")
    assert "addresses" in expect_error(domain, "GET", f"/{route}?addresses=0001")


def test_backfill_keeps_the_x_of_a_server_time_tag_and_needs_p_and_w(domain):
    x = "2026-01-02T03:04:05.678912345Z"
    measurements = [{"address": f"000C:{digit}F00", "x": x, "y": 1} for digit in range(5)]
    body = {"measurements": [*measurements, {"address": "000C:3F01", "y": 2}]}
    assert "x" in expect_error(domain, "POST", "/data", body)
    for claims in ([{"groups": ["000C"], "flags": flags}] for flags in ("P", "W")):
        sender = domain.with_claims(*claims, {"groups": ["000D"], "flags": "PW"})
        expect_error(sender, "POST", "/data?backfill=true", body, 403, "forbidden")
    assert list_addresses(domain) == []

    sender = domain.with_claims({"groups": ["000C"], "flags": "PW"})
    for _ in range(2):
        stored = sender.call("POST", "/metric/data", body, backfill="true")["measurements"]
    expected = ["2026-01-02T03:04:00Z", "2026-01-02T03:04:05Z", "2026-01-02T03:04:05.678Z", x, x]
    assert [measurement["x"] for measurement in stored[:5]] == expected
    assert [domain.read_points(point["address"]) for point in measurements] == [[(time, 1)] for time in expected]
    assert len(domain.read_points("000C:3F01")) == 2


def test_the_audit_log_has_old_and_new_values_but_no_text_state(domain):
    auditor = domain.with_claims({"groups": ["000C"], "audit_flags": "W"})
    put_tags(domain, {"address": NUMERIC, "name": "a", "unit": "K"})
    domain.call("PUT", f"/metric/tags/{NUMERIC}", {"name": "b", "unit": "K"})
    put_tags(domain, {"address": TEXT, "texts": {"1": "secret"}}, {"address": "000D:4F00", "name": "secret"})
    domain.call("PUT", "/metric/groups/000C", {"retention_days": 7})
    expect_error(domain, "PUT", f"/tags/{NUMERIC}", {"max_gap": 1})
    entries = auditor.call("GET", "/metric/audit")["entries"]
    assert "secret" not in str(entries)
    assert [(entry["op"], entry.get("address")) for entry in entries] == [
        ("settings:error", NUMERIC),
        ("settings:ok", None),
        ("settings:ok", TEXT),
        ("settings:ok", NUMERIC),
        ("settings:ok", NUMERIC),
    ]
    assert entries[1]["detail"] == {"old": {"retention_days": None}, "new": {"retention_days": 7}}
    assert entries[3]["detail"] == {"old": {"name": "a"}, "new": {"name": "b"}}

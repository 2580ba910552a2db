"""Groups, defaults, Tags, allocation and discriminations."""

import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from tests.support.queries import expect_error, format_offset

NUMERIC, DISCRETE = "000C:4F01", "000C:4001"
DEFAULT_RETENTION = {"retention_days": 1_000_000, "max_points": None}


def put_settings(domain, path, **fields):
    return domain.call("PUT", f"/metric{path}", fields)


def get_settings(domain, path):
    return domain.call("GET", f"/metric{path}")


def allocate_tags(domain, *sources, groups=("000C",), dtype="cts_f64"):
    body = {"groups": groups, "dtype": dtype, "sources": sources}
    return domain.call("POST", "/metric/tags/allocate", body)["addresses"]


def test_put_sets_keeps_and_clears_a_groups_fields(domain):
    unset = {"group": "000C", "name": None, "retention_days": None, "max_points": None, "effective": DEFAULT_RETENTION}
    assert (get_settings(domain, "/groups/000c"), get_settings(domain, "/defaults")) == (unset, DEFAULT_RETENTION)
    own = {"retention_days": 7, "max_points": 2**63 - 1}
    put_settings(domain, "/groups/000C", **own)
    assert put_settings(domain, "/groups/000C", name="plant") == {
        "group": "000C",
        "name": "plant",
        **own,
        "effective": own,
    }
    assert put_settings(domain, "/groups/000C", max_points=None)["effective"] == {
        "retention_days": 7,
        "max_points": None,
    }
    assert put_settings(domain, "/groups/000C") == get_settings(domain, "/groups/000C")
    assert put_settings(domain, "/groups/000C", name=None, retention_days=None) == unset
    assert get_settings(domain, "/groups") == {"groups": []}


def test_a_groups_retention_replaces_both_defaults(domain):
    put_settings(domain, "/defaults", retention_days=30, max_points=100)
    assert put_settings(domain, "/defaults", retention_days=40) == {"retention_days": 40, "max_points": 100}
    assert put_settings(domain, "/groups/000C", name="a")["effective"] == {"retention_days": 40, "max_points": 100}
    assert put_settings(domain, "/groups/000D", retention_days=5)["effective"] == {
        "retention_days": 5,
        "max_points": None,
    }
    assert "retention_days" in expect_error(domain, "PUT", "/groups/000C", {"max_points": 5})
    assert put_settings(domain, "/defaults", max_points=None) == {"retention_days": 40, "max_points": None}


def test_deleting_a_groups_settings_never_loses_points(domain):
    domain.publish(NUMERIC, [format_offset(0)], [1])
    put_settings(domain, "/defaults", retention_days=30, max_points=100)
    for days, max_points in [(31, 100), (30, 101), (1, None)]:
        own = put_settings(domain, "/groups/000C", retention_days=days, max_points=max_points)
        expect_error(domain, "DELETE", "/groups/000C", None, 409, "conflict")
        assert get_settings(domain, "/groups/000C") == own
    put_settings(domain, "/groups/000C", name="plant", retention_days=30, max_points=100)
    assert [domain.http.delete("/metric/groups/000C").status_code for _ in range(2)] == [204, 204]
    assert (get_settings(domain, "/groups/000C")["name"], domain.read_points(NUMERIC)) == (
        None,
        [(format_offset(0), 1)],
    )


def test_the_list_of_groups_has_the_readable_ones_with_points_or_settings(domain):
    for group in ("0001", "0003"):
        domain.publish(f"{group}:4F01", [format_offset(0)], [1])
    for group in ("0002", "0004"):
        put_settings(domain, f"/groups/{group}", name=group)
    reader = domain.with_claims({"groups": [["0002", "0003"]], "flags": "S"})
    assert [entry["group"] for entry in get_settings(domain, "/groups")["groups"]] == ["0001", "0002", "0003", "0004"]
    assert [entry["group"] for entry in get_settings(reader, "/groups")["groups"]] == ["0002", "0003"]


def test_a_tags_settings_belong_to_one_group_and_are_deleted_without_its_points(domain):
    domain.publish(NUMERIC, [format_offset(0)], [1])
    unset = get_settings(domain, f"/tags/{NUMERIC}")
    assert (unset["name"], unset["interpolation"]) == (None, "linear")
    assert get_settings(domain, f"/tags/{DISCRETE}")["interpolation"] == "previous"
    put_settings(domain, f"/tags/{NUMERIC}", name="nul \0 and 🌡", unit="°C", interpolation="spline")
    changed = put_settings(domain, f"/tags/{NUMERIC.lower()}", interpolation=None)
    assert changed == get_settings(domain, f"/tags/{NUMERIC}") == {**unset, "name": "nul \0 and 🌡", "unit": "°C"}
    assert get_settings(domain, "/tags/000D:4F01")["name"] is None
    assert domain.http.delete(f"/metric/tags/{NUMERIC}").status_code == 204
    assert (get_settings(domain, f"/tags/{NUMERIC}"), domain.read_points(NUMERIC)) == (unset, [(format_offset(0), 1)])


def test_bad_settings_are_rejected_with_the_invalid_field_and_change_nothing(domain):
    put_settings(domain, "/discriminations/heat", items={"1": "HOT"})
    paths = ["/groups", "/defaults", f"/tags/{NUMERIC}", f"/tags/{DISCRETE}", "/discriminations"]
    before = [get_settings(domain, path) for path in paths]
    for path, body, expected_text in [
        *(("/groups/000C", {"retention_days": days}, "retention_days") for days in (0, 1_000_001, 1.5, "7", True)),
        *(("/defaults", {"max_points": max_points}, "max_points") for max_points in (0, 2**63, 2**70)),
        ("/groups/000C", {"name": "a", "retention": 7}, "retention"),
        ("/groups/000C", {"name": "a" * 1001}, "name"),
        ("/groups/12", {"name": "a"}, "group"),
        ("/groups/000C?force=1", {"name": "a"}, "force"),
        ("/defaults", {"retention_days": None}, "retention_days"),
        ("/tags/000C:4C01", {"name": "a"}, "dtype"),
        ("/tags/000C", {"name": "a"}, "address"),
        (f"/tags/{NUMERIC}", {"name": "a", "interpolation": "cubic"}, "interpolation"),
        (f"/tags/{NUMERIC}", {"name": "a", "discrimination": "heat"}, "discrete"),
        (f"/tags/{DISCRETE}", {"name": "a", "interpolation": "linear"}, "interpolation"),
        (f"/tags/{DISCRETE}", {"name": "a", "discrimination": "cold"}, "cold"),
        *(("/discriminations/heat", {"items": {key: "a"}}, "items") for key in ("-1", "1.0", "", "²", str(2**64))),
        ("/discriminations/heat", {"items": {"1": "a", "01": "b"}}, "twice"),
        ("/discriminations/heat", {"items": {"1": 2}}, "items"),
        ("/discriminations/heat", {}, "items"),
        ("/discriminations/", {"items": {}}, "name"),
    ]:
        assert expected_text in expect_error(domain, "PUT", path, body), (path, body)
    assert [get_settings(domain, path) for path in paths] == before


def test_reading_settings_needs_s_and_changing_them_w(domain):
    reader, writer = (domain.with_claims({"groups": ["000C"], "flags": flags}) for flags in ("PS", "W"))
    for path in ("/groups/000C", f"/tags/{NUMERIC}"):
        put_settings(writer, path, name="mine")
        for caller, method, denied_path in [
            (reader, "PUT", path),
            (reader, "DELETE", path),
            (writer, "GET", path),
            (writer, "PUT", path.replace("000C", "000D")),
        ]:
            expect_error(caller, method, denied_path, {}, 403, "forbidden")
        assert get_settings(reader, path)["name"] == "mine"
    expect_error(writer, "PUT", "/defaults", {"retention_days": 1}, 403, "forbidden")
    expect_error(writer, "POST", "/retention/run", None, 403, "forbidden")
    expect_error(
        writer, "POST", "/tags/allocate", {"groups": ["000C"], "dtype": "cts_d8", "sources": ["a"]}, 403, "forbidden"
    )


def test_a_source_keeps_the_first_tag_that_was_free(domain):
    domain.publish("000C:4F00", [format_offset(0)], [1])
    put_settings(domain, "/tags/000C:4F02", unit="bar")
    assert allocate_tags(domain, "boiler temp", "flow", "boiler temp") == [NUMERIC, "000C:4F03", NUMERIC]
    assert get_settings(domain, f"/tags/{NUMERIC}")["name"] == "boiler temp"
    put_settings(domain, f"/tags/{NUMERIC}", name="Kessel")
    assert allocate_tags(domain, "Kessel", "boiler temp") == ["000C:4F04", NUMERIC]
    assert allocate_tags(domain, "flow", groups=[["000A", "000D"]]) == ["000C:4F03"]
    assert allocate_tags(domain, "flow", groups=["000D"]) == ["000D:4F00"]
    assert allocate_tags(domain, "flow", dtype="sns_u8") == ["000C:3400"]
    domain.publish(NUMERIC, [format_offset(0)], [1])
    for address in (NUMERIC, "000C:4F03"):
        domain.call("DELETE", f"/metric/tags/{address}")
    assert allocate_tags(domain, "new", "boiler temp") == ["000C:4F03", NUMERIC]


def test_allocation_is_all_or_none_and_continues_in_the_next_group(domain):
    sources = [f"sensor {number}" for number in range(257)]
    body = {"groups": ["000C"], "dtype": "cts_f64", "sources": sources}
    assert "range" in expect_error(domain, "POST", "/tags/allocate", body, 409, "conflict")
    assert "dtype" in expect_error(domain, "POST", "/tags/allocate", {**body, "dtype": "f64"})
    assert get_settings(domain, "/tags/000C:4F00")["name"] is None
    assert allocate_tags(domain, *sources, groups=[["000C", "000D"]])[-2:] == ["000C:4FFF", "000D:4F00"]


def test_allocations_at_the_same_time_agree_and_never_share_a_tag(domain):
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda number: allocate_tags(domain, "shared", f"own {number}"), range(16)))
    assert len({shared for shared, _ in results}) == 1
    assert len({address for pair in results for address in pair}) == 17


def test_a_linked_discrimination_stays_and_needs_w_on_every_group_that_links_it(domain):
    writer, reader = (domain.with_claims({"groups": ["000C"], "flags": flags}) for flags in ("W", "S"))
    path, items = "/discriminations/heat", {"1": "HOT", str(2**64 - 1): "COLD"}
    expect_error(reader, "PUT", path, {"items": items}, 403, "forbidden")
    put_settings(writer, path, items={"5": "gone"})
    put_settings(writer, f"/tags/{DISCRETE}", discrimination="heat")
    assert put_settings(writer, path, items=items) == get_settings(reader, path) == {"name": "heat", "items": items}
    assert DISCRETE in expect_error(writer, "DELETE", path, None, 409, "conflict")
    put_settings(domain, "/tags/000D:4001", discrimination="heat")
    expect_error(writer, "PUT", path, {"items": {}}, 403, "forbidden")
    put_settings(domain, "/tags/000D:4001", discrimination=None)
    writer.call("DELETE", f"/metric/tags/{DISCRETE}")
    assert writer.http.delete(f"/metric{path}").status_code == 204
    for method in ("GET", "DELETE"):
        expect_error(domain, method, path, None, 404, "not_found")


def test_a_discriminations_name_may_be_any_line_of_text(domain):
    rare = "".join(map(chr, random.Random(1).sample(range(0x20000, 0x2A000), 200)))
    names = ["on/off", "100% ?#&", "'; --", "nul\0", '"\\' * 100, rare]
    for name in names:
        assert put_settings(domain, f"/discriminations/{quote(name, safe='')}", items={})["name"] == name
    assert "200" in expect_error(domain, "PUT", f"/discriminations/{rare}a", {"items": {}})
    assert [entry["name"] for entry in get_settings(domain, "/discriminations")["discriminations"]] == sorted(names)

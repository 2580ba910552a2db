"""Dashboards: concurrent edits, ownership, validation, and what each credential sees."""

from concurrent.futures import ThreadPoolExecutor

from metric_broker.model import limits
from tests.support.queries import expect_error, format_offset

BOILER_A, BOILER_B, SECRET = "0001:4F00", "0002:4F00", "0003:4F00"
CHART = {"type": "chart", "select": 'boiler_temp{site="$site"}', "thresholds": [{"color": "red", "above": 80}]}
PLANT = {
    "title": "Plant",
    "range": "6h",
    "variables": [{"label": "site", "value": "A"}],
    "tiles": [
        CHART,
        {"type": "value", "title": "Secret", "expr": "sum(rate(recipe[5m]))"},
        {"type": "table", "addresses": [SECRET, BOILER_B.lower(), BOILER_A]},
        {"type": "chart", "select": "not_yet_written"},
        {"type": "alerts", "width": 12},
    ],
}
PATH = "/metric/dashboards/plant"


def add_series(domain):
    tags = [
        {"address": BOILER_A, "metric": "boiler_temp", "labels": {"site": "A"}},
        {"address": BOILER_B, "metric": "boiler_temp", "labels": {"site": "B"}},
        {"address": SECRET, "metric": "recipe"},
        {"address": "0004:4F00", "metric": "boiler_temp"},
    ]
    domain.call("PUT", "/metric/tags", {"tags": tags})
    domain.publish(BOILER_A, [format_offset(0)], [1])


def test_a_dashboard_is_stored_listed_and_deleted(domain):
    add_series(domain)
    saved = domain.call("PUT", PATH, PLANT)
    response = domain.http.get(PATH)
    fields = {"name": "plant", "can_edit": True, "groups": ["0001", "0002", "0003"], "hidden_tile_count": 0}
    assert saved == response.json() == {**PLANT, **fields, "etag": response.headers["etag"]}
    domain.call("PUT", "/metric/dashboards/hall 1%2F2 °C", {})
    assert domain.call("GET", "/metric/dashboards")["dashboards"] == [
        {"name": "hall 1/2 °C", "title": None, "can_edit": True},
        {"name": "plant", "title": "Plant", "can_edit": True},
    ]
    assert domain.http.delete(PATH).status_code == 204
    for method in ("GET", "DELETE"):
        assert "plant" in expect_error(domain, method, "/dashboards/plant", None, 404, "not_found")


def test_of_concurrent_editors_exactly_one_wins(domain):
    def save(title, **headers):
        return domain.http.put(PATH, json={"title": title}, headers=headers)

    assert save("first", **{"If-Match": '"1"'}).status_code == 409
    etag = save("first", **{"If-None-Match": "*"}).headers["etag"]
    assert save("again", **{"If-None-Match": "*"}).json()["code"] == "conflict"
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda title: save(title, **{"If-Match": etag}), "abcd"))
    assert sorted(response.status_code for response in responses) == [200, 409, 409, 409]
    [winner] = [response.json() for response in responses if response.is_success]
    assert domain.call("GET", PATH) == winner
    assert domain.http.delete(PATH, headers={"If-Match": etag}).status_code == 409
    assert domain.http.delete(PATH, headers={"If-Match": f'"0", W/{winner["etag"]}'}).status_code == 204
    assert save("recreated").headers["etag"] not in (etag, winner["etag"])


def test_only_the_creating_key_and_admins_may_change_a_dashboard(domain):
    owner, other = (domain.with_claims({"groups": ["0001"], "flags": "SW"}) for _ in range(2))
    owner.call("PUT", PATH, PLANT)
    for method in ("PUT", "DELETE"):
        expect_error(other, method, "/dashboards/plant", {} if method == "PUT" else None, 403, "forbidden")
    assert [key.call("GET", PATH)["can_edit"] for key in (owner, other, domain)] == [True, False, True]
    assert owner.call("GET", PATH)["tiles"] == PLANT["tiles"]
    domain.call("PUT", PATH, {"title": "By an admin"})
    assert owner.call("PUT", PATH, {"title": "By its owner"})["title"] == "By its owner"


def test_a_reader_sees_only_the_tiles_and_addresses_that_it_may_read(domain):
    add_series(domain)
    domain.call("PUT", PATH, PLANT)
    reader = domain.with_claims({"groups": ["0002", "0004"], "flags": "S"}, {"groups": ["0003"], "flags": "PW"})
    response = reader.http.get(PATH)
    assert response.json()["tiles"] == [CHART, {"type": "table", "addresses": [BOILER_B.lower()]}, PLANT["tiles"][-1]]
    assert (response.json()["groups"], response.json()["hidden_tile_count"]) == (["0002"], 2)
    assert not any(text in response.text for text in ("Secret", "recipe", "0003"))


def test_an_expression_is_hidden_if_one_of_its_selectors_matches_only_unreadable_series(domain):
    add_series(domain)
    tiles = [{"type": "value", "expr": f"boiler_temp or {metric}"} for metric in ("recipe", "not_yet_written")]
    domain.call("PUT", PATH, {"tiles": tiles})
    assert domain.with_claims({"groups": ["0001"], "flags": "S"}).call("GET", PATH)["tiles"] == tiles[1:]


def test_a_wall_key_on_the_listed_groups_sees_every_tile_that_has_series(domain):
    add_series(domain)
    groups = domain.call("PUT", PATH, PLANT)["groups"]
    wall = domain.with_claims({"groups": groups, "flags": "S"})
    assert wall.call("GET", PATH)["tiles"] == [
        tile for tile in PLANT["tiles"] if tile.get("select") != "not_yet_written"
    ]
    expect_error(wall, "PUT", "/dashboards/plant", PLANT, 403, "forbidden")
    domain.call("DELETE", f"/keys/{wall.call('GET', '/me')['id']}")
    expect_error(wall, "GET", "/dashboards/plant", None, 401, "unauthorized")


def test_an_invalid_dashboard_is_rejected_with_its_cause(domain):
    for tile, cause in [
        ({"type": "pie", "select": "a"}, "type"),
        ({"type": "chart"}, "tiles[1]: a tile"),
        ({"type": "chart", "select": "a", "expr": "a"}, "exactly one"),
        ({"type": "alerts", "select": "a"}, "none of"),
        ({"type": "chart", "select": "rate(a[5m])"}, "tiles[1]: select"),
        ({"type": "chart", "expr": "sum("}, "tiles[1]: parse error"),
        ({"type": "chart", "addresses": ["0001"]}, "addresses"),
        ({**CHART, "width": 13}, "width"),
        ({**CHART, "stale_after": "soon"}, "stale_after"),
        ({**CHART, "thresholds": [{"color": "red"}]}, "thresholds"),
        ({**CHART, "colour": "red"}, "colour"),
    ]:
        assert cause in expect_error(domain, "PUT", "/dashboards/plant", {"tiles": [CHART, tile]}), tile
    for body, cause in [({"range": "0s"}, "range"), ({"variables": [{"label": "site"}] * 2}, "unique")]:
        assert cause in expect_error(domain, "PUT", "/dashboards/plant", body)
    many_addresses = {"type": "table", "addresses": [BOILER_A] * (limits.DASHBOARD_BYTES // 10)}
    for tiles in ([CHART] * (limits.TILES_PER_DASHBOARD + 1), [many_addresses]):
        assert "the limit is" in expect_error(domain, "PUT", "/dashboards/plant", {"tiles": tiles}, code="limit")
    assert domain.call("GET", "/metric/dashboards") == {"dashboards": []}

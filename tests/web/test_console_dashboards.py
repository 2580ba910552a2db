"""The Dashboards page."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.cli import run_cli
from tests.web.helpers import OUTAGE_ERRORS, click_button, expect_plot, format_time_ago, write_lines

THRESHOLDS = [{"above": 70, "color": "amber"}, {"above": 80, "color": "red"}]
BOILERS = {
    "title": "Boilers",
    "variables": [{"label": "site", "value": "A"}],
    "tiles": [
        {"type": "value", "title": "Site $site", "select": 'boiler_temp{site="$site"}', "thresholds": THRESHOLDS},
        {"type": "chart", "title": "Trend", "select": 'boiler_temp{site=~"$site"}'},
        {"type": "timeline", "title": "Pump", "select": "pump_state"},
        {"type": "table", "title": "Total", "expr": "sum(boiler_temp)", "unit": "°C"},
    ],
}


def get_tile(page, title):
    return page.get_by_role("region", name=title, exact=True)


def create_boilers(domain):
    write_lines(domain, "boiler,site=A temp=61", 'boiler,site=B"(2) temp=75')
    write_lines(domain, 'pump state="RUNNING"', group="0200")
    domain.call("PUT", "/metric/dashboards/boilers", BOILERS)
    return domain


@pytest.fixture
def plant(domain):
    return create_boilers(domain)


def test_tiles_follow_one_socket_their_thresholds_and_a_variable(page, plant, open_console):
    sockets = []
    page.on("websocket", lambda socket: sockets.append(socket))
    open_console(plant, "dashboards")
    page.get_by_role("link", name="Boilers").click()
    expect(get_tile(page, "Site A").locator("b")).to_have_text("61")
    expect(get_tile(page, "Total").locator("b")).to_have_text("136 °C")
    expect(get_tile(page, "Pump").locator(".legend b")).to_have_text("RUNNING")

    write_lines(plant, "boiler,site=A temp=85")
    write_lines(plant, 'pump state="FAULT"', group="0200")
    expect(get_tile(page, "Site A").locator("b.red")).to_have_text("85")
    expect_plot(get_tile(page, "Trend"), re.compile("2 points from 61 to 85$"))
    expect(get_tile(page, "Pump").locator(".legend b")).to_have_text("FAULT")
    assert len(sockets) == 1

    page.get_by_label("site", exact=True).select_option('B"(2)')
    expect(get_tile(page, 'Site B"(2)').locator("b.amber")).to_have_text("75")
    expect_plot(get_tile(page, "Trend"), re.compile("1 point from 75 to 75$"))


def test_a_dashboard_is_edited_by_pointer_and_keyboard_and_a_conflict_loses_nothing(
    page, plant, open_console, browser_errors
):
    browser_errors.allow("status of (409|422)")
    open_console(plant, "dashboards")
    click_button(page, "New dashboard")
    page.get_by_label("Title").fill("Kühlhaus 1")
    click_button(page, "Create")
    for title, query in {"First": "boiler_temp", "Second": "max(boiler_temp"}.items():
        click_button(page, "Add tile")
        page.get_by_label("Title").fill(title)
        page.get_by_label("Type").select_option("Large value")
        page.get_by_role("combobox", name="Series").fill(query)
        click_button(page, "Apply")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_be_visible()
    page.get_by_role("combobox", name="Series").fill("max(boiler_temp)")
    click_button(page, "Apply")
    expect(get_tile(page, "Second").locator("b")).to_have_text("75")

    titles = page.locator(".tile h2")
    page.get_by_role("button", name="Move First", exact=True).drag_to(get_tile(page, "Second"))
    expect(titles).to_have_text(["Second", "First"])
    page.get_by_role("button", name="Move First", exact=True).press("ArrowLeft")
    expect(titles).to_have_text(["First", "Second"])
    expect(page.get_by_role("button", name="Move First", exact=True)).to_be_focused()
    page.get_by_role("button", name="Resize Second").press("ArrowDown")
    box = get_tile(page, "First").bounding_box()
    page.get_by_role("button", name="Resize First").hover()
    page.mouse.down()
    page.mouse.move(box["x"] + 2 * box["width"], box["y"] + box["height"])
    page.mouse.up()
    click_button(page, "Save")
    click_button(page, "Edit")
    tiles = plant.call("GET", "/metric/dashboards/kuhlhaus-1")["tiles"]
    assert [(tile["title"], tile["width"], tile["height"]) for tile in tiles] == [("First", 6, 2), ("Second", 3, 3)]

    click_button(page, "Remove First")
    plant.call("PUT", "/metric/dashboards/kuhlhaus-1", {"title": "Theirs", "tiles": []})
    click_button(page, "Save")
    click_button(page, "Save as a copy")
    expect(page.get_by_role("heading", name="Kühlhaus 1 (copy)")).to_be_visible()
    expect(titles).to_have_text(["Second"])
    assert plant.call("GET", "/metric/dashboards/kuhlhaus-1")["title"] == "Theirs"


def test_the_data_page_adds_its_series_to_a_dashboard(page, plant, open_console):
    open_console(plant, "data?series=0100:4F00")
    expect(page.locator(".legend b")).to_have_text("61")
    click_button(page, "Add to dashboard")
    page.get_by_label("Title of the tile").fill("Added")
    click_button(page, "Add")
    page.get_by_role("link", name="Boilers").click()
    expect(page.locator(".tile")).to_have_count(5)
    expect_plot(get_tile(page, "Added"), re.compile("1 point from 61 to 61$"))


def test_a_reader_sees_only_its_tiles_and_an_old_value_is_stale(page, plant, open_console):
    plant.publish("0100:4F77", [format_time_ago(minutes=20)], [99])
    old_tile = {"type": "value", "title": "Old", "addresses": ["0100:4F77"], "thresholds": THRESHOLDS}
    slow_tile = {**old_tile, "title": "Slow", "stale_after": "1h"}
    plant.call("PUT", "/metric/dashboards/boilers", {**BOILERS, "tiles": [*BOILERS["tiles"], old_tile, slow_tile]})
    open_console(plant.with_claims({"groups": ["0100"], "flags": "S"}), "dashboards/boilers")
    expect(page.locator(".tile h2")).to_have_text(["Site A", "Trend", "Total", "Old", "Slow"])
    expect(page.get_by_text("Not shown: 1 tile")).to_be_visible()
    expect(get_tile(page, "Old")).to_have_text("Oldstale9920 min ago")
    expect(get_tile(page, "Slow").locator("b.red")).to_have_text("99")
    expect(page.get_by_role("button", name="Edit")).to_have_count(0)


def test_an_alerts_tile_never_looks_clear_to_a_key_that_cannot_see_every_rule(page, plant, open_console):
    viewer = plant.with_claims({"groups": ["0100"], "flags": "SW"})
    viewer.call("PUT", "/metric/rules/frozen", {"expr": "boiler_temp < 0"})
    plant.call("PUT", "/metric/rules/hot", {"expr": "boiler_temp > 0"})
    plant.call("PUT", "/metric/dashboards/wall", {"tiles": [{"type": "alerts"}]})
    open_console(viewer, "dashboards/wall")
    expect(get_tile(page, "Alerts").locator(".notice.warning")).to_have_text(
        "Alert status unknown. This key may not see 1 rule, whose alerts are missing."
    )


def test_a_wall_display_marks_an_outage_recovers_and_ends_with_its_key(page, own_server, open_console, browser_errors):
    browser_errors.allow(f"{OUTAGE_ERRORS}|status of 401")
    admin = create_boilers(own_server.open_default_domain())
    open_console(admin, "dashboards/boilers")
    click_button(page, "Wall link")
    expect(page.get_by_role("dialog").get_by_role("listitem")).to_have_text(["0100", "0200"])
    click_button(page, "Create link")
    link = page.get_by_label("Secret").input_value()
    click_button(page, "Done")
    click_button(page, "Sign out")
    [key] = [key for key in admin.call("GET", "/keys")["keys"] if not key["admin"]]
    assert [(claim["groups"], claim["flags"]) for claim in key["claims"]] == [(["0100", "0200"], "S")]

    page.goto(link)
    value = get_tile(page, "Site A").locator("b")
    expect(value).to_have_text("61")
    expect(page.get_by_role("navigation")).to_be_hidden()
    own_server.kill()
    expect(page.locator(".status.outage")).to_contain_text("Not updated since")
    expect(page.locator(".tile.is-stale")).to_have_count(4)
    own_server.start()
    admin = own_server.open_default_domain()
    write_lines(admin, "boiler,site=A temp=62")
    expect(value).to_have_text("62")
    expect(page.locator(".tile.is-stale")).to_have_count(0)

    admin.call("DELETE", f"/keys/{key['id']}")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_the_demos_dashboard_shows_data_in_every_tile(page, domain, open_console):
    run_cli(domain, "demo", "--history", "10m", "--for", "0s")
    open_console(domain, "dashboards/plant")
    data_tiles = page.locator(".tile:not(.alerts-tile)")
    expect(data_tiles.first).to_be_visible()
    expect(data_tiles.filter(has=page.locator("b"))).to_have_count(data_tiles.count())
    expect(page.get_by_role("alert")).to_have_count(0)

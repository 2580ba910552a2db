"""The Alerts page."""

import time

from playwright.sync_api import expect

from tests.web.helpers import click_button, write_lines


def write_temperatures(domain, get_temperature):
    """Write a point every 30 s for the last 50 minutes. `get_temperature` takes their index."""
    start = int(time.time()) - 3000
    lines = [f"boiler,site=A temp={get_temperature(index)} {start + 30 * index}" for index in range(100)]
    write_lines(domain, *lines)
    return start


def test_a_rule_is_previewed_against_the_past(page, domain, open_console):
    start = write_temperatures(domain, lambda index: 90 if 10 <= index < 30 or 50 <= index < 52 else 60)
    spike = [f"boiler,site=A temp={y} {(start + 2400) // 10 * 10 + offset}" for offset, y in [(3, 95), (4, 60)]]
    write_lines(domain, *spike, f"boiler,site=B temp=60 {start}")
    open_console(domain, "alerts")
    click_button(page, "New rule")
    page.get_by_role("combobox", name="Expression").fill("boiler_temp > 80")
    result = page.locator(".rule-preview .notice")
    page.get_by_label("1h", exact=True).check()
    expect(result).to_have_text("In the last 1h, checked every 10s, it would have fired 3 times, for 1 series.")

    page.get_by_label("For", exact=True).fill("5m")
    expect(result).to_be_empty()
    click_button(page, "Preview")
    expect(result).to_contain_text("fired 1 time,")
    expect(page.locator(".rule-preview .states")).to_have_text("firinginactivepending")

    page.get_by_label("Type").select_option("silence")
    page.get_by_role("combobox", name="Expression").fill("boiler_temp")
    page.get_by_label("Silent for").fill("10m")
    click_button(page, "Preview")
    expect(result).to_contain_text("fired 1 time,")
    expect(page.locator(".rule-preview .subplot:not(.tall) .name")).to_have_text("site=B")


def test_a_new_rule_fires_is_muted_resolves_and_shows_in_a_tile(page, domain, open_console, browser_errors):
    browser_errors.allow("status of 409")
    write_lines(domain, "boiler,site=A temp=60")
    domain.call("PUT", "/metric/dashboards/alerts", {"tiles": [{"type": "alerts"}]})
    open_console(domain, "alerts")
    click_button(page, "New rule")
    page.get_by_label("Name").fill("too-hot")
    page.get_by_role("combobox", name="Expression").fill("boiler_temp > 80")
    page.get_by_label("Every").fill("1s")
    page.get_by_label("Summary").fill("Boiler {{ $labels.site }} is too hot")
    click_button(page, "Save")
    expect(page.get_by_role("table", name="Rules")).to_contain_text("boiler_temp > 80")

    write_lines(domain, "boiler,site=A temp=91.5")
    active = page.get_by_role("region", name="Active alerts")
    expect(active.get_by_role("cell")).to_contain_text(["firing", "Boiler A is too hot", "site=A", "91.5"])
    click_button(active, "Mute too-hot")
    click_button(page, "Mute")
    expect(active).to_contain_text("firing muted")
    click_button(active, "Unmute too-hot")
    expect(active).not_to_contain_text("muted")

    click_button(page, "Edit too-hot")
    page.get_by_label("Summary").fill("Mine")
    domain.call("PUT", "/metric/rules/too-hot", {"summary": "Theirs"})
    click_button(page, "Save")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Someone else has changed this rule")

    page.goto(f"{domain.url}/me/metric/dashboards/alerts")
    expect(page.locator(".alert-list li")).to_contain_text("firingtoo-hotsite=A")
    page.get_by_role("link", name="Alerts").click()
    write_lines(domain, "boiler,site=A temp=60")
    expect(page.get_by_role("table", name="History").locator(".badge")).to_have_text(["resolved", "firing"])
    expect(page.get_by_text("Nothing is firing")).to_be_visible()
    click_button(page, "Delete too-hot")
    click_button(page, "Delete")
    expect(page.get_by_text("No rules yet")).to_be_visible()

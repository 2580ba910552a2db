"""The Groups, Discriminations, Keys and Audit pages."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from playwright.sync_api import expect

from metric_broker.model.times import DAY
from metric_broker.store.database.data_directory import DataDirectory
from tests.api.clocked_broker import ClockedBroker
from tests.forwarding.harness import remove_forwards, start_forward
from tests.support.server import Domain, Server, wait_until
from tests.web.helpers import click_button, hold_requests

DAYS = [f"2026-01-0{day}T00:00:00Z" for day in range(1, 6)]


def test_renaming_a_group_asks_nothing_and_keeping_less_asks_first(page, domain, open_console):
    domain.publish("000C:4F01", DAYS, range(5))
    domain.call("PUT", "/metric/groups/000C", {"retention_days": 400})
    open_console(domain, "groups")
    click_button(page, "Edit 000C")
    page.get_by_label("Name").fill("Boilers")
    page.keyboard.press("Enter")
    expect(page.get_by_role("row", name="Boilers")).to_contain_text("for 400 days, with no cap")
    expect(page.get_by_role("button", name="Edit 000C")).to_be_focused()

    page.keyboard.press("Enter")
    page.get_by_label("Retention in days").fill("7")
    page.get_by_label("Max points").fill("2")
    click_button(page, "Save")
    confirmation = page.get_by_role("dialog", name="Keep less?")
    expect(confirmation).to_contain_text("stored over 7 days ago")
    expect(confirmation.locator("b")).to_have_text("3 points")
    expect(confirmation).to_contain_text("000C Boilers: 3 of 5 points")
    page.keyboard.press("Enter")  # Cancel has the focus
    expect(confirmation).to_have_count(0)
    assert domain.call("GET", "/metric/groups/000C")["retention_days"] == 400

    click_button(page, "Save")
    click_button(page, "Keep less")
    expect(page.get_by_role("row", name="Boilers")).to_contain_text("for 7 days, at most 2 points")


async def store_old_points(data_directory, count):
    """Store points in the Domain `plant` as if 30 days ago, and return its key."""
    data_directory.mkdir(mode=0o700)
    with closing(DataDirectory(data_directory).open_database()) as database:
        plant = ClockedBroker(database)
        plant.now = time.time_ns() - 30 * DAY
        async with plant.run():
            await plant.publish(0x000C4F01, *range(count))
        return plant.key


def test_keeping_less_counts_the_points_that_are_too_old_as_well_as_those_over_the_cap(page, tmp_path, open_console):
    # Playwright's event loop occupies this thread.
    with ThreadPoolExecutor() as executor:
        key = executor.submit(asyncio.run, store_old_points(tmp_path / "data", 50)).result()
    with Server(tmp_path / "data") as server:
        domain = Domain(server, "plant", key)
        domain.publish("000C:4F01", DAYS, range(5))
        open_console(domain, "groups")
        click_button(page, "Edit 000C")
        page.get_by_label("Retention in days").fill("7")
        page.get_by_label("Max points").fill("45")
        click_button(page, "Save")
        expect(page.get_by_role("dialog", name="Keep less?").locator("b")).to_have_text("50 points")


def test_falling_back_on_shorter_defaults_asks_too(page, domain, open_console):
    domain.publish("000C:4F01", DAYS, range(5))
    domain.call("PUT", "/metric/groups/000D", {"retention_days": 400})
    open_console(domain, "groups")
    click_button(page, "Edit defaults")
    page.get_by_label("Retention in days").fill("30")
    click_button(page, "Save")
    expect(page.get_by_role("dialog", name="Keep less?").locator(".mono")).to_have_text(["000C"])
    click_button(page, "Keep less")
    expect(page.get_by_role("row", name="000C")).to_contain_text("for 30 days")

    click_button(page, "Edit 000D")
    page.get_by_label("Retention in days").clear()
    click_button(page, "Save")
    expect(page.get_by_role("dialog", name="Keep less?")).to_contain_text("stored over 30 days ago")


def test_a_purge_counts_first_and_takes_only_its_range(page, domain, open_console):
    domain.publish("000C:4F01", DAYS, range(5))
    domain.publish("000C:6F01", [1, 2], [1, 2])
    open_console(domain, "groups/000C")
    click_button(page, "Purge Group")
    page.get_by_label("Until").fill("yesterday")
    click_button(page, "Review")
    expect(page.get_by_role("alert")).to_contain_text('Until must be a time such as 2026-11-02 10:00, not "yesterday"')
    page.get_by_label("Until").fill("2026-01-03")
    click_button(page, "Review")
    expect(page.get_by_role("listitem")).to_have_text(["000C:4F01: 2 points"])
    assert len(domain.read_points("000C:4F01")) == 5
    click_button(page, "Delete 2 points")
    expect(page.get_by_text("Deleted 2 points of 000C.")).to_be_visible()
    assert [x for x, _ in domain.read_points("000C:4F01")] == DAYS[2:]

    click_button(page, "Purge 000C:6F01")
    click_button(page, "Review")
    click_button(page, "Delete 2 points")
    expect(page.get_by_text("Deleted 2 points of 000C:6F01.")).to_be_visible()
    assert (len(domain.read_points("000C:4F01")), domain.read_points("000C:6F01")) == (3, [])


def test_a_purge_never_deletes_more_than_it_announced(page, domain, open_console, browser_errors):
    browser_errors.allow("status of 409")
    domain.publish("000C:4F01", [*DAYS[:4], "2099-01-01T00:00:00Z"], range(5))
    open_console(domain, "groups/000C")
    click_button(page, "Purge Group")
    page.get_by_label("Until").fill("2027")
    click_button(page, "Review")
    expect(page.get_by_role("alert")).to_contain_text("is 2027 a year or a number?")

    page.get_by_label("Until").clear()
    click_button(page, "Review")
    expect(page.get_by_role("dialog", name="Delete 4 points?")).to_contain_text("Not included: 1 point dated after")
    domain.publish("000C:4F02", [f"2025-01-01T00:00:00.{index:03}Z" for index in range(500)], range(500))
    click_button(page, "Delete 4 points")
    expect(page.get_by_role("dialog", name="Delete 504 points?")).to_contain_text("nothing was deleted")
    assert len(domain.read_points("000C:4F01")) == 5

    domain.call("POST", "/metric/data", {"measurements": [{"address": "000C:3E01", "y": 1}]})
    click_button(page, "Delete 504 points")
    expect(page.get_by_text("Deleted 504 points of 000C.")).to_be_visible()
    assert [series["count"] for series in domain.call("GET", "/metric/series")["series"]] == [1, 1]


def test_a_pending_request_and_a_new_secret_cannot_be_dismissed(page, domain, open_console):
    domain.publish("000C:4F01", DAYS, range(5))
    open_console(domain, "groups/000C")
    purges = hold_requests(page, "**/purge")
    for name in ("Purge Group", "Review", "Delete 5 points"):
        click_button(page, name)
    expect(page.get_by_role("button", name="Cancel").last).to_be_disabled()
    for _ in range(3):
        page.keyboard.press("Escape")
    expect(page.get_by_role("dialog", name="Delete 5 points?")).to_be_visible()
    purges[0].continue_()
    expect(page.get_by_text("Deleted 5 points of 000C.")).to_be_visible()

    page.get_by_role("link", name="Keys").click()
    click_button(page, "New key")
    page.get_by_label("Name").fill("gateway")
    page.get_by_label("Groups").fill("000C")
    creations = hold_requests(page, "**/api/*/keys")
    click_button(page, "Create")
    expect(page.get_by_role("button", name="Cancel")).to_be_disabled()
    page.go_back()
    creations[0].continue_()
    expect(page.get_by_label("Secret")).to_be_visible()
    for _ in range(3):
        page.keyboard.press("Escape")
    page.go_forward()
    assert (
        Domain(domain.server, domain.name, page.get_by_label("Secret").input_value()).call("GET", "/me")["name"]
        == "gateway"
    )


def test_saving_a_discrimination_that_another_client_changed_is_a_conflict(page, domain, open_console, browser_errors):
    browser_errors.allow("status of 409")
    domain.call("PUT", "/metric/discriminations/pump", {"items": {"0": "OFF"}})
    open_console(domain, "discriminations")
    click_button(page, "Edit pump")
    page.get_by_label("Text").fill("STOPPED")
    domain.call("PUT", "/metric/discriminations/pump", {"items": {"0": "OFF", "1": "ON"}})
    click_button(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text('Someone else has changed "pump"')
    click_button(page, "Cancel")
    expect(page.locator(".chip")).to_have_text(["0 OFF", "1 ON"])


def test_a_discrimination_is_written_linked_and_then_protected(page, domain, open_console, browser_errors):
    browser_errors.allow("status of 409")
    open_console(domain, "discriminations")
    expect(page.get_by_text("No discriminations yet")).to_be_visible()
    click_button(page, "New discrimination")
    page.get_by_label("Name").fill("hot/cold")
    page.get_by_label("Text").fill("COLD")
    click_button(page, "Add item")
    page.get_by_label("Key", exact=True).last.fill("00")
    page.get_by_label("Text").last.fill("HOT")
    click_button(page, "Save")
    expect(page.get_by_role("alert")).to_have_text("The key 0 is given twice")
    page.get_by_label("Key", exact=True).last.fill(str(2**64 - 1))
    click_button(page, "Save")
    expect(page.locator(".chip")).to_have_text(["0 COLD", f"{2**64 - 1} HOT"])

    page.goto(f"{domain.url}/me/metric/groups/000C")
    page.get_by_label("Tag", exact=True).fill("4301")
    page.keyboard.press("Enter")
    page.get_by_label("Name").fill("valve")
    page.get_by_label("Interpolation").select_option("nearest")
    page.get_by_label("Discrimination").select_option("hot/cold")
    click_button(page, "Save")
    expect(page.get_by_role("dialog")).to_have_count(0)
    tag = domain.call("GET", "/metric/tags/000C:4301")
    assert (tag["name"], tag["interpolation"], tag["discrimination"]) == ("valve", "nearest", "hot/cold")

    page.get_by_role("link", name="Discriminations").click()
    click_button(page, "Delete hot/cold")
    click_button(page, "Delete")
    expect(page.get_by_role("alert")).to_contain_text("is linked to 000C:4301")


def test_a_key_is_created_with_its_claims_changed_and_revoked(page, domain, open_console):
    open_console(domain, "keys")
    click_button(page, "New key")
    page.get_by_label("Name").fill("gateway")
    page.get_by_label("Groups").fill("000c, 0064 - 00c7")
    click_button(page, "Add claim")
    page.get_by_label("Groups").last.fill("0100")
    page.get_by_label("Changes (W)").last.check()
    click_button(page, "Create")
    gateway = Domain(domain.server, domain.name, page.get_by_label("Secret").input_value())
    assert gateway.call("GET", "/me")["claims"] == [
        {"groups": ["000C", ["0064", "00C7"]], "flags": "PS", "audit_flags": ""},
        {"groups": ["0100"], "flags": "S", "audit_flags": "W"},
    ]
    click_button(page, "Done")

    click_button(page, "Edit gateway")
    click_button(page, "Remove claim")
    page.get_by_label("Expires").fill("2100-01-31")
    click_button(page, "Save")
    expect(page.get_by_role("row", name="gateway")).to_contain_text("2100-01-31 00:00:00")
    assert len(gateway.call("GET", "/me")["claims"]) == 1

    click_button(page, "Revoke gateway")
    click_button(page, "Revoke")
    expect(page.get_by_role("row", name="gateway")).to_have_count(0)
    assert gateway.http.get("/me").status_code == 401


def test_an_admin_sees_the_forwards_on_the_groups_page(page, server, domain, open_console):
    start_forward(domain, server.create_domain(f"centre-of-{domain.name}"))
    try:
        open_console(domain, "groups")
        cells = page.get_by_role("table", name="Forwards").get_by_role("cell")
        expect(cells).to_contain_text(["centre", server.url, " s", "ok"])
    finally:
        remove_forwards(domain)


def test_the_audit_log_is_paged_and_filtered(page, domain, open_console):
    domain.call("POST", "/metric/data", {"measurements": [{"address": "000C:3E01", "y": 1}] * 120})
    outsider = domain.with_claims({"groups": ["000C"], "flags": "P"}, name="outsider")
    outsider.http.post("/metric/data", json={"measurements": [{"address": "000D:3E01", "y": 1}]})
    wait_until(lambda: domain.call("GET", "/metric/audit", groups="000D")["entries"])
    open_console(domain, "audit")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(100)
    click_button(page, "Show older")
    expect(rows).to_have_count(len(domain.call("GET", "/metric/audit")["entries"]))

    page.get_by_label("Groups").fill("000D")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    expect(rows.get_by_role("cell")).to_contain_text(["pub forbidden", "000D:3E01", "outsider"])


def test_the_audit_log_shows_what_changed_and_filters_by_op_outcome_and_key(page, domain, open_console):
    domain.publish("000C:4F01", DAYS, range(5))
    domain.call("PUT", "/metric/groups/000C", {"name": "Old"})
    domain.call("PUT", "/metric/groups/000C", {"name": "New"})
    domain.call("POST", "/metric/purge", {"target": "000C", "until": DAYS[2]})
    reader = domain.with_claims({"groups": ["000C"], "flags": "S"}, name="former reader")
    assert reader.http.post("/metric/purge", json={"target": "000C"}).status_code == 403
    domain.call("DELETE", f"/keys/{reader.call('GET', '/me')['id']}")
    wait_until(lambda: len(domain.call("GET", "/metric/audit", op="key")["entries"]) >= 2)

    open_console(domain, "audit")
    rows = page.locator("tbody tr")
    expect(rows.filter(has_text="settings ok").first).to_contain_text("name: Old → New")
    expect(rows.filter(has_text="key ok").first).to_contain_text("former reader")
    page.get_by_label("Op", exact=True).select_option("purge")
    expect(rows).to_contain_text(["purge forbidden", "deleted 2 points until 2026-01-03 00:00:00"])
    page.get_by_label("Outcome").select_option("ok")
    expect(rows).to_have_count(1)
    page.get_by_label("Op", exact=True).select_option("")
    page.get_by_label("Outcome").select_option("error")
    expect(rows).to_have_count(1)
    rows.get_by_role("link", name="former reader").click()
    page.get_by_label("Outcome").select_option("")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("purge forbidden")

"""The Live page."""

import re
import signal

import pytest
from playwright.sync_api import expect

from tests.web.helpers import OUTAGE_ERRORS, click_button, expect_plot, format_time_ago, write_lines


def publish(domain, address, y):
    domain.call("POST", "/metric/data", {"measurements": [{"address": address, "y": y}]})


def submit_point(page, address, y):
    page.get_by_label("Address").fill(address)
    page.get_by_label("y", exact=True).fill(y)
    page.keyboard.press("Enter")


@pytest.mark.parametrize(("encoding", "on_the_wire"), [("Bytes", "FF FF FF FF FF FF FF FF"), ("JSON", '"op":"meas"')])
def test_a_point_from_the_form_is_stored_exactly_and_comes_back(page, domain, open_console, encoding, on_the_wire):
    open_console(domain, "live?sub=000C")
    page.get_by_label(encoding).click()
    expect(page.get_by_label(encoding)).to_be_focused()
    expect(page.get_by_text("Connected")).to_be_visible()
    submit_point(page, "000c:3701", str(2**64 - 1))

    expect(page.get_by_text(f"Stored {2**64 - 1} at")).to_be_visible()
    assert [y for _, y in domain.read_points("000C:3701")] == [str(2**64 - 1)]
    expect(page.get_by_role("row", name="000C:3701")).to_contain_text(re.compile(f"{2**64 - 1:,} *(now|\\d+ s ago)"))
    expect(page.get_by_role("region", name="Frames")).to_contain_text(on_the_wire)
    expect_plot(page, f"000C:3701: 1 point from {2**64 - 1} to {2**64 - 1}")


def test_errors_are_shown_in_the_brokers_words(page, domain, open_console):
    open_console(domain.with_claims({"groups": ["000C"], "flags": "PS"}), "live?encoding=json&sub=000D")
    expect(page.get_by_role("alert")).to_contain_text("Missing S claim on Group 000D")
    submit_point(page, "000E:3E01", "1")
    expect(page.get_by_text("Missing P claim on Group 000E", exact=True)).to_be_visible()
    submit_point(page, "000C:3E01", "1,5")
    expect(page.get_by_text('y must be a number such as 23.5, not "1,5"')).to_be_visible()


def test_a_new_group_appears_by_itself_with_names_and_states(page, domain, open_console):
    open_console(domain)
    expect(page.get_by_text("metric-broker demo")).to_be_visible()
    domain.call("PUT", "/metric/discriminations/pump", {"items": {"1": "RUNNING", "2": "FAULT"}})
    domain.call("PUT", "/metric/tags/000C:3001", {"name": "feed pump", "discrimination": "pump"})
    publish(domain, "000C:3001", 1)
    expect(page.get_by_role("row", name="feed pump")).to_contain_text("RUNNING")
    publish(domain, "000C:3001", 2)
    expect(page.get_by_role("row", name="feed pump")).to_contain_text("FAULT")
    expect(page.locator(".legend b")).to_have_text("FAULT")

    page.get_by_label("Chart 000C:3001").uncheck()
    expect(page.get_by_text("Nothing is charted")).to_be_visible()


def test_it_resumes_after_a_crash_with_what_it_missed(page, own_server, open_console, browser_errors):
    browser_errors.allow(OUTAGE_ERRORS)
    domain = own_server.open_default_domain()
    publish(domain, "000C:3E01", 11.5)
    open_console(domain)
    expect(page.get_by_role("row", name="000C:3E01")).to_contain_text("11.5")

    own_server.kill()
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    own_server.start()
    publish(own_server.open_default_domain(), "000C:3E01", 22.5)
    expect(page.get_by_text("Connected")).to_be_visible()
    expect(page.get_by_role("row", name="000C:3E01")).to_contain_text("22.5")
    expect(page.locator(".legend b")).to_have_text("22.5")


def test_a_burst_is_thinned_for_the_chart_and_keeps_its_spike(page, domain, open_console):
    publish(domain, "000C:3E01", 0)
    open_console(domain)
    expect(page.locator(".legend b")).to_have_text("0")
    for ys in ([1] * 1000, [1] * 500 + [900] + [1] * 499, [1] * 999 + [2]):
        domain.call("POST", "/metric/data", {"measurements": [{"address": "000C:3E01", "y": y} for y in ys]})
    expect(page.locator(".legend b")).to_have_text("2")
    expect_plot(page, re.compile(r"000C:3E01: [1-4]?\d points from 0 to 900"))


def test_purged_and_corrected_points_disappear(page, domain, open_console):
    times = [format_time_ago(seconds=seconds) for seconds in (60, 59, 30)]
    domain.publish("000C:4F01", times, [1, 900, 3])
    domain.publish("000C:6F01", [5], [7])
    open_console(domain)
    expect_plot(page, "000C:4F01: 3 points from 1 to 900")
    domain.publish("000C:6F01", [1], [8])
    expect(page.get_by_role("row", name="000C:6F01").get_by_role("button")).to_have_text("8")

    domain.publish("000C:4F01", times[1:2], [2])
    domain.call("POST", "/metric/purge", {"target": "000C:4F01", "from": times[2]})
    domain.call("POST", "/metric/purge", {"target": "000C:6F01", "until": 2})
    expect_plot(page, "000C:4F01: 2 points from 1 to 2")
    expect(page.locator(".latest button")).to_have_text(["2", "7"])
    domain.call("POST", "/metric/purge", {"target": "000C"})
    expect(page.get_by_text("Nothing has been published here yet")).to_be_visible()


def test_a_point_from_a_wrong_clock_does_not_pin_the_value(page, domain, open_console):
    open_console(domain, "live?sub=000C")
    expect(page.get_by_text("Nothing has been published here yet")).to_be_visible()
    domain.publish("000C:4F01", ["2099-01-01T00:00:00Z"], [1])
    expect(page.locator(".latest button.stale")).to_have_text("1")
    domain.publish("000C:4F01", [format_time_ago(seconds=1), "2099-01-02T00:00:00Z"], [2.123456789, 3])
    expect(page.locator(".latest button:not(.stale)")).to_have_text("2.12346")
    page.locator(".latest button").click()
    expect(page.locator(".latest button")).to_have_text("2.123456789")


def test_a_selector_subscribes_to_its_series_alone(page, domain, open_console):
    write_lines(domain, "boiler,site=A temp=61", "boiler,site=B temp=72")
    open_console(domain)
    page.get_by_label("Subscribe to").fill('boiler_temp{site="B"}')
    page.keyboard.press("Enter")
    expect(page.locator(".latest button")).to_have_text(["72"])


def test_a_pause_holds_the_values_while_their_age_grows(page, domain, open_console):
    page.clock.install()
    publish(domain, "000C:3E01", 1)
    open_console(domain)
    row = page.get_by_role("row", name="000C:3E01")
    expect(row.locator("button:not(.stale)")).to_have_text("1")
    click_button(page, "Pause")
    publish(domain, "000C:3E01", 2)
    page.clock.fast_forward("03:00")
    expect(row).to_contain_text("3 min ago")
    expect(row.locator("button.stale")).to_have_text("1")
    click_button(page, "Pause")
    expect(row.locator("button")).to_have_text("2")


def test_an_outage_shows_nothing_as_fresh_and_changes_made_during_it_take_effect(
    page, own_server, open_console, browser_errors
):
    browser_errors.allow(OUTAGE_ERRORS)
    domain = own_server.open_default_domain()
    domain.publish("000C:4001", [format_time_ago(seconds=20)], [1])
    domain.publish("000C:4F01", [format_time_ago(minutes=40), format_time_ago(seconds=20)], [5, 6])
    page.clock.install()
    open_console(domain)
    expect_plot(page, "000C:4F01: 1 point from 6 to 6")
    page.get_by_label("1m", exact=True).check()

    own_server.kill()
    expect(page.locator(".status")).to_contain_text("ReconnectingNot updated since")
    expect(page.locator(".latest button.stale")).to_have_count(2)
    page.clock.fast_forward(15_000)
    band, label = page.locator(".bands"), page.locator(".bands span")
    page.wait_for_function("() => parseFloat(document.querySelector('.bands span').style.left) < 45")
    band_end = label.bounding_box()["x"] + label.bounding_box()["width"]
    assert band_end < band.bounding_box()["x"] + band.bounding_box()["width"] * 0.8

    page.get_by_label("1h", exact=True).check()
    page.get_by_label("JSON").check()
    expect_plot(page, re.compile("from [56] to 6"))
    expect(page.get_by_text("Nothing has been published here yet")).to_be_hidden()
    own_server.start()
    expect(page.locator(".status .badge")).to_have_text("Connected")
    expect_plot(page, "000C:4F01: 2 points from 5 to 6")
    expect(page.get_by_role("region", name="Frames")).to_contain_text('"op":"meas"')
    expect(page.locator(".latest button.stale")).to_have_count(0)


def test_a_replayed_float_x_value_has_no_age(page, domain, open_console):
    sockets = []
    page.route_web_socket(re.compile("/connect/"), lambda socket: sockets.append((socket, socket.connect_to_server())))
    open_console(domain, "live?sub=000C")
    expect(page.get_by_role("region", name="Frames")).to_contain_text("01 00 23")  # replay_done
    sockets[0][0].close(code=4000)
    # Playwright handles the next connection only when it is called again, which is after this request.
    domain.publish("000C:6F01", [1], [8])
    expect(page.get_by_role("row", name="000C:6F01")).to_contain_text("unknown")
    domain.publish("000C:6F01", [2], [9])
    expect(page.get_by_role("row", name="000C:6F01")).to_contain_text(re.compile(r"9 *(now|\d+ s ago)"))


def test_a_pub_to_a_hung_broker_may_be_stored(page, own_server, open_console, browser_errors):
    browser_errors.allow(OUTAGE_ERRORS)
    page.clock.install()
    open_console(own_server.open_default_domain())
    expect(page.locator(".status .badge")).to_have_text("Connected")
    own_server.process.send_signal(signal.SIGSTOP)
    submit_point(page, "000C:3E01", "1")
    page.clock.run_for(16_000)
    expect(page.locator(".publisher .notice")).to_contain_text("may or may not be stored")
    expect(page.locator(".status .badge")).to_have_text("No response")
    own_server.process.send_signal(signal.SIGCONT)
    expect(page.locator(".publisher .notice")).to_contain_text("Stored 1 at")

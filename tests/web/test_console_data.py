"""The Data page."""

import csv
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.web.helpers import OUTAGE_ERRORS, click_button, expect_plot, expect_rows, format_time_ago, get_view

HOURS = [f"2026-01-01T0{hour}:00:00Z" for hour in range(4)]
RANGE = "from=2026-01-01T00:00:00Z&until=2026-01-01T04:00:00Z"


GET_WIDTHS = "spans => spans.map((span) => span.style.width)"
COUNT_OPAQUE_PIXELS = """canvas => canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data
    .filter((value, index) => index % 4 === 3 && value === 255).length"""


@pytest.fixture
def plant(domain):
    domain.call("PUT", "/metric/discriminations/pump", {"items": {"0": "OFF", "1": "RUNNING"}})
    domain.call("PUT", "/metric/tags/000C:4001", {"name": "pump", "discrimination": "pump"})
    domain.call("PUT", "/metric/tags/000C:4E01", {"name": "boiler", "unit": "°C"})
    domain.call("PUT", "/metric/tags/000D:4E01", {"name": "outside", "unit": "°C"})
    domain.publish("000C:4001", HOURS, [0, 1, 1, 0])
    domain.publish("000C:4E01", HOURS, [10, 20, 30, 40])
    domain.publish("000D:4E01", HOURS[:2], [0.1, 0.2])
    domain.publish("000E:6F01", [0, 0.5, 2], [4.5, 4.25, 0])
    return domain


def test_series_are_found_and_charted_by_unit_with_states_as_bands(page, plant, open_console):
    open_console(plant, f"data?series=000C:4001&{RANGE}")
    expect(page.locator(".bands span")).to_have_text(["OFF", "RUNNING", "OFF"])
    listed = page.locator(".picker label")
    page.get_by_label("Find series").fill("BOIL")
    expect(listed).to_have_text(["boiler°C"])
    listed.check()
    page.get_by_label("Find series").fill("000d:4e")
    expect(listed).to_have_text(["outside°C"])
    listed.check()

    expect(page.locator(".subplot.tall .legend")).to_have_text(["boiler40 °Coutside0.2 °C"])
    area = page.locator(".chart-area")
    area.hover(position={"x": area.bounding_box()["width"] * 0.27, "y": 100})
    expect(page.locator(".tooltip header")).to_have_text("2026-01-01 01:00:00")
    expect(page.locator(".tooltip b")).to_have_text(["RUNNING", "20 °C", "0.2 °C"])
    assert get_view(page)["series"] == "000C:4001,000C:4E01,000D:4E01"


def test_each_kind_of_query_gives_its_values_and_survives_a_reload(page, plant, open_console):
    open_console(plant, f"data?series=000C:4E01,000C:4001&{RANGE}&show=table&points=3")
    page.get_by_label("Raw").check()
    states = ["OFF", "RUNNING", "RUNNING", "OFF"]
    expect_rows(page, *[(f"2026-01-01 0{hour}:00:00", str(10 * hour + 10), states[hour]) for hour in range(4)])

    page.get_by_role("radio", name="At", exact=True).check()
    page.get_by_role("textbox", name="At").fill("2026-01-01 01:30, 2026-01-01 0:15")
    page.keyboard.press("Enter")
    expect_rows(page, ("2026-01-01 00:15:00", "12.5", "OFF"), ("2026-01-01 01:30:00", "25", "RUNNING"))

    page.get_by_label("Until").fill("2026-01-01 03:00")
    page.keyboard.press("Enter")
    page.get_by_label("Resample").check()
    expect_rows(
        page,
        ("2026-01-01 00:00:00", "10", "OFF"),
        ("2026-01-01 01:30:00", "25", "RUNNING"),
        ("2026-01-01 03:00:00", "40", "OFF"),
    )

    page.get_by_label("Aggregate").check()
    page.get_by_label("Every").fill("2h")
    page.get_by_label("durations").check()
    page.reload()
    headings = ["Time", "boiler · mean (°C)", "pump · OFF (s)", "pump · RUNNING (s)"]
    expect(page.locator(".values th")).to_have_text(headings)
    expect_rows(page, ("2026-01-01 00:00:00", "15", "3600", "3600"), ("2026-01-01 02:00:00", "30", "0", "3600"))


def test_a_rejected_query_shows_the_brokers_message_and_no_stale_chart(page, plant, open_console, browser_errors):
    browser_errors.allow("status of 422")
    open_console(plant, "data?series=000C:4E01&kind=aggregate")
    expect(page.locator(".chart")).to_be_visible()
    page.get_by_label("Every").fill("fortnight")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("fortnight")
    expect(page.locator(".chart")).to_have_count(0)

    downloads = []
    page.on("download", lambda download: downloads.append(download))
    click_button(page, "Download CSV")
    expect(page.get_by_text(re.compile("nothing to download, as the query failed: .*fortnight"))).to_be_visible()
    assert downloads == []


def test_the_download_is_one_csv_file_of_exactly_the_chosen_series(page, plant, open_console):
    open_console(plant, "data?series=000C:4001,000D:4E01")
    expect(page.locator(".chart")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [(row["x"], row["name"]) for row in rows] == [
        *[(x, "pump") for x in HOURS],
        *[(x, "outside") for x in HOURS[:2]],
    ]


def test_a_float_x_is_drawn_as_a_curve_on_an_axis_of_its_own(page, plant, open_console):
    open_console(plant, f"data?series=000C:4E01&{RANGE}")
    expect(page.locator(".legend")).to_contain_text("boiler")
    page.get_by_label("000E:6F01").check()
    expect(page.locator(".x-axis")).to_contain_text("1.5")
    expect_plot(page, "000E:6F01: 3 points from 0 to 4.5")
    assert get_view(page) == {"series": "000E:6F01", "tz": "UTC"}


def test_zooming_goes_from_years_down_to_points_a_nanosecond_apart(page, domain, open_console):
    burst = [f"2025-01-01T00:00:00.00000000{n}Z" for n in range(1, 6)]
    domain.publish("000C:4F01", ["2020-01-01T00:00:00Z", *burst, "2030-01-01T00:00:00Z"], [0, 1, 2, 9, 4, 5, 0])
    open_console(domain, "data")
    expect(page.locator(".x-axis")).to_contain_text("2024")
    expect_plot(page, re.compile("from 0 to 9$"))

    box = page.locator(".chart-area").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.45, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.55, box["y"] + 100)
    page.mouse.up()
    expect(page.locator(".x-axis")).to_contain_text("Jan 2025")
    page.go_back()
    expect(page.locator(".x-axis")).to_contain_text("2028")

    page.get_by_role("textbox", name="From").fill("2024-12-31 23:59:59.999999964")
    page.get_by_label("Until").fill("2025-01-01 00:00:00.000000045")
    page.keyboard.press("Enter")
    expect(page.locator(".x-axis")).to_contain_text(":00.00000002")
    page.locator(".chart").press("+")
    page.locator(".chart").press("+")
    expect(page.get_by_label("Until")).to_have_value("2025-01-01 00:00:00.000000009")
    expect(page.locator(".x-axis")).to_contain_text(":00.000000003")
    expect_plot(page, "000C:4F01: 5 points from 1 to 9")


def test_an_empty_range_offers_all_that_is_stored(page, plant, open_console):
    open_console(plant, "data?series=000C:4E01&from=2026-02-01T00:00:00Z&until=2026-03-01T00:00:00Z")
    page.get_by_role("button", name="Show all that is stored").click()
    expect_plot(page, "boiler: 4 points from 10 to 40")


def test_raw_continues_where_it_stopped(page, domain, open_console):
    seconds = np.datetime64("2026-01-01T00:00:00") + np.arange(10_002)
    domain.publish("000C:4F01", [f"{second}Z" for second in seconds], range(10_002))
    open_console(domain, "data?kind=raw&show=table")
    expect(page.get_by_text("Rows 1 to 200 of 10,000")).to_be_visible()
    page.get_by_role("button", name="Continue from there").click()
    expect_rows(page, ("2026-01-01 02:46:40", "10000"), ("2026-01-01 02:46:41", "10001"))


def test_extreme_values_and_lone_points_are_drawn(page, domain, open_console):
    domain.publish("000C:4F01", ["1970-01-01T00:00:00Z", "2262-04-11T23:47:16Z"], [-1.7e308, 1.7e308])
    domain.publish("000C:4B01", HOURS[:1], [str(-(2**63))])
    domain.publish("000C:6E01", [3e38], [1e-40])
    domain.publish("000C:4701", HOURS[:3], [str(10**12 + rise) for rise in (0, 1, 3)])
    for address, description in {
        "000C:4F01": "2 points from -1.7e+308 to 1.7e+308",
        "000C:4B01": f"1 point from {-(2**63)} to {-(2**63)}",
        "000C:6E01": "1 point from 1e-40 to 1e-40",
        "000C:4701": f"3 points from {10**12} to {10**12 + 3}",
    }.items():
        open_console(domain, f"data?series={address}")
        expect_plot(page, f"{address}: {description}")
        assert page.locator(".line-plot canvas").evaluate(COUNT_OPAQUE_PIXELS) > 5, address
        assert page.locator(".y-axis span").count() >= 2, address
    expect(page.locator(".y-axis")).to_contain_text(re.compile(rf"\+1.*\+3above {10**12}"))


@pytest.mark.parametrize("context_options", [{"timezone_id": "America/New_York"}])
def test_local_times_are_never_ambiguous(page, domain, open_console):
    domain.publish("000C:4F01", ["2026-11-01T05:30:00Z", "2026-11-01T06:30:00Z"], [1, 2])
    open_console(domain, "data?kind=raw&show=table")
    expect_rows(page, ("2026-11-01 01:30:00 -04:00", "1"), ("2026-11-01 01:30:00 -05:00", "2"))

    page.get_by_role("textbox", name="From").fill("2026-11-01 01:15")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("occurs twice in America/New_York")
    page.get_by_role("textbox", name="From").fill("2026-11-01 01:15 -05:00")
    page.keyboard.press("Enter")
    page.get_by_label("Time zone").select_option("UTC")
    expect_rows(page, ("2026-11-01 06:30:00", "2"))


def publish_hourly_ones(domain, start, hour_count):
    hours = np.datetime64(start) + np.arange(hour_count) * np.timedelta64(1, "h")
    domain.publish("000C:4F01", [f"{hour}Z" for hour in hours], [1] * hour_count)


@pytest.mark.parametrize("context_options", [{"timezone_id": "Asia/Tokyo"}])
def test_daily_buckets_are_calendar_days_of_the_zone_in_the_url_also_after_moving(page, domain, open_console):
    publish_hourly_ones(domain, "2026-03-20T00:00:00", 24 * 20)
    open_console(domain, "data?kind=aggregate&every=1d&functions=count&show=table")
    expect(page.locator(".values td").first).to_have_text("2026-03-20 00:00:00")
    assert get_view(page)["tz"] == "Asia/Tokyo"

    page.get_by_label("Time zone").focus()
    page.get_by_label("Time zone").select_option("Europe/Berlin")
    expect(page.get_by_role("textbox", name="From")).to_have_value("2026-03-19 00:00:00")
    page.get_by_role("textbox", name="From").fill("2026-03-28")
    page.get_by_label("Until").fill("2026-03-31")
    click_button(page, "Apply")
    days = [("2026-03-28 00:00:00", "24"), ("2026-03-29 00:00:00", "23"), ("2026-03-30 00:00:00", "24")]
    expect_rows(page, *days)

    page.evaluate("localStorage.removeItem('metric-broker.time-zone')")  # as on another person's device
    page.reload()
    expect(page.get_by_label("Time zone")).to_have_value("Europe/Berlin")
    expect_rows(page, *days)
    click_button(page, "Later")
    expect_rows(page, *days[1:], ("2026-03-31 00:00:00", "24"), ("2026-04-01 00:00:00", "24"))
    click_button(page, "Zoom in")
    expect_rows(page, days[2], ("2026-03-31 00:00:00", "24"))


def test_buckets_of_a_relative_range_start_on_round_local_times(page, domain, open_console):
    domain.publish("000C:4F01", [format_time_ago(hours=1)], [1])
    open_console(domain, "data?kind=aggregate&show=table&last=30d&tz=Asia/Kathmandu&functions=count")
    first_bucket = page.locator(".values td").first
    for every, pattern in {
        "8h": " (00|08|16):00:00$",
        "1mo": "-01 00:00:00$",
        "15m": ":(00|15|30|45):00$",
        "1w": " 00:00:00$",
    }.items():
        page.get_by_label("Every").fill(every)
        with page.expect_response("**/query/aggregate"):
            page.keyboard.press("Enter")
        expect(page.locator(".result")).not_to_have_attribute("aria-busy", "true")
        expect(first_bucket).to_have_text(re.compile(pattern))
    assert np.is_busday(first_bucket.inner_text()[:10], weekmask="Mon")


@pytest.mark.parametrize("context_options", [{"has_touch": True}])
def test_a_touch_shows_all_digits_and_the_own_time_of_each_other_point(page, domain, open_console):
    domain.publish("000C:4F01", HOURS, [1, 69.98123456789, 3, 4])
    domain.publish("000C:4F02", ["2026-01-01T00:10:00Z", "2026-01-01T03:30:00Z"], [60.08, 5])
    open_console(domain, f"data?series=000C:4F01,000C:4F02&{RANGE}")
    area = page.locator(".chart-area")
    area.tap(position={"x": area.bounding_box()["width"] * 0.26, "y": 100})
    expect(page.locator(".tooltip > *")).to_have_text(
        ["2026-01-01 01:00:00", "000C:4F0169.98123456789", "000C:4F0260.08at 2026-01-01 00:10:00"]
    )


def test_a_live_range_recovers_from_an_empty_result_and_a_failed_refresh_and_keeps_typing(
    page, domain, open_console, browser_errors
):
    browser_errors.allow(OUTAGE_ERRORS)
    domain.publish("000C:4F01", [format_time_ago(hours=5)], [1])
    page.clock.install()
    open_console(domain, "data?series=000C:4F01&last=1h&kind=raw")
    expect(page.get_by_text("No values in this range")).to_be_visible()
    page.get_by_role("textbox", name="From").fill("2026-01-0")
    page.get_by_label("Find series").focus()

    domain.publish("000C:4F01", [format_time_ago(minutes=5)], [2])
    page.clock.run_for(5000)
    expect_plot(page, "000C:4F01: 1 point from 2 to 2")
    page.route("**/query/raw", lambda route: route.abort(), times=1)
    page.clock.run_for(5000)
    expect(page.get_by_role("alert")).to_contain_text("No response from the broker")
    domain.publish("000C:4F01", [format_time_ago(minutes=4)], [3])
    page.clock.run_for(5000)
    expect_plot(page, "000C:4F01: 2 points from 2 to 3")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_role("textbox", name="From")).to_have_value("2026-01-0")


def test_the_range_survives_a_swap_and_the_form_agrees_with_the_table(page, plant, open_console):
    open_console(plant, f"data?series=000D:4E01&{RANGE}&kind=aggregate&every=4h&show=table")
    page.get_by_role("checkbox", name="outside").uncheck()
    expect(page.get_by_text("Choose a series")).to_be_visible()
    page.get_by_role("checkbox", name="boiler").check()
    expect_rows(page, ("2026-01-01 00:00:00", "25"))

    page.get_by_label("Every").fill("2h")
    click_button(page, "Apply")
    expect_rows(page, ("2026-01-01 00:00:00", "15"), ("2026-01-01 02:00:00", "35"))
    page.get_by_label("Until").fill("2026-01-01 02:00")
    page.get_by_label("Percentiles").fill("25, 100")
    click_button(page, "Run")
    expect_rows(page, ("2026-01-01 00:00:00", "15", "12.5", "20"))


def test_what_cannot_be_shown_gets_a_notice_and_the_rest_shows(page, plant, open_console):
    reader = plant.with_claims({"groups": ["000C"], "flags": "S"})
    series = "000D:4E01,000C:4E01,000C:4001,000C:4F77,nonsense"
    open_console(
        reader, f"data?series={series}&{RANGE}&kind=aggregate&every=4h&show=table&interpolation=linear&tz=Mars"
    )
    expect_rows(page, ("2026-01-01 00:00:00", "25"))
    expect(page.locator(".banner")).to_contain_text('"Mars" is unknown, so times are in UTC')
    expect(page.locator(".query-card .notice p")).to_have_text(
        [
            "NONSENSE: not shown, as that is not a valid address.",
            "000D:4E01: not shown, as this key may not read that Group.",
            "000C:4F77: not shown, as there are no points.",
            "pump has states, so it uses previous and not linear.",
            "pump has no mean: its values are states, so try durations or last.",
        ]
    )


def test_a_gap_longer_than_the_tags_max_gap_is_not_drawn_as_a_state(page, plant, open_console):
    plant.call("PUT", "/metric/tags/000C:4001", {"max_gap": "30m"})
    open_console(plant, f"data?series=000C:4001&{RANGE}")
    expect(page.locator(".bands span")).to_have_text(["OFF", "RUNNING", "RUNNING", "OFF"])
    assert {round(float(width[:-1])) for width in page.locator(".bands span").evaluate_all(GET_WIDTHS)} <= {12, 13}

"""Labels, search and PromQL on the Data page."""

import csv

import pytest
from playwright.sync_api import expect

from tests.web.helpers import click_button, expect_plot, expect_rows, write_lines

START = 1767225600  # 2026-01-01T00:00:00Z
RANGE = "from=2026-01-01T00:00:00Z&until=2026-01-01T00:02:00Z"


@pytest.fixture
def fleet(domain):
    lines = [
        f"boiler,line={line},site={site} temp={temperature + minute} {START + 60 * minute}"
        for site, line, temperature in [("A", 1, 60), ("A", 2, 70), ('B\\ "east"', 1, 80)]
        for minute in range(2)
    ]
    write_lines(domain, *lines, f"pump,site=A speed=5 {START}")
    return domain


def test_series_are_found_by_words_by_label_and_by_selector(page, fleet, open_console):
    open_console(fleet, "data?series=")
    listed = page.locator(".picker-list label")
    page.get_by_label("Find series").fill("TEMP line=1")
    expect(listed).to_have_count(2)

    click_button(page, "Filter by label")
    page.get_by_label("Label", exact=True).select_option("site")
    expect(page.get_by_role("group", name="Label values").get_by_role("button")).to_have_text(["A", 'B "east"'])
    click_button(page, 'B "east"')
    expect(listed).to_have_text(['boiler,line=1,site=B "east" temp'])
    click_button(page, 'Remove site = B "east"')

    page.get_by_label("Find series").fill('boiler_temp{site="A"}')
    expect(listed).to_have_text(["boiler,line=1,site=A temp", "boiler,line=2,site=A temp"])
    click_button(page, "Chart the listed series")
    expect(page.locator(".legend b")).to_have_text(["61", "71"])


def test_a_long_name_shows_its_end(page, domain, open_console):
    write_lines(domain, f"machine,hall=north-east-assembly,manufacturer=some-long-name,serial=0042 temp=1 {START}")
    open_console(domain, "data")
    name = page.locator(".picker-list .name")
    clip, text = name.bounding_box(), name.locator("bdi").bounding_box()
    assert text["x"] < clip["x"]
    assert text["x"] + text["width"] == pytest.approx(clip["x"] + clip["width"], abs=1)


def test_an_expression_is_completed_charted_and_downloaded(page, fleet, open_console):
    open_console(fleet, f"data?kind=expr&{RANGE}&step=1m")
    expression, options = page.get_by_label("Expression"), page.get_by_role("listbox").get_by_role("option")
    expression.press_sequentially("avg(boi")
    expect(options).to_have_text(["boiler_tempmetric"])
    options.click()
    expression.press_sequentially("{si")
    expect(options).to_have_text(["sitelabel"])
    expression.press("ArrowDown")
    expression.press("Enter")
    expect(options).to_have_text(["Avalue", 'B "east"value'])
    options.first.click()
    expression.press_sequentially("})")
    expect(expression).to_have_value('avg(boiler_temp{site="A"})')
    expression.press("Enter")
    expect_plot(page, "value: 2 points from 65 to 66")

    page.get_by_label("Table").check()
    expect_rows(page, ("2026-01-01 00:00:00", "65"), ("2026-01-01 00:01:00", "66"))
    with page.expect_download() as download:
        click_button(page, "Download CSV")
    assert [float(row["y"]) for row in csv.DictReader(download.value.path().read_text().splitlines())] == [65, 66]


def test_a_tags_labels_are_edited_and_a_concurrent_change_is_a_conflict(page, fleet, open_console, browser_errors):
    browser_errors.allow("status of 409")
    open_console(fleet, "groups/0100")
    click_button(page, "Edit 0100:4F00")
    page.get_by_label("Label value").last.fill("C")
    page.get_by_label("Max gap").fill("10m")
    click_button(page, "Save")
    expect(page.get_by_text('boiler_temp{line="1", site="C"}')).to_be_visible()
    assert fleet.call("GET", "/metric/tags/0100:4F00")["max_gap"] == "10m"

    click_button(page, "Edit 0100:4F00")
    page.get_by_label("Label value").last.fill("D")
    fleet.call("PUT", "/metric/tags/0100:4F00", {"labels": {"owner": "Ann"}})
    click_button(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("Someone else has changed 0100:4F00")

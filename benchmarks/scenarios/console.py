"""The console in Chromium, which runs on the load's core."""

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import httpx
import numpy as np
from playwright.sync_api import Page, expect, sync_playwright

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import measure_ack_delays
from benchmarks.points import FIRST_GROUP, MILLISECOND, START, generate_random_walk
from benchmarks.rows import Bound, Row, Unit, build_latency_rows
from benchmarks.scenarios import scenario
from benchmarks.scenarios.clients import read_url_and_key
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.process import RunError
from metric_broker.model.addresses import format_address, format_group
from tests.support.requirements import QUIET_CHROMIUM

LIVE_SERIES, LIVE_MESSAGES_PER_SECOND = 100, 100
DRAWN = r"() => /: \d+,\d{3} points/.test(document.querySelector('.line-plot canvas')?.ariaLabel) && performance.now()"
TILES_DRAWN = "() => document.querySelectorAll('.tile:has(b)').length === 20 && performance.now()"
CHART_SHOWN = "() => document.querySelector('.legend b') && performance.now()"
RECORD_FRAMES = (
    "window.drawnAt = []; (function note() { drawnAt.push(performance.now()); requestAnimationFrame(note) })()"
)


@contextmanager
def open_console_page(broker: MetricBrokerServer, path: str) -> Iterator[Page]:
    """Open a page in a new browser, with an empty cache."""
    if not (chromium := shutil.which("chromium")):
        raise RunError("needs Chromium")
    url, key = read_url_and_key(broker)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM).new_page()
        page.goto(f"{url}/health")
        time.sleep(2)  # the browser's own start
        page.goto(f"{url}/me/metric/{path}#domain=default&token={key}")
        yield page


@scenario("console-chart", "until a series of 10M points is drawn: picked on the Data page, and named in a link")
def measure_chart(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(1, bench.scale_count(10_000_000, minimum=10_000))
    with bench.create_server(MetricBrokerServer) as broker:
        BytesAdapter(broker).write(points)
        broker.check(points)
        with open_console_page(broker, "data?series=") as page:
            time.sleep(3)  # a person looks for the series
            clicked = page.locator(".picker input[type=checkbox]").evaluate("box => (box.click(), performance.now())")
            picked = page.wait_for_function(DRAWN).json_value() - clicked
        with open_console_page(broker, f"data?series={format_address(int(points.address[0]))}") as page:
            first = page.wait_for_function(DRAWN).json_value()
            page.reload()
            again = page.wait_for_function(DRAWN).json_value()
    for how, ms in {"picked on an open page": picked, "at a first visit": first, "after a reload": again}.items():
        yield Row(f"Console: a chart of {len(points):,} points, {how}", Unit.SECONDS, ms / 1000, must=Bound(1))


def write_fleet(broker: MetricBrokerServer, series_count: int, round_count: int) -> None:
    """Write labelled series, five to a site, whose rounds span the last hour."""
    url, key = read_url_and_key(broker)
    now = int(time.time())
    lines = [
        f"boiler,site=s{index // 5},unit=u{index} temp={60 + (index + age) % 17} {now - age * 3600 // round_count}"
        for age in reversed(range(round_count))
        for index in range(series_count)
    ]
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=120) as client:
        for batch in itertools.batched(lines, 20_000, strict=False):
            client.post("/write?db=0100-0FFF&precision=s", content="\n".join(batch)).raise_for_status()


@scenario("console-dashboard", "until a dashboard of 20 tiles, each of five series with an hour of points, is drawn")
def measure_dashboard(bench: Bench) -> Iterator[Row]:
    selectors = [f'boiler_temp{{site="s{index}"}}' for index in range(20)]
    tiles = [
        *({"type": "chart", "select": selector, "width": 4} for selector in selectors[:9]),
        *({"type": "chart", "expr": f"avg({selector})", "width": 4} for selector in selectors[9:12]),
        *({"type": "value", "select": selector, "width": 3} for selector in selectors[12:16]),
        *({"type": "table", "select": selector, "width": 3} for selector in selectors[16:]),
    ]
    with bench.create_server(MetricBrokerServer) as broker:
        write_fleet(broker, 100, bench.scale_count(3600, minimum=10))
        url, key = read_url_and_key(broker)
        headers = {"Authorization": f"Bearer {key}"}
        httpx.put(
            f"{url}/api/default/metric/dashboards/bench", json={"tiles": tiles}, headers=headers
        ).raise_for_status()
        with open_console_page(broker, "dashboards/bench") as page:
            first = page.wait_for_function(TILES_DRAWN).json_value()
            page.reload()
            again = page.wait_for_function(TILES_DRAWN).json_value()
    for how, ms in {"at a first visit": first, "after a reload": again}.items():
        yield Row(f"Console: a dashboard of 20 tiles, {how}", Unit.SECONDS, ms / 1000, must=Bound(1))


@scenario("console-search", "the Data page among 100,000 series: opening it, a search, and a label's values")
def measure_search(bench: Bench) -> Iterator[Row]:
    series_count = bench.scale_count(100_000, minimum=1000)
    with bench.create_server(MetricBrokerServer) as broker:
        write_fleet(broker, series_count, 1)
        with open_console_page(broker, "data") as page:
            seconds = {"opening": page.wait_for_function(CHART_SHOWN).json_value() / 1000}
            start = time.perf_counter()
            page.get_by_label("Find series").fill(f"boiler u{series_count - 1}")
            page.wait_for_function("() => document.querySelectorAll('.picker-list label').length === 1")
            seconds["a search"] = time.perf_counter() - start
            start = time.perf_counter()
            page.get_by_role("button", name="Filter by label").click()
            page.get_by_label("Label", exact=True).select_option("unit")
            page.wait_for_function("() => document.querySelector('.label-values button')?.textContent === 'u0'")
            seconds["a label's values"] = time.perf_counter() - start
    for action, duration in seconds.items():
        yield Row(f"Console: the Data page among {series_count:,} series, {action}", Unit.SECONDS, duration)


@scenario("console-live", "the time between the Live page's frames at 10,000 points a second")
def measure_live_page(bench: Bench) -> Iterator[Row]:
    points = generate_random_walk(LIVE_SERIES, bench.scale_count(1500), step=10 * MILLISECOND)
    with (
        bench.create_server(MetricBrokerServer) as broker,
        open_console_page(broker, f"live?sub={format_group(FIRST_GROUP)}") as page,
    ):
        expect(page.get_by_text("Connected")).to_be_visible()
        points = replace(points, x=points.x - START + time.time_ns() // MILLISECOND * MILLISECOND)
        adapter = BytesAdapter(broker)
        messages = adapter.encode_messages(points, size=LIVE_SERIES, ack_every=LIVE_SERIES)
        page.evaluate(RECORD_FRAMES)
        with ConnectionGroup([adapter.connect_publisher()]) as connections:
            measure_ack_delays(connections, messages, LIVE_MESSAGES_PER_SECOND)
        gaps = np.diff(page.evaluate("drawnAt")) / 1000
        last_row = page.get_by_role("row", name=format_address(int(points.address[-1])))
        expect(last_row).to_contain_text(f"{points.y[-1]:g}", timeout=1000)
    yield from build_latency_rows("Console: between frames of Live at 10,000 points/s", gaps)

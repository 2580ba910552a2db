"""A million labelled series: matching selectors, and costs that must not follow the size of the Domain."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from urllib.parse import quote

import orjson

from benchmarks.bench import Bench
from benchmarks.rows import Bound, Row, Unit
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.process import RunError

FIELDS = [f"field{index}" for index in range(10)]
DEVICES_PER_BODY = 2000
SITE_COUNT, LINE_COUNT = 100, 97
BUCKET = "0100-FFFF"
REPETITIONS = 21

SELECTORS: dict[str, Callable[[int], bool]] = {
    'plant_field3{device="d0000042"}': lambda device: device == 42,
    'plant_field3{site="s7",line="3"}': lambda device: (device % SITE_COUNT, device % LINE_COUNT) == (7, 3),
    'plant_field3{device=~"d0000001|d0000020|d0000033"}': lambda device: device in (1, 20, 33),
    'plant_field3{device=~"d000004.*",line!="3"}': lambda device: device // 10 == 4 and device % LINE_COUNT != 3,
}
"""Each with the devices that it must match."""


def write_devices(server: MetricBrokerServer, devices: range) -> None:
    fields = ",".join(f"{field}=1" for field in FIELDS)
    for batch in itertools.batched(devices, DEVICES_PER_BODY, strict=False):
        lines = (
            f"plant,device=d{device:07},line={device % LINE_COUNT},site=s{device % SITE_COUNT} {fields}"
            for device in batch
        )
        server.request("POST", f"/write?db={BUCKET}", "\n".join(lines).encode())


def measure_median_ms(call: Callable[[], object]) -> float:
    durations = []
    for _ in range(REPETITIONS):
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations) * 1000


def measure_small_requests(server: MetricBrokerServer) -> dict[str, float]:
    def allocate_source() -> None:
        body = {"groups": [BUCKET.split("-")], "dtype": "cts_f64", "sources": [str(time.time_ns())]}
        server.request("POST", f"{server.api}/tags/allocate", orjson.dumps(body))

    return {
        "Allocating one source": measure_median_ms(allocate_source),
        "GET /series?limit=1": measure_median_ms(lambda: server.get("/series?limit=1")),
    }


def measure_selector(server: MetricBrokerServer, selector: str, device_count: int) -> Row:
    path = f"/series?select={quote(selector)}"
    devices = [int(series["labels"]["device"][1:]) for series in server.get(path)["series"]]
    if devices != list(filter(SELECTORS[selector], range(device_count))):
        raise RunError(f"{selector} matched the devices {devices[:20]}")
    work = f"{selector} among {device_count * len(FIELDS):,} series, round trip"
    duration_ms = measure_median_ms(lambda: server.get(path))
    return Row(work, Unit.MILLISECONDS, duration_ms, must=Bound(10), note=f"{len(devices)} matches")


@scenario("labels", "selectors, allocation, memory and start-up with a million labelled series")
def measure_labels(bench: Bench) -> Iterator[Row]:
    device_count = bench.scale_count(100_000, minimum=1000)
    series_count = device_count * len(FIELDS)
    with bench.create_server(MetricBrokerServer) as server:
        write_devices(server, range(50))
        small_durations = measure_small_requests(server)
        for devices, max_megabytes in (
            (range(50, device_count // 10), 400),
            (range(device_count // 10, device_count), 1500),
        ):
            write_devices(server, devices)
            server.seal()
            work = f"Peak memory with {devices.stop * len(FIELDS):,} labelled series"
            yield Row(work, Unit.MEGABYTES, server.read_peak_megabytes(), must=Bound(max_megabytes))
        for selector in SELECTORS:
            yield measure_selector(server, selector, device_count)
        for work, duration_ms in measure_small_requests(server).items():
            note = f"{small_durations[work]:.2f} ms with 500 series"
            yield Row(f"{work} with {series_count:,} series", Unit.MILLISECONDS, duration_ms, note=note)
        server.stop()
        start = time.perf_counter()
        server.start()
        server.get(f"/series?select={quote(next(iter(SELECTORS)))}")
        yield Row(
            f"From a restart to the first match among {series_count:,} series",
            Unit.SECONDS,
            time.perf_counter() - start,
        )

"""`demo`: a simulated plant, for trying the broker without a sensor."""

import math
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from metric_broker.cli.arguments import parse_duration_option
from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import print_diagnostic, print_json, print_table, show_progress
from metric_broker.model.errors import (
    BadRequestError,
    ConflictError,
    ForbiddenError,
    OutcomeUnknownError,
    UnavailableError,
)
from metric_broker.model.times import DAY, SECOND

if TYPE_CHECKING:
    from metric_broker.cli.simulated_plant import Sensor
    from metric_broker.client import Client

commands = typer.Typer()

HISTORY_STEP = 10 * SECOND
DISCRIMINATION = "demo-pump"
DASHBOARD_NAME = "plant"
ALERT_NAME = "demo-high-pressure"
_MAX_CATCH_UP_SECONDS = 3600


@commands.command()
def demo(
    group: Annotated[str, typer.Option(help="The Group, or a range, in which free Tags are allocated.")] = "00DE",
    history: Annotated[str, typer.Option(metavar="SPAN", help="How much history to publish first.")] = "1d",
    duration: Annotated[
        str | None, typer.Option("--for", metavar="SPAN", help="How long to publish live; by default until Ctrl-C.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Publish a simulated boiler plant: its history, and then a reading every second.

    Example: metric-broker demo --history 7d
    """
    history_ns = parse_duration_option(history, "--history")
    if history_ns > time.time_ns():
        raise BadRequestError(f"--history ({history}) must not reach back before 1970")
    live_ns = math.inf if duration is None else parse_duration_option(duration, "--for")
    with create_client(url, domain, key) as client:
        sensors = _allocate_sensors(client, group)
        fields = ("address", "name", "unit", "metric")
        rows = [(address, sensor.source, sensor.unit, sensor.metric) for address, sensor in sensors.items()]
        if as_json:
            print_json({"series": [dict(zip(fields, row, strict=True)) for row in rows]})
        else:
            print_table(fields, rows)
        has_dashboard = _save_dashboard(client)
        _publish_history(client, sensors, history_ns)
        _add_alert(client)
        if live_ns:
            page = f"dashboards/{DASHBOARD_NAME}" if has_dashboard else ""
            print_diagnostic(f"Publishing every second until Ctrl-C. Open {client.endpoint.url}/me/metric/{page}")
            _publish_live(client, sensors, live_ns)


def _allocate_sensors(client: Client, group: str) -> dict[str, Sensor]:
    from metric_broker.cli.simulated_plant import LABELS, PUMP_STATES, SENSORS

    sensors = {}
    for sensor in SENSORS:
        source = {"source": sensor.source, "metric": sensor.metric, "labels": LABELS, "unit": sensor.unit}
        sensors[client.allocate(group, sensor.dtype, [source])[0]] = sensor
    with suppress(ForbiddenError):  # State names need W; the readings do not.
        client.set_discrimination(DISCRIMINATION, PUMP_STATES)
        for address, sensor in sensors.items():
            if sensor.is_discrete:
                client.set_tag(address, discrimination=DISCRIMINATION)
            if client.tag(address)["metric"] is None:  # Allocation fills in only the settings of a new Tag.
                client.set_tag(address, metric=sensor.metric, labels=LABELS)
    return sensors


def _save_dashboard(client: Client) -> bool:
    """Return False if the key lacks the W flag that saving needs."""
    from metric_broker.cli.simulated_plant import DASHBOARD

    try:
        with suppress(ConflictError):  # An existing dashboard may have been edited.
            client.save_dashboard(DASHBOARD_NAME, DASHBOARD)
    except ForbiddenError:
        return False
    return True


def _add_alert(client: Client) -> None:
    """The pressure exceeds the limit whenever the pump runs, which is for eight minutes in ten."""
    with suppress(ForbiddenError):  # Rules need W; the readings do not.
        client.set_rule(
            ALERT_NAME,
            expr='boiler_pressure{site="demo"} > 2.2',
            summary="The pressure is {{ $value }} bar",
        )


def _publish_history(client: Client, sensors: dict[str, Sensor], duration_ns: int) -> None:
    end = time.time_ns() // HISTORY_STEP * HISTORY_STEP
    days = range(end - duration_ns, end, DAY)
    with show_progress("Publishing history", len(days)) as advance:
        for day in days:
            _publish_readings(client, sensors, range(day, min(day + DAY, end), HISTORY_STEP))
            advance(1)


def _publish_live(client: Client, sensors: dict[str, Sensor], duration_ns: float) -> None:
    """Publish every second. After an outage of any length, publish the seconds that were missed."""
    from metric_broker.client import PublishError, UnreachableError

    deadline = time.monotonic_ns() + duration_ns
    next_second, is_failing = time.time_ns() // SECOND + 1, False
    while time.monotonic_ns() < deadline:
        time.sleep((SECOND - time.time_ns() % SECOND) / SECOND)
        end_second = min(time.time_ns() // SECOND + 1, next_second + _MAX_CATCH_UP_SECONDS)
        try:
            _publish_readings(client, sensors, range(next_second * SECOND, end_second * SECOND, SECOND))
            next_second, is_failing = end_second, False
        except PublishError as error:
            cause = error.failures[-1].cause
            if not isinstance(cause, UnreachableError | UnavailableError | OutcomeUnknownError):
                raise cause from None
            if not is_failing:
                print_diagnostic(f"{cause}. Retrying until the server is back.")
            is_failing = True


def _publish_readings(client: Client, sensors: dict[str, Sensor], times: range) -> None:
    import numpy as np

    x = times.start + times.step * np.arange(len(times))
    readings = {address: sensor.read(x / SECOND) for address, sensor in sensors.items()}
    client.publish_frame({"x": x, **readings}, {address: address for address in sensors})

"""`series` and `latest`."""

import sys
import time
from typing import Annotated, Any

import typer

from metric_broker.cli.arguments import OptionalSelection, Tags, parse_duration_option
from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import format_selector, print_diagnostic, print_json, print_table
from metric_broker.model.errors import BadRequestError
from metric_broker.model.times import SECOND, parse_time

commands = typer.Typer()


@commands.command()
def series(
    selection: OptionalSelection = None,
    tags: Tags = None,
    name: Annotated[str | None, typer.Option(help="Only those whose name contains this.")] = None,
    search: Annotated[str | None, typer.Option(help="Only those with all these words in name or labels.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the settings as CSV, for `tag apply`.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """List series, with their names, counts, ranges and selectors.

    Example: metric-broker series --search "boiler temp"
    """
    if as_csv and as_json:
        raise BadRequestError("Pass either --csv or --json, not both")
    with create_client(url, domain, key) as client:
        entries = client.series(selection, tags=tags, name=name, search=search)
    if as_csv:
        from metric_broker.tabular.tag_settings import format_settings_csv

        sys.stdout.buffer.write(format_settings_csv(entries))
    elif as_json:
        print_json({"series": entries})
    elif entries:
        _print_entries(entries, ["address", "dtype", "name", "count", "first_x", "last_x"])
    else:
        print_diagnostic("No series.")


@commands.command()
def latest(
    selection: OptionalSelection = None,
    tags: Tags = None,
    silent: Annotated[
        str | None, typer.Option(metavar="SPAN", help="Only the series with no point for this long: 10m, 2d.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Print each series' latest value and its age.

    Example: metric-broker latest 'boiler_temp{site="A"}' --silent 10m
    """
    min_age_seconds = None if silent is None else parse_duration_option(silent, "--silent") / SECOND
    with create_client(url, domain, key) as client:
        entries = client.snapshot(selection, tags=tags)["series"]
    now = time.time_ns()
    for entry in entries:
        x = entry["x"][0]
        entry["age_seconds"] = (now - parse_time(x)) / SECOND if isinstance(x, str) else None
    if min_age_seconds is not None:
        entries = [entry for entry in entries if (entry["age_seconds"] or 0) >= min_age_seconds]
    if as_json:
        print_json({"series": entries})
    elif entries:
        rows = [entry | {"x": entry["x"][0], "y": entry["y"][0], "age": _format_age(entry)} for entry in entries]
        _print_entries(rows, ["address", "name", "y", "age", "x"])
    else:
        print_diagnostic("No series." if silent is None else f"No series has been silent for {silent}.")


def _print_entries(entries: list[dict[str, Any]], fields: list[str]) -> None:
    rows = [entry | {"selector": format_selector(entry)} for entry in entries]
    if any(row["selector"] for row in rows):
        fields = [*fields, "selector"]
    print_table(fields, ([row[field] for field in fields] for row in rows))


def _format_age(entry: dict[str, Any]) -> str | None:
    if (seconds := entry["age_seconds"]) is None:
        return None
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if abs(seconds) >= 2 * size:
            return f"{int(seconds / size)}{unit}"
    return f"{int(seconds)}s"

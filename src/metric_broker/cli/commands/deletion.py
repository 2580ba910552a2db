"""`purge` and `move`."""

from typing import Annotated, Any

import typer

from metric_broker.cli.arguments import Start, TimeZone, Until, Yes, parse_bounds
from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import confirm_or_abort, print_diagnostic, print_json
from metric_broker.model.plurals import format_count

commands = typer.Typer()


@commands.command()
def purge(
    target: Annotated[str, typer.Argument(help="A Group (000C) or an address (000C:3E01).")],
    start: Start = None,
    until: Until = None,
    timezone: TimeZone = None,
    max_deleted: Annotated[int | None, typer.Option(min=0, help="Delete nothing if more points match.")] = None,
    yes: Yes = False,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Delete points permanently, after a confirmation.

    Example: metric-broker purge 000C:3E01 --until 2026-01-01
    """
    bounds = parse_bounds(start, until, timezone)
    limit = {} if max_deleted is None else {"max_deleted": max_deleted}
    with create_client(url, domain, key) as client:
        if not yes:
            location = f'Domain "{client.endpoint.domain}" at {client.endpoint.url}'
            confirm_or_abort(f"Delete ALL points of {target}{_describe_range(bounds)}, in {location}?")
        deleted_count = client.purge(target, **bounds, **limit)
    if as_json:
        print_json({"deleted": deleted_count})
    else:
        print(f"Deleted {format_count(deleted_count, 'point')}.")


@commands.command()
def move(
    source: Annotated[str, typer.Argument(metavar="FROM", help="An address, or a selector of one series.")],
    target: Annotated[str, typer.Argument(metavar="TO", help="Likewise. The same as FROM rescales in place.")],
    start: Start = None,
    until: Until = None,
    timezone: TimeZone = None,
    scale: Annotated[float, typer.Option(help="Multiply each y by this.")] = 1,
    offset: Annotated[float, typer.Option(help="Then add this.")] = 0,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the points that TO has at the same x.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Repeat the last rescale on the same points.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Move or rescale points, after a confirmation. If it is interrupted, run the same command again.

    Example: metric-broker move 000C:3E01 000C:3E02 --from 2026-11-02 --until 2026-11-03 --scale 0.1
    """
    from metric_broker.client.move import Move

    bounds = parse_bounds(start, until, timezone)
    with create_client(url, domain, key) as client:
        job = Move(client, source, target, bounds, scale=scale, offset=offset, replace=replace)
        point_count = job.validate(again=again)
        if job.skipped_count:
            skipped = format_count(job.skipped_count, "point")
            print_diagnostic(f"Skipping {skipped} that the same rescale already covered. --again repeats it.")
        if point_count and not yes:
            formula = "" if (scale, offset) == (1, 0) else f", as y × {scale} + {offset}"
            points = f"{format_count(point_count, 'point')} of {job.source}{_describe_range(bounds)}"
            confirm_or_abort(f"Move {points} to {job.target}{formula}?")
        moved_count = job.run()
    if as_json:
        print_json({"moved": moved_count})
    else:
        print(f"Moved {format_count(moved_count, 'point')}.")


def _describe_range(bounds: dict[str, Any]) -> str:
    prepositions = {"start": "from", "until": "before"}
    return "".join(f" {prepositions[name]} {x}" for name, x in bounds.items())

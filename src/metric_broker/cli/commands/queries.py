"""`query` and `audit`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from metric_broker.cli.arguments import (
    SELECTION_HELP,
    Start,
    Tags,
    TimeZone,
    Until,
    parse_bounds,
    parse_duration_or_number,
    parse_x,
)
from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import print_diagnostic, print_json, print_table
from metric_broker.model.errors import BadRequestError
from metric_broker.model.limits import VALUES_PER_ANSWER

if TYPE_CHECKING:
    from metric_broker.client import Client

commands = typer.Typer()

MAX_TABLE_POINTS = 1000
_KIND_BY_FIELD = {"x": "at", "points": "resample", "functions": "aggregate", "every": "aggregate", "width": "plot"}


@commands.command()
def query(
    selection: Annotated[str | None, typer.Argument(help=SELECTION_HELP)] = None,
    expr: Annotated[str | None, typer.Option(help="Evaluate this PromQL expression, in place of a selection.")] = None,
    tags: Tags = None,
    start: Start = None,
    until: Until = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many stored points.")] = None,
    descending: Annotated[bool, typer.Option("--desc", help="Stored points in descending order of x.")] = False,
    at: Annotated[list[str] | None, typer.Option(metavar="X", help="Estimate at this x. May be repeated.")] = None,
    points: Annotated[int | None, typer.Option(help="Resample to this many evenly spaced estimates.")] = None,
    functions: Annotated[str | None, typer.Option(help="Aggregate: mean,min,max,count,delta,p95 and more.")] = None,
    every: Annotated[str | None, typer.Option(help="The size of a bucket or step: 15m, 1h, 1d, 1mo.")] = None,
    timezone: TimeZone = None,
    width: Annotated[int | None, typer.Option(help="The points that draw a chart this many pixels wide.")] = None,
    interpolation: Annotated[str | None, typer.Option(help="previous, next, nearest, linear or spline.")] = None,
    max_gap: Annotated[str | None, typer.Option(help="No estimate across a longer gap, such as 15m.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Print stored points, estimates, aggregates or the result of a PromQL expression.

    Example: metric-broker query boiler_temp --from -1d --every 1h --functions min,mean,max
    """
    if (selection is None) == (expr is None):
        raise BadRequestError("query takes either a selection or --expr")
    options: dict[str, Any] = {
        "order": "desc" if descending else None,
        "x": [parse_x(text, "--at", timezone) for text in at] if at else None,
        "points": points,
        "functions": None if functions is None else functions.split(","),
        "every": parse_duration_or_number(every),
        "width": width,
        "interpolation": interpolation,
        "max_gap": parse_duration_or_number(max_gap),
        "limit": limit,
    }
    fields = {name: value for name, value in options.items() if value is not None}
    kind = _choose_query_kind(fields, has_expression=expr is not None)
    needs_range = kind not in ("raw", "at", "expr")
    fields.update(parse_bounds(start, until, timezone, ends_now=needs_range, every=every))
    if needs_range and not {"start", "until"} <= fields.keys():
        raise BadRequestError("This query needs a range: pass --from, such as --from -1d, and for float x --until")
    if kind == "aggregate":
        fields = {"functions": ["mean"], "timezone": timezone, **fields}
    elif kind == "expr":
        fields["timezone"] = timezone
    with create_client(url, domain, key) as client:
        if kind == "raw":
            max_points = fields.pop("limit", None if as_json else MAX_TABLE_POINTS)
            results, has_more = _fetch_stored_points(client, selection or "", tags, fields, max_points)
        else:
            results, has_more = client.query(kind, selection or expr or "", tags=tags, **fields)["series"], False
    if as_json:
        print_json({"series": results})
    elif results:
        columns = fields.get("functions", ["y"])
        headers = ("series",) if kind == "expr" else ("address", "name")
        print_table((*headers, "x", *columns), _iterate_rows(results, columns, is_expression=kind == "expr"))
    else:
        print_diagnostic("No points.")
    if has_more and limit is None:
        print_diagnostic(f"These are the first {MAX_TABLE_POINTS} points. For more, use --limit, --json or export.")


@commands.command()
def audit(
    groups: Annotated[str | None, typer.Argument(help="Groups (000C,0064-00C7). By default, all.")] = None,
    start: Start = None,
    until: Until = None,
    timezone: TimeZone = None,
    op: Annotated[str | None, typer.Option(help="Only this op, such as pub:error or purge:ok.")] = None,
    code: Annotated[str | None, typer.Option(help="Only this error code, such as forbidden.")] = None,
    by_key: Annotated[str | None, typer.Option(help="Only the entries of this key.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many entries.")] = 100,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Print the audit log, newest first.

    Example: metric-broker audit 000C --from -1d --op pub:error
    """
    bounds: dict[str, Any] = parse_bounds(start, until, timezone)
    with create_client(url, domain, key) as client:
        entries = client.audit(groups, **bounds, op=op, code=code, key=by_key, limit=limit)
    if as_json:
        print_json({"entries": entries})
    elif entries:
        fields = ("at", "key", "op", "group", "address", "code", "detail")
        print_table(fields, ([entry.get(field) for field in fields] for entry in entries))
    else:
        print_diagnostic("No entries.")


def _choose_query_kind(fields: dict[str, Any], *, has_expression: bool) -> str:
    if has_expression:
        if fields.keys() - {"every"}:
            raise BadRequestError("--expr goes only with --from, --until, --every and --timezone")
        return "expr"
    kinds = {kind for field, kind in _KIND_BY_FIELD.items() if field in fields}
    if len(kinds) > 1:
        raise BadRequestError("Pass only one of --at, --points, --functions (with --every) and --width")
    if kinds and fields.keys() & {"order", "limit"}:
        raise BadRequestError("--desc and --limit go only with a query for stored points")
    return kinds.pop() if kinds else "raw"


def _fetch_stored_points(
    client: Client, selection: str, tags: str | None, fields: dict[str, Any], max_points: int | None
) -> tuple[list[dict[str, Any]], bool]:
    """Return the joined pages of a `raw` query, and whether points remain after `max_points`."""
    results: dict[str, dict[str, Any]] = {}
    remaining = sys.maxsize if max_points is None else max_points
    page = None
    while remaining > 0:
        limit = min(remaining, VALUES_PER_ANSWER)
        response = client.query("raw", selection, tags=tags, limit=limit, page=page, **fields)
        for series in response["series"]:
            joined = results.setdefault(series["address"], {**series, "x": [], "y": []})
            joined["x"] += series["x"]
            joined["y"] += series["y"]
            remaining -= len(series["x"])
        if (page := response["next"]) is None:
            break
    return list(results.values()), page is not None


def _iterate_rows(
    results: list[dict[str, Any]], columns: list[str], *, is_expression: bool
) -> Iterator[tuple[object, ...]]:
    for series in results:
        identity = (series["name"],) if is_expression else (series["address"], series["name"])
        for values in zip(series["x"], *(series[column] for column in columns), strict=True):
            yield *identity, *values

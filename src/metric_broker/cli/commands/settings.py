"""`tag set`, `tag apply` and `group set`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from metric_broker.cli.arguments import SELECTION_HELP, parse_duration_or_number
from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import print_json
from metric_broker.model.errors import BadRequestError
from metric_broker.model.plurals import format_count

commands = typer.Typer()
tag_commands = typer.Typer(help="Change the names, units and labels of Tags.", no_args_is_help=True)
group_commands = typer.Typer(help="Change the name and retention of a Group.", no_args_is_help=True)
commands.add_typer(tag_commands, name="tag")
commands.add_typer(group_commands, name="group")


@tag_commands.command("set")
def set_tag(
    selection: Annotated[str, typer.Argument(help=SELECTION_HELP)],
    name: Annotated[str | None, typer.Option(help="The display name; for one series only.")] = None,
    unit: Annotated[str | None, typer.Option(help="Such as °C.")] = None,
    metric: Annotated[str | None, typer.Option(help="The metric name that selectors use.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a label, and keep the others. May be repeated.")
    ] = None,
    max_gap: Annotated[str | None, typer.Option(help="How long a reading stays valid, such as 15m.")] = None,
    interpolation: Annotated[str | None, typer.Option(help="previous, next, nearest, linear or spline.")] = None,
    discrimination: Annotated[str | None, typer.Option(help="The discrimination that names its states.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Change settings of the selected Tags. An empty value clears a setting or a label.

    Example: metric-broker tag set 000C:3E01 --metric boiler_temp --label site=A --unit °C
    """
    from metric_broker.client.tag_changes import apply_tag_changes, list_target_addresses

    fields = _collect_fields(
        name=name,
        unit=unit,
        metric=metric,
        labels=dict(map(_parse_label, label)) if label else None,
        max_gap=parse_duration_or_number(max_gap),
        interpolation=interpolation,
        discrimination=discrimination,
    )
    with create_client(url, domain, key) as client:
        addresses = list_target_addresses(client, selection)
        if name and len(addresses) > 1:
            raise BadRequestError(f"--name is for one series, but {selection} selects {len(addresses):,}")
        _print_changed_tags(apply_tag_changes(client, dict.fromkeys(addresses, fields)), as_json=as_json)


@tag_commands.command("apply")
def apply_tags(
    file: Annotated[Path, typer.Argument(help="A CSV file as `series --csv` prints it, or - for standard input.")],
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Change the settings of many Tags from a CSV file.

    Example: metric-broker series 000C --csv > tags.csv; edit it; metric-broker tag apply tags.csv
    """
    from metric_broker.client.tag_changes import apply_tag_changes
    from metric_broker.tabular.tag_settings import read_settings_csv

    changes = read_settings_csv(file)
    with create_client(url, domain, key) as client:
        _print_changed_tags(apply_tag_changes(client, changes), as_json=as_json)


@group_commands.command("set")
def set_group(
    group: Annotated[str, typer.Argument(help="A Group, such as 000C.")],
    name: Annotated[str | None, typer.Option(help="The display name.")] = None,
    retention_days: Annotated[str | None, typer.Option(metavar="DAYS", help="How long points are kept.")] = None,
    max_points: Annotated[str | None, typer.Option(metavar="COUNT", help="How many points are kept.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Change settings of a Group. An empty value clears a setting, so that the Domain's default applies.

    Example: metric-broker group set 000C --name "Boiler house" --retention-days 365
    """
    fields = _collect_fields(
        name=name,
        retention_days=_parse_count(retention_days, "--retention-days"),
        max_points=_parse_count(max_points, "--max-points"),
    )
    with create_client(url, domain, key) as client:
        settings = client.set_group(group, **fields)
    if as_json:
        print_json(settings)
        return
    effective = settings["effective"]
    cap = "" if effective["max_points"] is None else f", up to {format_count(effective['max_points'], 'point')}"
    print(f"Group {group.upper()} keeps its points for {format_count(effective['retention_days'], 'day')}{cap}.")


def _collect_fields(**options: object) -> dict[str, Any]:
    """Return the options that were passed, with None for the empty ones."""
    fields = {name: None if value == "" else value for name, value in options.items() if value is not None}
    if not fields:
        raise BadRequestError("No setting to change: pass at least one option, such as --name")
    return fields


def _parse_label(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise BadRequestError(f"--label must be NAME=VALUE, such as site=A, not {text!r}")
    return name, value


def _parse_count(text: str | None, option: str) -> int | str | None:
    if text and not (text.isdecimal() and len(text) < 19):
        raise BadRequestError(f"{option} must be a non-negative integer, or empty to clear it, not {text!r}")
    return int(text) if text else text


def _print_changed_tags(tags: list[dict[str, Any]], *, as_json: bool) -> None:
    if as_json:
        print_json({"tags": tags})
    else:
        print(f"Changed {format_count(len(tags), 'Tag')}.")

"""`dashboard list`, `show`, `save` and `delete`."""

import json
from typing import Annotated

import typer

from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import print_json, print_table
from metric_broker.model.errors import BadRequestError, ConflictError

commands = typer.Typer()
dashboards = typer.Typer(help="List, show, save and delete dashboards.", no_args_is_help=True)
commands.add_typer(dashboards, name="dashboard")

Name = Annotated[str, typer.Argument(help="The dashboard's name.")]


@dashboards.command("list")
def list_dashboards(as_json: AsJson = False, url: Url = None, domain: Domain = None, key: Key = None) -> None:
    """List the dashboards.

    Example: metric-broker dashboard list
    """
    with create_client(url, domain, key) as client:
        entries = client.list_dashboards()
    if as_json:
        print_json({"dashboards": entries})
    else:
        rows = [(entry["name"], entry["title"], "yes" if entry["can_edit"] else "no") for entry in entries]
        print_table(("name", "title", "editable"), rows)


@dashboards.command("show")
def show_dashboard(name: Name, url: Url = None, domain: Domain = None, key: Key = None) -> None:
    """Print a dashboard as the JSON that `dashboard save` reads.

    Example: metric-broker dashboard show plant > plant.json
    """
    with create_client(url, domain, key) as client:
        print(json.dumps(client.get_dashboard(name), indent=2))


@dashboards.command("save")
def save_dashboard(
    name: Name,
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="The dashboard as JSON, or - for standard input.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace it, whatever its current state.")] = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Create a dashboard, or store an edited copy from `dashboard show` unless it was changed meanwhile.

    Example: metric-broker dashboard save plant plant.json
    """
    try:
        document = json.load(file)
    except ValueError as error:
        raise BadRequestError(f"{file.name} is not valid JSON: {error}") from None
    with create_client(url, domain, key) as client:
        try:
            client.save_dashboard(name, document, overwrite=overwrite)
        except ConflictError as error:
            raise ConflictError(f"{error}, or pass --overwrite") from None
    print(f"Saved the dashboard {name}.")


@dashboards.command("delete")
def delete_dashboard(name: Name, url: Url = None, domain: Domain = None, key: Key = None) -> None:
    """Delete a dashboard. Its series and points stay.

    Example: metric-broker dashboard delete plant
    """
    with create_client(url, domain, key) as client:
        client.delete_dashboard(name)
    print(f"Deleted the dashboard {name}.")

"""The `forward` commands, which work on a broker's data."""

import os
from typing import Annotated

import msgspec
import typer

from metric_broker.cli.client_options import AsJson
from metric_broker.cli.output import print_json, print_table
from metric_broker.cli.server_options import (
    DEFAULT_DATA,
    Data,
    DatabaseUrl,
    build_server_option,
    open_registry,
    reject_reserved_domain,
)
from metric_broker.model.addresses import Ranges
from metric_broker.model.errors import BadRequestError

_KEY_VARIABLE = "METRIC_BROKER_FORWARD_KEY"

commands = typer.Typer()
forwards = typer.Typer(no_args_is_help=True, help="Send points to a central server. A server may be running.")
commands.add_typer(forwards, name="forward", rich_help_panel="Server")

LocalDomain = Annotated[str, build_server_option("domain", "The Domain on this server.")]


@forwards.command("add", epilog="Example: metric-broker forward add centre https://centre:8750 --groups 0100-01FF")
def add_forward(
    name: str,
    url: Annotated[str, typer.Argument(help="The central server.")],
    groups: Annotated[str, typer.Option(help="The Groups to send, such as 0100-01FF.")],
    domain: LocalDomain = "default",
    remote_domain: Annotated[str | None, typer.Option(help="The Domain at the centre. By default, --domain.")] = None,
    data: Data = DEFAULT_DATA,
    database: DatabaseUrl = None,
) -> None:
    """Add a forward, or replace its key. METRIC_BROKER_FORWARD_KEY holds the centre's key, with P and W."""
    from metric_broker.forwarding import administration

    reject_reserved_domain(domain)
    if not (key := os.environ.get(_KEY_VARIABLE, "").strip()):
        raise BadRequestError(f"{_KEY_VARIABLE} is not set: give it a key of the centre with P and W on --groups")
    ranges = Ranges.from_text(groups, "--groups")
    with open_registry(data, database) as registry:
        administration.add_forward(registry, domain, name, url, key, remote_domain or domain, ranges)


@forwards.command("list", epilog="Example: metric-broker forward list")
def list_forwards(
    domain: LocalDomain = "default", as_json: AsJson = False, data: Data = DEFAULT_DATA, database: DatabaseUrl = None
) -> None:
    """Show each forward's lag, last error and held addresses."""
    from metric_broker.forwarding import administration

    with open_registry(data, database) as registry:
        infos = administration.list_forwards(registry, domain)
    if as_json:
        print_json(msgspec.to_builtins(infos))
        return
    rows = [
        (
            *(info.name, info.id, info.url, info.remote_domain, Ranges.from_json(info.groups, "groups").to_text()),
            *(f"{info.lag_seconds:.0f} s", info.held_count, info.last_error),
        )
        for info in infos
    ]
    print_table(("name", "id", "url", "remote domain", "groups", "lag", "held", "last error"), rows)
    if held_rows := [(info.name, held.address, held.reason) for info in infos for held in info.held]:
        print()
        print_table(("forward", "held address", "reason"), held_rows)


@forwards.command("remove", epilog="Example: metric-broker forward remove centre")
def remove_forward(
    name: str, domain: LocalDomain = "default", data: Data = DEFAULT_DATA, database: DatabaseUrl = None
) -> None:
    """Stop a forward. What it has sent stays at the centre, and retention no longer keeps what it has not."""
    from metric_broker.forwarding import administration

    with open_registry(data, database) as registry:
        administration.remove_forward(registry, domain, name)

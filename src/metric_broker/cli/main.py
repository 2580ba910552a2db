"""Registers the commands, and turns an error into one line and a non-zero exit status."""

import io
import sys
from typing import Annotated

import typer

import metric_broker
from metric_broker.cli.commands import (
    channels,
    credentials,
    dashboards,
    deletion,
    demo,
    files,
    forwards,
    live,
    maintenance,
    mqtt,
    queries,
    rules,
    series,
    serve,
    settings,
)
from metric_broker.cli.output import print_diagnostic
from metric_broker.model.errors import BrokerError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for module in (
    serve,
    live,
    series,
    queries,
    deletion,
    settings,
    rules,
    dashboards,
    files,
    mqtt,
    demo,
    credentials,
    channels,
    maintenance,
    forwards,
):
    app.add_typer(module.commands)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(metric_broker.__version__)
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A broker for sensor measurements: durable acks, live delivery and history. Start with `metric-broker serve`."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the locale cannot encode must not fail a command that has already taken effect.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="metric-broker")
    except (BrokerError, OSError) as error:
        print_diagnostic(f"Error: {error}")
        sys.exit(1)

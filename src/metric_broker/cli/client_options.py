"""The options that every client command takes, and the client that they describe."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from metric_broker.client import Client


def _build_client_option(name: str, text: str) -> typer.models.OptionInfo:
    # The client reads these variables itself, so that scripts and commands agree.
    text = f"{text} Also METRIC_BROKER_{name.upper()}."
    option: typer.models.OptionInfo = typer.Option(f"--{name}", help=text, rich_help_panel="Server", show_default=False)
    return option


Url = Annotated[str | None, _build_client_option("url", "The server; by default the local one.")]
Domain = Annotated[str | None, _build_client_option("domain", 'The Domain; by default "default".')]
Key = Annotated[str | None, _build_client_option("key", "A key or token; with no URL, by default the local admin.key.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def create_client(url: str | None, domain: str | None, key: str | None) -> Client:
    from metric_broker.client import Client

    return Client(url, domain, key)

"""The `channel` commands. They work on a broker's data, so that no API caller can aim the server at a host."""

import asyncio
import time
from typing import Annotated

import msgspec
import typer

from metric_broker.cli.client_options import AsJson
from metric_broker.cli.output import print_diagnostic, print_json, print_table
from metric_broker.cli.server_options import DEFAULT_DATA, Data, DatabaseUrl, build_server_option, open_registry

commands = typer.Typer()
channels = typer.Typer(no_args_is_help=True, help="Where alerts are sent. A server may be running.")
commands.add_typer(channels, name="channel", rich_help_panel="Server")

LocalDomain = Annotated[str, build_server_option("domain", "The Domain whose rules may use the channel.")]


@channels.command("add", epilog="Example: metric-broker channel add ops mailtos://user:password@example.com")
def add_channel(
    name: str,
    url: Annotated[str, typer.Argument(help="An http or https URL for a webhook, or any URL of Apprise.")],
    domain: LocalDomain = "default",
    data: Data = DEFAULT_DATA,
    database: DatabaseUrl = None,
) -> None:
    """Add a channel, or replace its URL."""
    from metric_broker.rules.channels import add_channel

    with open_registry(data, database) as registry:
        add_channel(registry, domain, name, url)
    print_diagnostic(f"Added the channel {name}. `metric-broker channel test` sends it a notification.")


@channels.command("list", epilog="Example: metric-broker channel list")
def list_channels(
    domain: LocalDomain = "default", as_json: AsJson = False, data: Data = DEFAULT_DATA, database: DatabaseUrl = None
) -> None:
    """List the channels with their health, and without their URLs."""
    from metric_broker.rules.channels import describe_channels

    with open_registry(data, database) as registry:
        infos = describe_channels(registry.database, registry.get_domain(domain))
    if as_json:
        print_json({"channels": msgspec.to_builtins(infos)})
    else:
        print_table(("name", "health", "last error", "last success", "pending"), map(msgspec.structs.astuple, infos))


@channels.command("test", epilog="Example: metric-broker channel test ops")
def send_test_notification(
    name: str, domain: LocalDomain = "default", data: Data = DEFAULT_DATA, database: DatabaseUrl = None
) -> None:
    """Send a test notification from this machine, and fail if it is not accepted."""
    from metric_broker.rules.channels import get_channel, send_notification
    from metric_broker.rules.notifications import build_test_notification

    with open_registry(data, database) as registry:
        channel = get_channel(registry.get_domain(domain), name)
    asyncio.run(send_notification(name, channel, build_test_notification(domain, time.time_ns())))
    print_diagnostic(f"The channel {name} accepted the notification.")


@channels.command("remove", epilog="Example: metric-broker channel remove ops")
def remove_channel(
    name: str, domain: LocalDomain = "default", data: Data = DEFAULT_DATA, database: DatabaseUrl = None
) -> None:
    """Remove a channel, with its unsent notifications."""
    from metric_broker.rules.channels import remove_channel
    from metric_broker.rules.definitions import RULES

    with open_registry(data, database) as registry:
        remove_channel(registry, domain, name)
        rule_names = [key for key, rule in RULES.list(registry.get_domain(domain)).items() if name in rule.notify]
    if rule_names:
        print_diagnostic(f"These rules name the channel {name}, and no longer notify it: {', '.join(rule_names)}")

"""`mqtt record`, `mqtt mappings`, `mqtt remove`, `mqtt topics` and `mqtt clients`."""

import re
from typing import Annotated, Any

import typer

from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import print_diagnostic, print_json, print_table
from metric_broker.model.addresses import Ranges
from metric_broker.model.errors import BadRequestError, NotFoundError

commands = typer.Typer()
mqtt = typer.Typer(help="Record MQTT messages as series, and inspect topics and clients.", no_args_is_help=True)
commands.add_typer(mqtt, name="mqtt")

_PAYLOAD_CHARACTERS = 100
Limit = Annotated[int, typer.Option(min=1, help="The most rows to show.")]


@mqtt.command("record")
def record_topic(
    topic: Annotated[str, typer.Argument(help="A filter, in which {name} matches one level and becomes a label.")],
    groups: Annotated[str, typer.Option(help="Where to allocate Tags, such as 0100-01FF.")],
    name: Annotated[str | None, typer.Option(help="Of the mapping; by default from the topic's fixed levels.")] = None,
    metric: Annotated[str | None, typer.Option(help="The start of each metric name; by default the name.")] = None,
    fields: Annotated[
        list[str] | None, typer.Option("--field", help="Record only such paths, as in 'ENERGY_*'. May be repeated.")
    ] = None,
    time_field: Annotated[str | None, typer.Option(help="The path that holds the time; by default, arrival.")] = None,
    timezone: Annotated[str | None, typer.Option(help="The zone of a time with no offset; by default UTC.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Create or replace a mapping, which stores each field of a topic's messages as a series.

    Example: metric-broker mqtt record 'tele/{device}/SENSOR' --groups 0100-01FF --name tasmota
    """
    with create_client(url, domain, key) as client:
        if name is None:
            name = _derive_name(topic)
            try:
                if (old_topic := client.get_mapping(name)["topic"]) != topic:
                    raise BadRequestError(f"The mapping {name} already records {old_topic}: choose a --name")
            except NotFoundError:
                pass
        mapping = client.put_mapping(
            name, topic, groups, metric=metric, fields=fields or None, time_field=time_field, timezone=timezone
        )
    if as_json:
        print_json(mapping)
    else:
        print(f"Recording {topic} as the mapping {name}. Its metrics start with {mapping['metric']}.")


@mqtt.command("mappings")
def list_mappings(as_json: AsJson = False, url: Url = None, domain: Domain = None, key: Key = None) -> None:
    """List the mappings, with their counts and last errors.

    Example: metric-broker mqtt mappings
    """
    with create_client(url, domain, key) as client:
        mappings = client.list_mappings()
    if as_json:
        print_json({"mappings": mappings})
        return
    columns = ("name", "topic", "groups", "health", "points", "errors", "last_error")
    rows = [mapping | {"groups": Ranges.from_json(mapping["groups"], "groups").to_text()} for mapping in mappings]
    _print_rows(columns, rows, len(rows))


@mqtt.command("remove")
def remove_mapping(
    name: Annotated[str, typer.Argument(help="As `mqtt mappings` shows it.")],
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Stop recording a mapping's topics. Its series stay.

    Example: metric-broker mqtt remove tasmota
    """
    with create_client(url, domain, key) as client:
        client.delete_mapping(name)
    if as_json:
        print_json({"removed": name})
    else:
        print(f"Removed the mapping {name}.")


@mqtt.command("topics")
def list_topics(
    topic_filter: Annotated[str, typer.Argument(metavar="[FILTER]", help="Such as 'tele/#'.")] = "#",
    limit: Limit = 1000,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """List the recent and the retained topics, each with its last payload.

    Example: metric-broker mqtt topics 'zigbee2mqtt/#'
    """
    with create_client(url, domain, key) as client:
        listing = client.list_topics(topic_filter, limit=limit)
    if as_json:
        print_json(listing)
        return
    rows = [topic | {"payload": _truncate_payload(topic["payload"])} for topic in listing["topics"]]
    _print_rows(("topic", "at", "retained", "payload"), rows, listing["total"])


@mqtt.command("clients")
def list_clients(
    search: Annotated[str, typer.Argument(help="A part of the client identifier.")] = "",
    limit: Limit = 1000,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """List the sessions, connected or not. Needs an admin key.

    Example: metric-broker mqtt clients plug
    """
    with create_client(url, domain, key) as client:
        listing = client.list_clients(search, limit=limit)
    if as_json:
        print_json(listing)
        return
    rows = [session | {"subscriptions": len(session["subscriptions"])} for session in listing["clients"]]
    _print_rows(("client_id", "key", "connected", "since", "subscriptions", "queued_messages"), rows, listing["total"])


def _derive_name(topic: str) -> str:
    """Return the fixed levels in lower case, as a metric name that PromQL takes without quotes."""
    name = "_".join(re.findall(r"[a-z0-9]+", re.sub(r"\{[^{}]*\}", "", topic).lower()))
    return name if name[:1].isalpha() else f"mqtt_{name}".rstrip("_")


def _truncate_payload(payload: str) -> str:
    return payload if len(payload) <= _PAYLOAD_CHARACTERS else f"{payload[: _PAYLOAD_CHARACTERS - 3]}..."


def _print_rows(columns: tuple[str, ...], rows: list[dict[str, Any]], total: int) -> None:
    def format_cell(value: object) -> object:
        return ("yes" if value else "no") if isinstance(value, bool) else value

    print_table([name.replace("_", " ") for name in columns], [[format_cell(row[n]) for n in columns] for row in rows])
    if total > len(rows):
        print_diagnostic(f"Showing {len(rows)} of {total}: narrow the list, or raise --limit.")

"""Changes the settings of many Tags, and merges labels, which REST replaces as a set."""

from collections.abc import Mapping
from itertools import batched

from metric_broker.client.blocking import Client
from metric_broker.client.selections import is_selector
from metric_broker.client.transport import Json
from metric_broker.model.addresses import format_address, parse_address
from metric_broker.model.errors import NotFoundError

TAGS_PER_REQUEST = 10_000


def list_target_addresses(client: Client, selection: str) -> list[str]:
    """Return the addresses in `selection`. Those that it spells out need not have points."""
    if ":" in selection and not is_selector(selection):
        return [format_address(parse_address(item.strip())) for item in selection.split(",")]
    if not (entries := client.series(selection)):
        raise NotFoundError(f"{selection} matches no series")
    return [entry["address"] for entry in entries]


def apply_tag_changes(client: Client, changes: Mapping[str, Json]) -> list[Json]:
    """Set the fields in `changes`, by address, and return the Tags that differed.

    `labels` are merged into a Tag's own, and an empty value removes a label.
    """
    current = {entry["address"]: entry for entry in client.series(list(changes))} if changes else {}
    updates = []
    for address, fields in changes.items():
        settings = current.get(address) or client.tag(address)
        if "labels" in fields:
            labels = settings["labels"] | fields["labels"]
            fields = fields | {"labels": {name: value for name, value in labels.items() if value}}
        if changed := {
            name: value for name, value in fields.items() if name not in settings or settings[name] != value
        }:
            # Or a label that another client has just set would be lost.
            condition = {"expected": {"labels": settings["labels"]}} if "labels" in changed else {}
            updates.append({"address": address, **changed, **condition})
    return [tag for page in batched(updates, TAGS_PER_REQUEST, strict=False) for tag in client.set_tags(page)]

"""Stores the texts of a Tag in a discrimination that belongs to that Tag alone."""

from itertools import count

from msgspec.structs import replace

from metric_broker.model.addresses import format_address
from metric_broker.store.metadata.documents import Discrimination, TagSettings
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.metadata.registry import DomainEdit


def get_text_states(domain: Domain, discrimination_name: str | None) -> dict[int, str] | None:
    """Return the texts by state code if the discrimination belongs to a Tag, or else None."""
    discrimination = domain.discriminations.get(discrimination_name or "")
    return discrimination.items if discrimination and discrimination.address is not None else None


def put_text_states(edit: DomainEdit, address: int, tag: TagSettings, items: dict[int, str]) -> TagSettings:
    """Write the texts of `tag`, which links its own discrimination or none. Return `tag` with the link set."""
    name = tag.discrimination
    if name is None:
        candidates = (f"texts-{format_address(address)}{f'-{number}' if number else ''}" for number in count())
        name = next(
            candidate
            for candidate in candidates
            if candidate not in edit.domain.discriminations and not edit.has_document(candidate, Discrimination)
        )
    edit.put(name, Discrimination(dict(sorted(items.items())), address))
    return replace(tag, discrimination=name)

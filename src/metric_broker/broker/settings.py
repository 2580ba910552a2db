"""The rules for changing Group settings, Tag settings and discriminations. These calls may block on the database."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from metric_broker.broker.auth.credentials import require_admin
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges, format_address, format_group, get_group
from metric_broker.model.claims import Permissions, Principal
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.durations import parse_duration
from metric_broker.model.errors import (
    BadRequestError,
    ConflictError,
    ForbiddenError,
    LimitError,
    NotFoundError,
    quote_value,
)
from metric_broker.store.metadata.documents import (
    Discrimination,
    GroupSettings,
    Interpolation,
    TagSettings,
    normalize_labels,
    validate_tag,
)
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.metadata.registry import DomainEdit
from metric_broker.store.metadata.text_states import get_text_states, put_text_states
from metric_broker.store.store import Store

DISCRETE_INTERPOLATIONS = ("previous", "next", "nearest")

Changes = Mapping[str, Any]
"""The fields to set. None clears a field."""
Detail = dict[str, Any]
"""For the audit log: the `old` and `new` values of the fields that changed."""


def get_default_interpolation(address: int) -> Interpolation:
    return "previous" if get_dtype(address).y.is_discrete else "linear"


def _check_interpolation(interpolation: Interpolation, address: int) -> None:
    if get_dtype(address).y.is_discrete and interpolation not in DISCRETE_INTERPOLATIONS:
        raise BadRequestError(
            f'interpolation "{interpolation}" is invalid for {format_address(address)}, which is discrete: '
            'use "previous", "next" or "nearest"'
        )


def can_read_discrimination(permissions: Permissions, discrimination: Discrimination) -> bool:
    return discrimination.address is None or get_group(discrimination.address) in permissions.groups["S"]


def require_text_access(permissions: Permissions, groups: Ranges | int) -> None:
    """The outcome of adding a text state shows which ones the Tag has, so it needs S as reading them does."""
    try:
        permissions.require("S", groups)
    except ForbiddenError as error:
        raise ForbiddenError(f"{error}, which adding `texts` to a Tag needs") from None


def require_discrimination(domain: Domain, permissions: Permissions, name: str) -> Discrimination:
    discrimination = domain.discriminations.get(name)
    if discrimination is None or not can_read_discrimination(permissions, discrimination):
        raise NotFoundError(f"There is no discrimination {quote_value(name)}")
    return discrimination


def check_discrimination_limit(domain: Domain, name: str, uncommitted_count: int = 0) -> None:
    """Raise `LimitError` if `name` would be one shared discrimination too many. Stored ones can always be changed."""
    max_count, stored = limits.SHARED_DISCRIMINATIONS, domain.discriminations
    if name in stored or len(stored) + uncommitted_count < max_count:
        return
    if sum(other.address is None for other in list(stored.values())) + uncommitted_count >= max_count:
        raise LimitError(f"The Domain has reached shared_discriminations={max_count}: delete a discrimination first")


class SettingsService:
    """Acts for one principal. Each method is one transaction, which `precondition` may abort by raising."""

    def __init__(self, store: Store, principal: Principal, precondition: Callable[[], None] | None = None) -> None:
        self._precondition = precondition
        self._store, self._principal, self._permissions = store, principal, principal.permissions

    @contextmanager
    def _edit_domain(self) -> Iterator[DomainEdit]:
        with self._store.registry.edit_domain(self._principal.domain) as edit:
            if self._precondition:
                self._precondition()
            yield edit

    def _has_points(self, address: int) -> bool:
        return bool(self._store.get_domain_store(self._principal.domain).reader.has_points(np.array([address]))[0])

    # Groups

    def update_defaults(self, changes: Changes) -> Detail:
        require_admin(self._principal)
        with self._edit_domain() as edit:
            old = edit.domain.defaults
            edit.put("", new := replace(old, **changes))
        return _describe_change(old, new)

    def update_group(self, group: int, changes: Changes) -> Detail:
        self._permissions.require("W", group)
        with self._edit_domain() as edit:
            old = edit.domain.groups.get(group, GroupSettings())
            new = replace(old, **changes)
            if new.max_points is not None and new.retention_days is None:
                raise BadRequestError(
                    f"max_points ({new.max_points}) needs a retention_days: a Group without one follows the defaults, "
                    "max_points included"
                )
            return _replace_settings(edit, group, old, new)

    def delete_group(self, group: int) -> Detail:
        self._permissions.require("W", group)
        with self._edit_domain() as edit:
            if edit.domain.defaults.is_stricter_than(edit.domain.get_retention(group)):
                raise ConflictError(
                    f"Without its settings, Group {format_group(group)} would follow the defaults and lose points. "
                    "To accept that, PUT retention_days and max_points as null"
                )
            return _replace_settings(edit, group, edit.domain.groups.get(group, GroupSettings()), GroupSettings())

    # Tags

    def update_tags(self, changes_by_address: Mapping[int, Changes]) -> list[Detail]:
        """Apply all changes or none. Beside the settings, `texts` adds text states by state code."""
        for address in changes_by_address:
            get_dtype(address)
        self._require_write(list(changes_by_address))
        details = []
        with self._edit_domain() as edit:
            old_tags = edit.domain.tags.get_many(np.fromiter(changes_by_address, np.int64))
            for (address, changes), old in zip(changes_by_address.items(), old_tags, strict=True):
                try:
                    new = self._apply_tag_changes(edit, address, old, changes)
                except (BadRequestError, ConflictError) as error:
                    raise type(error)(f"Tag {format_address(address)}: {error}") from None
                details.append(_replace_settings(edit, address, old, new))
                if changes.get("texts"):  # the audit log has readers without S
                    details[-1]["text_count"] = len(changes["texts"])
        return details

    def _apply_tag_changes(self, edit: DomainEdit, address: int, old: TagSettings, changes: Changes) -> TagSettings:
        """Return the Tag's new settings. Only its text states are written to `edit`."""
        fields = {
            name: value or {} if name == "labels" else value for name, value in changes.items() if name != "texts"
        }
        new = replace(old, **fields)
        validate_tag_settings(address, new)
        if old.source not in (None, new.source):
            raise ConflictError("source is set already, and a source never changes")
        if new.discrimination != old.discrimination:
            _validate_link(edit.domain, address, new.discrimination)
            if old.discrimination is not None and get_text_states(edit.domain, old.discrimination) is not None:
                if self._has_points(address):
                    raise ConflictError("discrimination holds the text states of its points: purge them first")
                edit.delete(old.discrimination, Discrimination)
        if changes.get("texts"):
            require_text_access(self._permissions, get_group(address))
            new = put_text_states(edit, address, new, _merge_texts(edit.domain, address, new, changes["texts"]))
        return normalize_labels(new)

    def delete_tag(self, address: int) -> Detail:
        """A Tag with points keeps its text states, and its source: that would otherwise start another series."""
        get_dtype(address)
        self._require_write([address])
        with self._edit_domain() as edit:
            old, new = edit.domain.get_tag(address), TagSettings()
            own_name = old.discrimination if get_text_states(edit.domain, old.discrimination) is not None else None
            if self._has_points(address):
                new = TagSettings(source=old.source, discrimination=own_name)
            elif own_name is not None:
                edit.delete(own_name, Discrimination)
            return _replace_settings(edit, address, old, new)

    def _require_write(self, addresses: list[int]) -> None:
        self._permissions.require("W", Ranges.from_spans((group, group) for group in set(map(get_group, addresses))))

    # Discriminations

    def put_discrimination(self, name: str, items: dict[int, str]) -> Detail:
        with self._edit_domain() as edit:
            self._require_writable_discrimination(edit.domain, name)
            check_discrimination_limit(edit.domain, name)
            edit.put(name, Discrimination(items))
            return _describe_items(name, edit.domain.discriminations.get(name, Discrimination({})).items, items)

    def delete_discrimination(self, name: str) -> Detail:
        with self._edit_domain() as edit:
            if linked_addresses := self._require_writable_discrimination(edit.domain, name):
                raise ConflictError(
                    f"The discrimination {quote_value(name)} is linked to {format_address(min(linked_addresses))}: "
                    "unlink it first"
                )
            edit.delete(name, Discrimination)
            return _describe_items(name, require_discrimination(edit.domain, self._permissions, name).items, {})

    def _require_writable_discrimination(self, domain: Domain, name: str) -> list[int]:
        """Return the addresses that link it."""
        if not self._permissions.groups["W"]:
            raise ForbiddenError("Writing a discrimination needs the W claim on some Group")
        linked_addresses: list[int] = domain.tags.find_by_field("discrimination", [name]).tolist()
        self._require_write(linked_addresses)
        if get_text_states(domain, name) is not None:
            raise ConflictError(
                f"The discrimination {quote_value(name)} holds a Tag's text states: add to them with "
                "the Tag's `texts`, or purge and delete the Tag"
            )
        return linked_addresses


def validate_tag_settings(address: int, tag: TagSettings) -> None:
    validate_tag(tag)
    dtype = get_dtype(address)
    if tag.interpolation:
        _check_interpolation(tag.interpolation, address)
    if tag.max_gap is not None and dtype.x.is_time:
        parse_duration(tag.max_gap, "max_gap")
    elif isinstance(tag.max_gap, str) or (tag.max_gap is not None and tag.max_gap <= 0):
        raise BadRequestError(
            f"max_gap must be a number above 0, as the dtype is {dtype.name}; received {quote_value(tag.max_gap)}"
        )


def _require_discrete(address: int, field: str) -> None:
    if not (dtype := get_dtype(address)).y.is_discrete:
        raise BadRequestError(f"{field} needs a discrete Tag (d8 to d64), and the dtype is {dtype.name}")


def _validate_link(domain: Domain, address: int, name: str | None) -> None:
    if name is not None:
        _require_discrete(address, "discrimination")
        if name not in domain.discriminations or get_text_states(domain, name) is not None:
            raise BadRequestError(
                f"discrimination {quote_value(name)} does not exist, or holds another Tag's text states: "
                "create a discrimination first"
            )


def _merge_texts(domain: Domain, address: int, tag: TagSettings, texts: dict[int, str]) -> dict[int, str]:
    _require_discrete(address, "texts")
    old_texts = get_text_states(domain, tag.discrimination)
    if old_texts is None and tag.discrimination is not None:
        raise ConflictError(
            f"texts cannot be added while it links the discrimination {quote_value(tag.discrimination)}"
        )
    merged, max_code = dict(old_texts or {}), np.iinfo(get_dtype(address).y.numpy).max
    for code, text in texts.items():
        if code > max_code:
            raise BadRequestError(f"texts: the key {code} is above {max_code}, the max of the dtype")
        # No text is quoted: a reader of the audit log may lack S.
        if merged.setdefault(code, text) != text:
            raise ConflictError(f"texts: the key {code} already has another text")
    if len(merged) > limits.TEXT_STATES_PER_TAG:
        raise BadRequestError(f"texts would have {len(merged)} entries, and the max is {limits.TEXT_STATES_PER_TAG}")
    return merged


def _replace_settings[Type: (GroupSettings, TagSettings)](edit: DomainEdit, name: int, old: Type, new: Type) -> Detail:
    if new != old and new == type(new)():
        edit.delete(name, type(new))
    elif new != old:
        edit.put(name, new)
    return _describe_change(old, new)


def _describe_change(old: Struct, new: Struct) -> Detail:
    return describe_differences(asdict(old), asdict(new))


def describe_differences(old: Mapping[Any, Any], new: Mapping[Any, Any], max_count: int | None = None) -> Detail:
    names = [name for name in {**old, **new} if old.get(name) != new.get(name)][:max_count]
    return {"old": {str(name): old.get(name) for name in names}, "new": {str(name): new.get(name) for name in names}}


def _describe_items(name: str, old: dict[int, str], new: dict[int, str]) -> Detail:
    return {"discrimination": name, **describe_differences(old, new, max_count=100)}

"""Writes forwarded Tag settings at a centre, without changing the meaning of any point that is stored there."""

import numpy as np
from msgspec.structs import replace

from metric_broker.broker.settings import check_discrimination_limit, validate_tag_settings
from metric_broker.forwarding.protocol import Batch, ForwardedTag
from metric_broker.model import limits
from metric_broker.model.addresses import get_group
from metric_broker.model.claims import Permissions
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.errors import BadRequestError, ConflictError, LimitError, quote_value
from metric_broker.store.metadata.documents import Discrimination, TagSettings
from metric_broker.store.metadata.registry import DomainEdit
from metric_broker.store.metadata.text_states import get_text_states, put_text_states


class SettingsMerge:
    """Applies the Tags of one batch within one edit."""

    def __init__(self, edit: DomainEdit, batch: Batch, permissions: Permissions) -> None:
        self._edit, self._batch, self._permissions = edit, batch, permissions
        self._local_names: dict[str, str] = {}

    def apply_tag(self, tag: ForwardedTag, old: TagSettings, has_points: bool) -> None:
        """Raises `ConflictError`, having changed nothing, if the address has come to mean another series."""
        self._validate_tag(tag)
        new, old_texts = tag.settings, get_text_states(self._edit.domain, old.discrimination)
        texts, shared_name = tag.texts, new.discrimination if tag.texts is None else None
        if has_points:
            # The site has purged and reused the address, and purges are not forwarded.
            if old.source is not None and new.source not in (None, old.source):
                raise ConflictError("it has points of another source: purge them")
            if old_texts is not None:
                merged = old_texts | (texts or {})
                if shared_name is not None or not old_texts.items() <= merged.items():
                    raise ConflictError("it has points with other text states: purge them")
                texts = merged
            new = replace(new, source=new.source or old.source)
        if texts is not None:
            new = replace(new, discrimination=None if old_texts is None else old.discrimination)
            new = new if texts == old_texts else put_text_states(self._edit, tag.address, new, texts)
        else:
            new = replace(new, discrimination=shared_name and self._link_shared(shared_name))
            if old_texts is not None:
                self._edit.delete(old.discrimination or "", Discrimination)
        if new != old and new == TagSettings():
            self._edit.delete(tag.address, TagSettings)
        elif new != old:
            self._edit.put(tag.address, new)

    def _validate_tag(self, tag: ForwardedTag) -> None:
        validate_tag_settings(tag.address, tag.settings)
        name = tag.settings.discrimination
        if (name is not None or tag.texts is not None) and not get_dtype(tag.address).y.is_discrete:
            raise BadRequestError("A Tag that is not discrete has a discrimination")
        if tag.texts is None and name is not None and name not in self._batch.discriminations:
            raise BadRequestError(f"The batch lacks the discrimination {quote_value(name)}")
        if len(tag.texts or ()) > limits.TEXT_STATES_PER_TAG:
            raise BadRequestError(f"A Tag has over {limits.TEXT_STATES_PER_TAG} text states")
        if any(len(text) > limits.TEXT_STATE_CHARACTERS for text in (tag.texts or {}).values()):
            raise BadRequestError(f"A Tag has a text state of over {limits.TEXT_STATE_CHARACTERS} characters")

    def _link_shared(self, name: str) -> str:
        """Return the name under which this server has the sender's discrimination `name`."""
        if name not in self._local_names:
            suffix = f"@{self._batch.sender[:8]}"
            candidates = name, name[: limits.DISCRIMINATION_NAME_CHARACTERS - len(suffix)] + suffix
            items = self._batch.discriminations[name]
            local_name = next((option for option in candidates if self._store_shared(option, items)), None)
            if local_name is None:
                raise ConflictError(f"the discrimination {quote_value(candidates[1])} has other items: delete it")
            self._local_names[name] = local_name
        return self._local_names[name]

    def _store_shared(self, name: str, items: dict[int, str]) -> bool:
        """Return whether the discrimination `name` has `items`, after writing it if it is new or the sender's own."""
        domain, sender = self._edit.domain, self._batch.sender
        if self._edit.has_document(name, Discrimination):
            return False
        if old := domain.discriminations.get(name):
            if old.address is None and old.items == items:
                return True
            linking_groups = get_group(domain.tags.find_by_field("discrimination", [name]))
            if old.sender != sender or not np.all(self._permissions.groups["W"].mask(linking_groups)):
                return False
        try:
            check_discrimination_limit(
                domain, name, len(set(self._local_names.values()) - domain.discriminations.keys())
            )
        except LimitError as error:
            raise ConflictError(str(error)) from None
        self._edit.put(name, Discrimination(items, sender=sender))
        return True

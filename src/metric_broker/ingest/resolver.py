"""The one way from a source to its address, and from a text to its state code."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, count
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from metric_broker.ingest.free_addresses import FreeAddressFinder
from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges, get_group
from metric_broker.model.claims import Principal
from metric_broker.model.dtypes import TAGS_PER_DTYPE, Dtype, get_dtype_code, parse_dtype
from metric_broker.model.errors import ConflictError
from metric_broker.model.text_states import TEXT_STATE_DTYPE, get_text_error, is_storable_text
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.metadata.documents import TagSettings, validate_tag
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.metadata.registry import DomainEdit
from metric_broker.store.metadata.text_states import get_text_states, put_text_states
from metric_broker.store.store import Store

log = logging.getLogger(__name__)

UNRESOLVED = -1

_TEXT_DTYPE = parse_dtype(TEXT_STATE_DTYPE)
_TAGS_PER_TRANSACTION = 4096
"""Bounds how long an allocation delays the commits of points."""
_MAX_LOGGED_SOURCES = 100_000


class SourceResolver:
    """Thread-safe. Every method may block on the database."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._finders: WeakKeyDictionary[DomainStore, FreeAddressFinder] = WeakKeyDictionary()
        self._logged_sources: set[int] = set()
        self.skipped_text_count = 0
        """Points, not distinct texts: the callers add to it."""

    @staticmethod
    def find(domain: Domain, groups: Ranges, dtype: Dtype, sources: Sequence[str]) -> Ints:
        """Return the lowest address of `dtype` in `groups` that each source has, or `UNRESOLVED`."""
        indexes, matches = domain.tags.find_by_source(sources)
        is_eligible = (get_dtype_code(matches) == dtype.code) & groups.mask(get_group(matches))
        addresses = np.full(len(sources), UNRESOLVED)
        np.minimum.at(addresses.view(np.uint64), indexes[is_eligible], matches[is_eligible].view(np.uint64))
        return addresses

    def resolve(
        self,
        principal: Principal,
        groups: Ranges,
        dtype: Dtype,
        sources: Sequence[TagSettings],
        max_new_tags: int | None = None,
        *,
        all_or_none: bool = False,
    ) -> Ints:
        """Return the address of each `source`. A new one gets the first free Tag, with these settings.

        Where no Tag is left, or past `max_new_tags`, the address is `UNRESOLVED`; with `all_or_none` that raises
        `ConflictError` instead. Also raises `ForbiddenError` without P on `groups`, and what `validate_tag` raises.
        """
        principal.permissions.require("P", groups)
        domain_store = self._store.get_domain_store(principal.domain)
        source_texts = [settings.source or "" for settings in sources]
        addresses = self.find(domain_store.domain, groups, dtype, source_texts)
        missing = (addresses == UNRESOLVED).nonzero()[0].tolist()
        if not missing:
            return addresses
        new_tags: dict[str, TagSettings] = {}
        for index in missing:
            new_tags.setdefault(source_texts[index], sources[index])
        requested = list(new_tags.values())[:max_new_tags]
        free_count = len(self._find_free(domain_store, groups, dtype, len(requested)))
        if not all_or_none or free_count == len(requested):
            prepared = [_prepare_tag(tag) for tag in requested[:free_count]]
            for batch in batched(prepared, _TAGS_PER_TRANSACTION, strict=False):
                self._allocate_tags(domain_store, groups, dtype, batch)
        addresses[missing] = self.find(domain_store.domain, groups, dtype, [source_texts[index] for index in missing])
        if all_or_none and (addresses == UNRESOLVED).any():
            raise ConflictError(
                f"{len(new_tags)} new sources need a {dtype.name} Tag, and groups {groups.to_text()[:100]} has "
                f"{free_count} left: a Group has {TAGS_PER_DTYPE} of each dtype, so give a wider range of Groups"
            )
        return addresses

    def _find_free(self, domain_store: DomainStore, groups: Ranges, dtype: Dtype, max_count: int) -> Ints:
        return self._finders.setdefault(domain_store, FreeAddressFinder()).find(domain_store, groups, dtype, max_count)

    def _allocate_tags(
        self, domain_store: DomainStore, groups: Ranges, dtype: Dtype, tags: Sequence[TagSettings]
    ) -> None:
        with self._store.registry.edit_domain(domain_store.domain.name) as edit:
            # Another thread or node may have allocated some meanwhile.
            addresses = self.find(edit.domain, groups, dtype, [tag.source or "" for tag in tags])
            missing = (addresses == UNRESOLVED).nonzero()[0].tolist()
            free_addresses = self._find_free(domain_store, groups, dtype, len(missing)).tolist()
            for address, index in zip(free_addresses, missing, strict=False):
                edit.put(address, tags[index])

    # Text states

    def resolve_texts(
        self,
        principal: Principal,
        groups: Ranges,
        sources: Sequence[TagSettings],
        texts: Sequence[str],
        max_new_tags: int | None = None,
    ) -> tuple[Ints, Ints]:
        """Return the address of each source and the state code of its text, or `UNRESOLVED` twice if that is skipped.

        A source gets a Tag only for a text that can be stored. A source's first skipped text is logged.
        """
        storable = [index for index, text in enumerate(texts) if is_storable_text(text)]
        addresses = np.full(len(texts), UNRESOLVED)
        addresses[storable] = self.resolve(
            principal, groups, _TEXT_DTYPE, [sources[index] for index in storable], max_new_tags
        )
        codes = self.encode_texts(principal, addresses, texts)
        for index in (codes == UNRESOLVED).nonzero()[0].tolist():
            reason = get_text_error(texts[index]) or (
                f"no {TEXT_STATE_DTYPE} Tag is left"
                if addresses[index] == UNRESOLVED
                else f"its Tag has {limits.TEXT_STATES_PER_TAG} texts already, or links a shared discrimination"
            )
            self.log_skipped_text(principal.domain, sources[index].source or "", reason)
        return np.where(codes == UNRESOLVED, UNRESOLVED, addresses), codes

    def encode_texts(self, principal: Principal, addresses: Ints, texts: Sequence[str]) -> Ints:
        """Return the state code of each text on its Tag, or `UNRESOLVED`. `addresses` is a result of `resolve`."""
        domain = self._store.get_domain_store(principal.domain).domain
        indexes_by_address: defaultdict[int, list[int]] = defaultdict(list)
        for index, address in enumerate(addresses.tolist()):
            if address != UNRESOLVED and is_storable_text(texts[index]):
                indexes_by_address[address].append(index)
        codes = np.full(len(texts), UNRESOLVED)
        growing = _assign_codes(domain, indexes_by_address, texts, codes, None)
        for batch in batched(growing, _TAGS_PER_TRANSACTION // 4, strict=False):
            with self._store.registry.edit_domain(domain.name) as edit:
                _assign_codes(domain, {address: indexes_by_address[address] for address in batch}, texts, codes, edit)
        return codes

    def log_skipped_text(self, domain_name: str, source: str, reason: str) -> None:
        """Log once for each source."""
        source_hash = hash((domain_name, source))
        if source_hash not in self._logged_sources and len(self._logged_sources) < _MAX_LOGGED_SOURCES:
            self._logged_sources.add(source_hash)
            log.warning("Domain %s: skipping texts of the source %r: %s", domain_name, source, reason)


def _prepare_tag(tag: TagSettings) -> TagSettings:
    validate_tag(tag)
    return tag if tag.name is not None else replace(tag, name=tag.source)


def _assign_codes(
    domain: Domain, indexes_by_address: dict[int, list[int]], texts: Sequence[str], codes: Ints, edit: DomainEdit | None
) -> list[int]:
    """Fill in `codes`, and return the addresses that have capacity for a new text. Only with `edit` is it added."""
    growing = []
    tags = domain.tags.get_many(np.fromiter(indexes_by_address, np.int64))
    for (address, indexes), tag in zip(indexes_by_address.items(), tags, strict=True):
        discrimination = domain.discriminations.get(tag.discrimination or "")
        items = dict(discrimination.items) if discrimination else {}
        code_by_text = {text: code for code, text in reversed(items.items())}
        is_shared = discrimination is not None and get_text_states(domain, tag.discrimination) is None
        new_texts = list(dict.fromkeys(texts[index] for index in indexes if texts[index] not in code_by_text))
        if not is_shared and (new_texts := new_texts[: max(limits.TEXT_STATES_PER_TAG - len(items), 0)]):
            growing.append(address)
            if edit:
                free_codes = (code for code in count(1) if code not in items)
                for text, code in zip(new_texts, free_codes, strict=False):
                    items[code], code_by_text[text] = text, code
                if (linked := put_text_states(edit, address, tag, items)) != tag:
                    edit.put(address, linked)
        codes[indexes] = [code_by_text.get(texts[index], UNRESOLVED) for index in indexes]
    return growing

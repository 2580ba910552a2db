"""One Domain's documents, held in memory and brought up to date from the `documents` table."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.store.database.interface import Database, Row, Transaction
from metric_broker.store.deletions import Sweep
from metric_broker.store.forwarding.documents import FORWARDS
from metric_broker.store.metadata.documents import (
    DOCUMENT_TYPES,
    Discrimination,
    DocumentKind,
    GroupSettings,
    Key,
    Retention,
    TagSettings,
)
from metric_broker.store.metadata.tag_table import TagTable

_TAGS_PER_UPDATE = 4096
"""Bounds how long the Tag table's lock is held."""
_MIN_RETIRED_ROWS_TO_RELOAD = 10_000
_MAX_CACHED_TAGS = 1024
_TAG_DECODER = msgspec.json.Decoder(list[TagSettings | None])
_NO_BODIES: dict[str, str] = {}


class Domain:
    """Other threads change the dicts in place, so copy one before iterating over it."""

    def __init__(self, database: Database, domain_id: int, name: str) -> None:
        self.id, self.name, self.version = domain_id, name, 0
        self._tables: dict[str, dict[Any, Any]] = {kind: {} for kind in DOCUMENT_TYPES}
        self.keys: dict[int, Key] = self._tables["key"]
        self.groups: dict[int, GroupSettings] = self._tables["group"]
        self.discriminations: dict[str, Discrimination] = self._tables["discrimination"]
        self.key_ids_by_hash: dict[str, int] = {}
        self.tags_version = 0
        """Increases after any Tag's settings have changed."""
        self.tag_deletion_count = 0
        """Increases after any Tag's settings have been deleted."""
        self.released_addresses: list[int] = []
        """Append-only: see `ReleaseWatcher`."""
        self._database = database
        self._tags: TagTable | None = None
        self._tag_cache: dict[int, TagSettings] = {}
        self._bodies: dict[str, dict[str, str]] = {}
        """The JSON of each `DocumentKind`'s documents. An inner dict is replaced, never changed."""
        self._decoded: dict[str, tuple[dict[str, str], dict[str, Any]]] = {}
        self._lock, self._load_lock = threading.Lock(), threading.Lock()

    @property
    def defaults(self) -> Retention:
        defaults: Retention = self._tables["defaults"].get("", Retention())
        return defaults

    def get_retention(self, group: int) -> Retention:
        return self.groups.get(group, GroupSettings()).retention or self.defaults

    def build_sweep(self, today: int) -> Sweep:
        """Retention is suspended in the Groups in which a forward has points to send."""
        groups = {group: own for group, settings in list(self.groups.items()) if (own := settings.retention)}
        unlimited = Retention()
        for forward in self.get_documents(FORWARDS).values():
            unsent = forward.get_unsent_groups(today)
            groups |= {group: unlimited for group in unsent if groups.get(group, self.defaults) != unlimited}
        return Sweep(today, self.defaults, groups)

    def get_documents[Document](self, kind: DocumentKind[Document]) -> Mapping[str, Document]:
        """Return a snapshot by name. The mapping, and each document, stays the same object until it changes."""
        bodies = self._bodies.get(kind.name, _NO_BODIES)
        old_bodies, documents = self._decoded.get(kind.name, ({}, {}))
        if bodies is not old_bodies:
            documents = {
                name: documents[name] if old_bodies.get(name) == body else kind.decode(body)
                for name, body in sorted(bodies.items())
            }
            self._decoded[kind.name] = bodies, documents
        return documents

    # Tags

    @property
    def tags(self) -> TagTable:
        """The first access reads them from the database, and may block."""
        return self._tags or self.load_tags()

    def get_tag(self, address: int) -> TagSettings:
        """Return a Tag's settings. Recent results are cached, so the caller must not change their labels."""
        # Taken before the read: an update replaces the cache, and so discards what is added here too late.
        cache = self._tag_cache
        if (tag := cache.get(address)) is None:
            if len(cache) >= _MAX_CACHED_TAGS:
                cache.clear()
            tag = cache[address] = self.tags.get_many(np.array([address]))[0]
        return tag

    def load_tags(self) -> TagTable:
        """Read the Tags unless they are loaded, or reload them to free the rows that changes have retired."""
        if self._tags and not _is_mostly_retired(self._tags):
            return self._tags
        with self._load_lock:
            if self._tags and not _is_mostly_retired(self._tags):
                return self._tags
            tags, start_version = TagTable(), self.version
            for rows in read_tag_rows(self._database, self.id):
                tags.update(*_decode_tags(rows))
            with self._lock:
                changes = self._read_changes(self._database, start_version, with_tags=True)
                # Only the old table can tell which sources were released by changes that have not been applied yet.
                for table in filter(None, (self._tags, tags)):
                    self._update_tags(table, changes)
                self._tags, self._tag_cache = tags, {}
            return tags

    def compact_tags(self) -> None:
        if self._tags and _is_mostly_retired(self._tags):
            self.load_tags()

    def _update_tags(self, tags: TagTable, rows: Iterable[Row]) -> None:
        for batch in batched((row[1:] for row in rows if row[0] == "tag"), _TAGS_PER_UPDATE, strict=False):
            addresses, settings = _decode_tags(batch)
            self.released_addresses += tags.update(addresses, settings).tolist()
            self.tag_deletion_count += settings.count(None)
            self._tag_cache = {}
            self.tags_version += 1

    # Catching up

    def catch_up(self, transaction: Transaction, version: int) -> None:
        """Apply what has been committed, up to at least `version`."""
        if self.version < version:
            with self._lock:
                if self.version < version:
                    self._apply_rows(self._read_changes(transaction, self.version, with_tags=bool(self._tags)), version)

    def apply_commit(self, rows: Sequence[Row], version: int) -> None:
        """Apply the `(kind, name, version, body)` rows that this process has committed as `version`."""
        with self._lock:
            if self.version == version - 1:
                self._apply_rows(rows, version)

    def _read_changes(self, transaction: Transaction, after_version: int, *, with_tags: bool) -> list[Row]:
        sql = "SELECT kind, name, version, body FROM documents WHERE domain = ? AND version > ?"
        if not with_tags and not after_version:
            # Two ranges of the primary key, so that start-up does not visit every Tag.
            sql = "SELECT kind, name, version, body FROM documents WHERE domain = ? AND kind"
            return transaction.query(f"{sql} < 'tag' UNION ALL {sql} > 'tag'", self.id, self.id)
        return transaction.query(sql if with_tags else f"{sql} AND kind <> 'tag'", self.id, after_version)

    def _apply_rows(self, rows: Sequence[Row], version: int) -> None:
        changed_bodies: defaultdict[str, dict[str, str | None]] = defaultdict(dict)
        for kind, name, _, body in rows:
            if kind not in DOCUMENT_TYPES:
                changed_bodies[kind][msgspec.json.decode(name)] = body
            elif kind != "tag":
                document = body and msgspec.json.decode(body, type=DOCUMENT_TYPES[kind])
                self._apply_document(kind, msgspec.json.decode(name), document)
        for kind, changes in changed_bodies.items():
            merged = {**self._bodies.get(kind, _NO_BODIES), **changes}
            self._bodies[kind] = {name: body for name, body in merged.items() if body is not None}
        # After the discriminations, so that no Tag links one that is not there yet.
        if self._tags:
            self._update_tags(self._tags, rows)
        self.version = max(version, max((row[2] for row in rows), default=0))

    def _apply_document(self, kind: str, name: Any, new: Any) -> None:
        table = self._tables[kind]
        old: Any = table.get(name)
        if new is None:
            table.pop(name, None)
        else:
            table[name] = new
        if isinstance(new, Key):
            self.key_ids_by_hash[new.hash] = name
        if isinstance(old, Key) and (new is None or new.hash != old.hash):
            del self.key_ids_by_hash[old.hash]
        is_text_states = isinstance(old, Discrimination) and old.address is not None
        if is_text_states and (new is None or not old.items.items() <= new.items.items()):
            self.released_addresses.append(old.address)


def read_tag_rows(transaction: Transaction, domain_id: int) -> Iterator[list[Row]]:
    """Yield the `(name, version, body)` rows of a Domain's Tags, in batches."""
    sql = "SELECT name, version, body FROM documents WHERE domain = ? AND kind = 'tag' AND name > ? ORDER BY name"
    last_name = ""
    while rows := transaction.query(f"{sql} LIMIT {_TAGS_PER_UPDATE}", domain_id, last_name):
        yield rows
        last_name = rows[-1][0]


def _decode_tags(rows: Sequence[Row]) -> tuple[Ints, list[TagSettings | None]]:
    """Decode `(name, version, body)` rows."""
    addresses = np.array([int(name) for name, _, _ in rows], np.int64)
    return addresses, _TAG_DECODER.decode(f"[{','.join([body or 'null' for _, _, body in rows])}]")


def _is_mostly_retired(tags: TagTable) -> bool:
    return tags.row_count - tags.live_count > max(tags.live_count, _MIN_RETIRED_ROWS_TO_RELOAD)


class ReleaseWatcher:
    """Tells a cache of addresses or state codes which Tags have lost their source or their text states."""

    def __init__(self, domain: Domain) -> None:
        self._log = domain.released_addresses
        self._position = len(self._log)

    def poll(self) -> Callable[[Ints], NDArray[np.bool_]] | None:
        """Return a test for the addresses released since the last call, or None if there are none."""
        released = self._log[self._position :]
        if not released:
            return None
        self._position += len(released)
        return lambda addresses: np.isin(addresses, released)

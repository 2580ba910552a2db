"""The checkpoint of a Domain's MQTT state. With the journal records after it, it gives the current state.

`Journal.trim_until` keeps those records.

A write takes many transactions. It adds a version of each changed value, which readers ignore until the last of those
advances the position, and then deletes the older versions. A complete version from an interrupted write may become
current later. That is harmless: it was the value at its position, and any later change has a newer version.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, chain, groupby, pairwise, starmap
from operator import attrgetter, itemgetter
from typing import NamedTuple

from metric_broker.store.database.interface import Database, Transaction, build_placeholders, insert_rows
from metric_broker.store.integrity import checksum
from metric_broker.store.journal.journal import JournalPosition

_ROWS_PER_STATEMENT = 500
_TRANSACTION_BYTES = 1 << 20
_ROW_OVERHEAD_BYTES = 512
_PART_KEY = "kind, name, position, write_id, part"
_get_key = attrgetter("kind", "name")


class _Part(NamedTuple):
    """A row of `mqtt_state`. An empty one marks a deleted value."""

    kind: str
    name: str
    position: int
    write_id: int
    """Random, as two nodes may write at one position."""
    number: int
    size_bytes: int
    data: bytes = b""


def list_domains(database: Database) -> list[str]:
    """Return the names of the Domains that have used MQTT."""
    return [name for (name,) in database.query("SELECT name FROM mqtt_checkpoints JOIN domains ON id = domain")]


class MqttCheckpoint:
    def __init__(self, database: Database, domain_id: int) -> None:
        self._database, self._domain_id = database, domain_id
        self._keys_to_clean: set[tuple[str, str]] = set()
        """Those that may have obsolete versions, which the next `write` deletes."""

    def read_position(self, transaction: Transaction) -> JournalPosition | None:
        rows = transaction.query("SELECT seq, position FROM mqtt_checkpoints WHERE domain = ?", self._domain_id)
        return JournalPosition(*rows[0]) if rows else None

    def create(self) -> None:
        """Start an empty checkpoint unless one exists. Call before the Domain's first MQTT record."""
        if self.read_position(self._database) is None:
            with self._database.write() as transaction:
                transaction.query(
                    "INSERT INTO mqtt_checkpoints SELECT id, checkpoint_seq, checkpoint_position FROM domains"
                    " WHERE id = ? ON CONFLICT DO NOTHING",
                    self._domain_id,
                )

    def read_rows(self, transaction: Transaction) -> Iterator[tuple[str, str, bytes | None]]:
        """Yield the kind, name and data of each value. The data of a corrupt one is None.

        `transaction` must be a snapshot if a checkpoint can be written meanwhile.
        """
        if not (position := self.read_position(transaction)):
            return
        for key, group in groupby(self._scan_parts(transaction), _get_key):
            parts = list(group)
            current_parts = _select_current_parts(parts, position)
            data = b"".join(part.data for part in current_parts)
            if not data or len(current_parts) < len(parts):
                self._keys_to_clean.add(key)
            if data:
                yield *key, data[: -checksum.SIZE] if checksum.has_valid_checksum(data) else None

    def write(self, position: JournalPosition, rows: Mapping[tuple[str, str], bytes | None]) -> None:
        """Advance to `position`, unless another node has reached it. None deletes a value.

        `rows` must include all that changed between the stored checkpoint and `position`.
        """
        self._keys_to_clean.update(rows)
        batches = _batch_parts(_split_values(rows, position.position, secrets.randbits(63)))
        for parts, next_parts in pairwise(chain(batches, [None])):
            with self._database.write() as transaction:
                # Locks the row, so that no part is ever added at or before the stored position.
                sql = "UPDATE mqtt_checkpoints SET seq = seq WHERE domain = ? AND position < ? RETURNING 1"
                if not transaction.query(sql, self._domain_id, position.position):
                    break
                insert_rows(transaction, "mqtt_state", [(self._domain_id, *p[:5], p.data) for p in parts or ()])
                if next_parts is None:
                    sql = "UPDATE mqtt_checkpoints SET seq = ?, position = ? WHERE domain = ?"
                    transaction.query(sql, *position, self._domain_id)
        for parts in filter(None, _batch_parts(self._find_obsolete_parts())):
            self._delete_parts(parts)
        self._keys_to_clean.clear()

    def _scan_parts(self, transaction: Transaction) -> Iterator[_Part]:
        sql = (
            f"SELECT {_PART_KEY}, length(data), data FROM mqtt_state WHERE domain = ? AND ({_PART_KEY}) > (?,?,?,?,?)"
            f" ORDER BY {_PART_KEY} LIMIT {_ROWS_PER_STATEMENT}"
        )
        cursor = ("", "", 0, 0, 0)
        while rows := transaction.query(sql, self._domain_id, *cursor):
            yield from starmap(_Part, rows)
            cursor = rows[-1][:5]

    def _find_obsolete_parts(self) -> Iterator[_Part]:
        """A deletion marker follows the parts that it hides, so that a crash cannot expose them."""
        if not (position := self.read_position(self._database)):
            return
        for kind, keys in groupby(sorted(self._keys_to_clean), itemgetter(0)):
            for names in batched(map(itemgetter(1), keys), _ROWS_PER_STATEMENT, strict=False):
                sql = (
                    f"SELECT {_PART_KEY}, length(data) FROM mqtt_state WHERE domain = ? AND kind = ?"
                    f" AND name IN {build_placeholders(len(names))} AND position <= ? ORDER BY {_PART_KEY}"
                )
                rows = self._database.query(sql, self._domain_id, kind, *names, position.position)
                for _, group in groupby(starmap(_Part, rows), _get_key):
                    parts = list(group)
                    current_parts = _select_current_parts(parts, position)
                    yield from (part for part in parts if part not in current_parts)
                    yield from (part for part in current_parts if not part.size_bytes)

    def _delete_parts(self, parts: list[_Part]) -> None:
        names_by_version = defaultdict[tuple[str, int, int, int], list[str]](list)
        for part in parts:
            names_by_version[part.kind, part.position, part.write_id, part.number].append(part.name)
        sql = "DELETE FROM mqtt_state WHERE domain = ? AND kind = ? AND position = ? AND write_id = ? AND part = ?"
        with self._database.write() as transaction:
            for version, names in names_by_version.items():
                transaction.query(
                    f"{sql} AND name IN {build_placeholders(len(names))}", self._domain_id, *version, *names
                )


def _split_values(rows: Mapping[tuple[str, str], bytes | None], position: int, write_id: int) -> Iterator[_Part]:
    """Part 0 of each value comes last, so its presence shows that the version is complete."""
    for (kind, name), value in rows.items():
        data = checksum.append_checksum(value) if value else b""
        for start in reversed(range(0, len(data) or 1, _TRANSACTION_BYTES)):
            part = data[start : start + _TRANSACTION_BYTES]
            yield _Part(kind, name, position, write_id, start // _TRANSACTION_BYTES, len(part), part)


def _batch_parts(parts: Iterable[_Part]) -> Iterator[list[_Part]]:
    """Yield the parts of each transaction: at least one list, which is empty if `parts` is."""
    batch, batch_bytes = list[_Part](), 0
    for part in parts:
        row_bytes = len(part.name) + part.size_bytes + _ROW_OVERHEAD_BYTES
        if batch and batch_bytes + row_bytes > _TRANSACTION_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(part)
        batch_bytes += row_bytes
    yield batch


def _select_current_parts(parts: list[_Part], checkpoint: JournalPosition) -> list[_Part]:
    """Return the newest complete version at or before `checkpoint`, from the sorted `parts` of one key."""
    versions = [(p.position, p.write_id) for p in parts if p.number == 0 and p.position <= checkpoint.position]
    current_version = max(versions, default=None)
    return [part for part in parts if (part.position, part.write_id) == current_version]

"""Checks every checksum, and that rows agree with the blobs that they describe. A server may be running."""

from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from metric_broker.model.addresses import MAX_ADDRESS, format_address
from metric_broker.model.errors import UnavailableError
from metric_broker.store.audit import audit_log
from metric_broker.store.blocks import block_codec, chunk_codec, index_repair
from metric_broker.store.blocks.block_codec import Block
from metric_broker.store.blocks.chunk_codec import Chunk
from metric_broker.store.blocks.chunk_table import CHUNK_COLUMNS
from metric_broker.store.blocks.series_index import IS_STALE, Page, SeriesIndex
from metric_broker.store.blocks.storage import Storage
from metric_broker.store.database.interface import Database, Row, scan_table
from metric_broker.store.database.schema import FORMAT_VERSION
from metric_broker.store.integrity import checksum
from metric_broker.store.integrity.corrupt_ranges import Extent, load_corrupt_ranges
from metric_broker.store.journal.journal import JournalEntry
from metric_broker.store.mqtt_checkpoint import MqttCheckpoint

_ROWS_PER_READ = 64


def find_corruption(database: Database, format_version: int = FORMAT_VERSION) -> Iterator[str]:
    """Yield a message for each fault. Nothing is written."""
    checks = [
        _check_journal,
        _check_chunks,
        *([_check_blocks_and_index, _check_mqtt] if format_version > 1 else []),
        _check_audit,
    ]
    for domain_id, name in database.query("SELECT id, name FROM domains ORDER BY name"):
        for check in checks:
            yield from (f"Domain {name}: {message}" for message in check(database, domain_id))


def accept_losses(database: Database) -> int:
    """Let queries treat the points of corrupt ranges and blocks as never published. Return how many there were."""
    corrupt_blocks = [
        (domain_id, block_id)
        for rows in scan_table(database, "blocks", "domain, id", "domain, id, data", _ROWS_PER_READ)
        for domain_id, block_id, data in rows
        if data and not checksum.has_valid_checksum(data)
    ]
    with database.write() as transaction:
        # Only emptied: deleting a block must change the index, which a running server owns.
        for block_key in corrupt_blocks:
            transaction.query(
                "UPDATE blocks SET point_count = 0, data = ? WHERE domain = ? AND id = ?", b"", *block_key
            )
        return len(corrupt_blocks) + len(transaction.query("DELETE FROM losses RETURNING domain"))


def _scan_rows(database: Database, domain_id: int, table: str, sort_key: str, columns: str) -> Iterator[Row]:
    return chain.from_iterable(scan_table(database, table, sort_key, columns, _ROWS_PER_READ, domain_id))


def _check_journal(database: Database, domain_id: int) -> Iterator[str]:
    for row in _scan_rows(database, domain_id, "journal", "seq, position", ", ".join(JournalEntry._fields)):
        if not (entry := JournalEntry(*row)).is_intact:
            yield entry.describe_corruption()


def _check_chunks(database: Database, domain_id: int) -> Iterator[str]:
    for chunk in map(Chunk._make, _scan_rows(database, domain_id, "chunks", "address, last_x", CHUNK_COLUMNS)):
        if chunk.is_intact:
            x, y, day = chunk_codec.decode_chunk(chunk)
            if (x[0], x[-1], y[-1], len(x), int(day.min()), int(day.max())) == chunk[1:7]:
                continue
        extent = Extent(chunk.address, chunk.address, chunk.first_x, chunk.last_x)
        yield str(extent.build_corruption_error(is_purgeable=True))
    yield from (str(extent.build_corruption_error()) for extent in load_corrupt_ranges(database, domain_id))


def _check_blocks_and_index(database: Database, domain_id: int) -> Iterator[str]:
    unreadable: list[Extent] = []
    for block in map(Block._make, _scan_rows(database, domain_id, "blocks", "id", ", ".join(Block._fields))):
        if checksum.has_valid_checksum(block.data):
            addresses, _, x, _, day = block_codec.decode_blocks([block.data])[0]
            if (addresses[0], addresses[-1], *map(int, (x.min(), x.max(), day.min(), day.max())), len(x)) == block[:-1]:
                continue
        unreadable.append(Extent(*block[:4]))
        if block.data:
            yield str(unreadable[-1].build_corruption_error())
    for start, blob in _scan_rows(database, domain_id, "series_pages", "first_address", "first_address, data"):
        if not checksum.has_valid_checksum(blob):
            yield f"The series index page at {format_address(start)} is corrupt. The server rebuilds it when it starts"
    storage = Storage(database, domain_id)
    for start, stop in pairwise([*storage.snapshot.series_index.pages, MAX_ADDRESS + 1]):
        yield from _check_index_range(storage, start, stop - 1, unreadable)


def _check_index_range(storage: Storage, first_address: int, last_address: int, unreadable: list[Extent]) -> list[str]:
    """Compare until the comparison succeeds, or a running server has changed nothing during it."""
    while True:
        version = storage.snapshot.version
        try:
            messages = _compare_index_range(storage, first_address, last_address, unreadable)
        except UnavailableError:
            if storage.snapshot.version == version:
                raise
            continue
        if messages:
            storage.reload()
        if not messages or storage.snapshot.version == version:
            return messages


def _compare_index_range(
    storage: Storage, first_address: int, last_address: int, unreadable: list[Extent]
) -> list[str]:
    _, index, blocks = storage.snapshot
    measured = storage.measure_series(storage.database, blocks, first_address, last_address)
    index_repair.read_last_y(storage, measured)
    addresses = np.union1d(measured["address"], index.list_addresses(first_address, last_address))
    expected, rows = SeriesIndex({0: Page.from_rows(measured)}).get_rows(addresses), index.get_rows(addresses)
    is_checked = rows["flags"] & IS_STALE == 0
    for extent in unreadable:
        is_checked &= ~extent.covers(addresses)
    has_wrong_count = (rows["count"] != expected["count"]) | (rows["block_count"] != expected["block_count"])
    has_wrong_ends = rows["chunk_last_x"] < expected["chunk_last_x"]
    for name in ("first_x", "last_x", "last_y"):
        has_wrong_ends |= rows[name] != expected[name]
    return [
        f"The series index has a wrong {subject} for {format_address(address)}"
        for subject, is_wrong in (("point count", has_wrong_count), ("first or last point", has_wrong_ends))
        for address in addresses[is_wrong & is_checked].tolist()
    ]


def _check_audit(database: Database, domain_id: int) -> Iterator[str]:
    sort_key, columns = "last_time, group_number, position", "group_number, first_time, last_time, data"
    for group, first_time, last_time, data in _scan_rows(database, domain_id, "audit", sort_key, columns):
        if not checksum.has_valid_checksum(data):
            yield str(audit_log.build_corruption_error(group, first_time, last_time))


def _check_mqtt(database: Database, domain_id: int) -> Iterator[str]:
    with database.read() as snapshot:
        rows = MqttCheckpoint(database, domain_id).read_rows(snapshot)
        corrupt_keys = [(kind, name) for kind, name, data in rows if data is None]
    for kind, name in corrupt_keys:
        yield f"The MQTT {kind} {name!r} is corrupt: the server discards it, with any session that needs it"

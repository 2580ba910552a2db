"""Copies an embedded database into an empty PostgreSQL database."""

import hashlib
from collections.abc import Iterator

import msgspec

from metric_broker.model.errors import ConflictError, CorruptionError
from metric_broker.store.database.interface import Database, Row, Transaction, insert_rows, scan_table

_BLOB_ROWS_PER_BATCH, _NARROW_ROWS_PER_BATCH = 64, 2000
_LIST_TABLES = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%'"


def transfer_database(source: Database, target: Database) -> dict[str, int]:
    """Copy every table of the SQLite `source` in one transaction, and return each table's row count.

    Raises `CorruptionError`, with nothing copied, if a table reads back differently from `target`.
    """
    row_counts = {}
    with source.read() as snapshot, target.write() as transaction:
        if transaction.query("SELECT 1 FROM domains LIMIT 1"):
            raise ConflictError("The database holds Domains already: migrate into an empty one, before starting a node")
        for (table,) in snapshot.query(_LIST_TABLES):
            row_counts[table], fingerprint = 0, 0
            for rows in _read_batches(snapshot, table, snapshot):
                insert_rows(transaction, table, rows)
                row_counts[table] += len(rows)
                fingerprint += _compute_fingerprint(rows)
            is_complete = snapshot.query(f"SELECT count(*) FROM {table}") == [(row_counts[table],)]
            copied_fingerprint = sum(map(_compute_fingerprint, _read_batches(transaction, table, snapshot)))
            if not is_complete or copied_fingerprint != fingerprint:
                raise CorruptionError(f"The table {table} read back differently, so nothing was migrated")
    return row_counts


def _read_batches(source: Transaction, table: str, sqlite_schema: Transaction) -> Iterator[list[Row]]:
    columns = sqlite_schema.query("SELECT name, type, pk FROM pragma_table_info(?) ORDER BY pk", table)
    primary_key = ", ".join(name for name, _, key_position in columns if key_position)
    has_blob = any(column_type == "BLOB" for _, column_type, _ in columns)
    batch_size = _BLOB_ROWS_PER_BATCH if has_blob else _NARROW_ROWS_PER_BATCH
    return scan_table(source, table, primary_key, f"{table}.*", batch_size)


def _compute_fingerprint(rows: list[Row]) -> int:
    """Return an order-independent hash, because the two databases collate text differently."""
    return sum(int.from_bytes(hashlib.sha256(msgspec.msgpack.encode(row)).digest()) for row in rows)

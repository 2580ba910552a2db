"""The interface that the store requires of a database. SQL is written once, with `?` for parameters."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, Protocol

Row = tuple[Any, ...]

_ROWS_PER_STATEMENT = 500


class Transaction(Protocol):
    def query(self, sql: str, *parameters: object) -> list[Row]:
        """Execute one statement and return all its rows."""


class Database(Transaction, Protocol):
    """Thread-safe. Its own `query` runs a read in a transaction of its own.

    A failure raises `UnavailableError` if nothing changed, `CorruptionError` if the file is corrupt, and
    `OutcomeUnknownError` if a commit may have happened.
    """

    is_remote: bool
    """Whether a read waits for the network. Otherwise it waits at most for the local disk."""

    def read(self) -> AbstractContextManager[Transaction]:
        """Open a consistent snapshot, which blocks no writer."""

    def write(self) -> AbstractContextManager[Transaction]:
        """Open an atomic transaction. Its changes are durable once the block has exited without an error."""

    def reclaim_space(self) -> None:
        """Return the space of deleted rows to the file system."""

    def read_change_stamp(self) -> int:
        """Return, without blocking, a number that changes whenever any process calls `advance_change_stamp`."""

    def advance_change_stamp(self) -> None:
        """Make a running server reload keys before its next authentication, instead of within a second."""

    def close(self) -> None: ...


def build_placeholders(count: int) -> str:
    return f"({','.join('?' * count)})"


def insert_rows(transaction: Transaction, table: str, rows: Sequence[Row], on_conflict: str = "") -> None:
    # `executemany` reacquires the GIL for each row, and may wait for it each time while holding the write lock.
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        batch = rows[start : start + _ROWS_PER_STATEMENT]
        values = ",".join([build_placeholders(len(batch[0]))] * len(batch))
        transaction.query(f"INSERT INTO {table} VALUES {values} {on_conflict}", *chain.from_iterable(batch))


def scan_table(
    source: Transaction, table: str, sort_key: str, columns: str, batch_size: int, domain_id: int | None = None
) -> Iterator[list[Row]]:
    """Yield `columns` of all rows, or of one Domain's rows, in batches ordered by the unique `sort_key`.

    Each batch is one statement (keyset paging), so that a scan of a `Database` holds no snapshot open.
    """
    key_width = sort_key.count(",") + 1
    domain_filter, domain_parameters = ("1 = 1", ()) if domain_id is None else ("domain = ?", (domain_id,))
    cursor_filter, cursor = "", Row()
    while rows := source.query(
        f"SELECT {sort_key}, {columns} FROM {table} WHERE {domain_filter} {cursor_filter}"
        f" ORDER BY {sort_key} LIMIT {batch_size}",
        *domain_parameters,
        *cursor,
    ):
        yield [row[key_width:] for row in rows]
        cursor_filter, cursor = f"AND ({sort_key}) > {build_placeholders(key_width)}", rows[-1][:key_width]

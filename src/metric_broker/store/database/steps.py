"""The kinds of step that a migration consists of."""

from collections.abc import Callable
from typing import NamedTuple

from metric_broker.store.database.interface import Transaction


class PostgresOnly(NamedTuple):
    """A statement that SQLite skips."""

    sql: str


Step = str | PostgresOnly | Callable[[Transaction], None]
"""One SQL statement, or a function that rewrites data.

In SQL, `{blob}` is the database's binary type, and `{narrow}` follows the definition of a table with small rows.
"""

"""Creates and upgrades the schema: one numbered migration for each format, on SQLite and PostgreSQL alike."""

import logging
from typing import NamedTuple

from metric_broker.model.errors import BrokerError
from metric_broker.store.database import format1, format2
from metric_broker.store.database.interface import Transaction
from metric_broker.store.database.steps import PostgresOnly

log = logging.getLogger(__name__)

MIGRATIONS = [format1.STEPS, format2.STEPS]
"""Element n upgrades format n to format n + 1. Format 0 is an empty database."""
FORMAT_VERSION = len(MIGRATIONS)


class Dialect(NamedTuple):
    blob_type: str
    narrow_table_suffix: str
    set_version_sql: str


SQLITE = Dialect("BLOB", "WITHOUT ROWID", "PRAGMA user_version = {}")
POSTGRES = Dialect("BYTEA", "", "UPDATE format SET version = {}")


def describe_newer_format(version: int, location: str) -> str:
    return (
        f"{location} is in format {version}, and this release reads formats up to {FORMAT_VERSION}: "
        "upgrade metric-broker"
    )


def reject_newer_format(version: int, location: str) -> None:
    if version > FORMAT_VERSION:
        raise BrokerError(describe_newer_format(version, location))


def upgrade_schema(transaction: Transaction, dialect: Dialect, version: int) -> None:
    """Run the migrations from format `version` on. They commit with `transaction`, so a crash leaves the old format."""
    if version:
        log.info("Upgrading the stored data from format %d to format %d", version, FORMAT_VERSION)
    for steps in MIGRATIONS[version:]:
        for step in steps:
            if isinstance(step, str):
                transaction.query(step.format(blob=dialect.blob_type, narrow=dialect.narrow_table_suffix))
            elif not isinstance(step, PostgresOnly):
                step(transaction)
            elif dialect is POSTGRES:
                transaction.query(step.sql)
    transaction.query(dialect.set_version_sql.format(len(MIGRATIONS)))

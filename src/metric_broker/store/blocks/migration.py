"""The points' part of the migration from format 1. Chunks stay as they are; the `series` table becomes index pages."""

from metric_broker.store.database.interface import Transaction, insert_rows, scan_table
from metric_broker.store.database.steps import PostgresOnly, Step


def _build_series_pages(transaction: Transaction) -> None:
    for (domain_id,) in transaction.query("SELECT DISTINCT domain FROM series"):
        _migrate_domain(transaction, domain_id)


def _migrate_domain(transaction: Transaction, domain_id: int) -> None:
    # Imported here, so that opening a database that needs no migration loads no kernels.
    import numpy as np

    from metric_broker.store.blocks.series_index import PAGE_SERIES, Page, create_rows

    columns = ("address", "count", "first_x", "last_x", "last_y")
    batches = scan_table(transaction, "series", "address", ", ".join(columns), PAGE_SERIES, domain_id)
    for number, batch in enumerate(batches):
        values = np.array(batch, np.int64).T
        rows = create_rows(values[0])
        for name, column in zip(columns, values, strict=True):
            rows[name] = column
        rows["chunk_last_x"] = rows["last_x"]
        first_address = batch[0][0] if number else 0
        insert_rows(transaction, "series_pages", [(domain_id, first_address, 1, Page.from_rows(rows).encode())])


POINT_STEPS: list[Step] = [
    """CREATE TABLE blocks (
        domain INTEGER, id BIGINT, sequence BIGINT NOT NULL, level INTEGER NOT NULL,
        first_address BIGINT NOT NULL, last_address BIGINT NOT NULL, first_x BIGINT NOT NULL, last_x BIGINT NOT NULL,
        first_day INTEGER NOT NULL, last_day INTEGER NOT NULL, point_count INTEGER NOT NULL,
        data {blob} NOT NULL, PRIMARY KEY (domain, id)
    )""",
    """CREATE TABLE series_pages (
        domain INTEGER, first_address BIGINT, version BIGINT NOT NULL, data {blob} NOT NULL,
        PRIMARY KEY (domain, first_address)
    )""",
    """CREATE TABLE deletions (
        domain INTEGER, position BIGINT, first_address BIGINT NOT NULL, last_address BIGINT NOT NULL,
        match_count BIGINT NOT NULL, PRIMARY KEY (domain, position)
    ) {narrow}""",
    PostgresOnly("ALTER TABLE blocks ALTER data SET STORAGE EXTERNAL"),
    PostgresOnly("ALTER TABLE series_pages ALTER data SET STORAGE EXTERNAL"),
    _build_series_pages,
    "DROP TABLE series",
    PostgresOnly("DROP TABLE outcomes"),
]

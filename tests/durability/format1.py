"""Puts a database's points back into format 1's tables, so that a simulation can migrate them at any moment."""

from metric_broker.model.addresses import MAX_ADDRESS
from metric_broker.store.blocks import compaction
from metric_broker.store.blocks.migration import POINT_STEPS
from metric_broker.store.database import format1, schema
from metric_broker.store.store import Store

_CREATE_SERIES = next(step for step in format1.STEPS if isinstance(step, str) and "TABLE series" in step)
_FILL_SERIES = """
INSERT INTO series SELECT domain, address, sum(count), min(first_x), max(last_x), (
    SELECT last_y FROM chunks WHERE domain = own.domain AND address = own.address ORDER BY last_x DESC LIMIT 1
) FROM chunks AS own GROUP BY domain, address"""
_RESTORE_DELETIONS = ["INSERT INTO deletions SELECT * FROM saved_deletions", "DROP TABLE saved_deletions"]


def _run_steps(transaction, steps):
    for step in steps:
        if isinstance(step, str):
            transaction.query(step.format(blob=schema.SQLITE.blob_type, narrow=schema.SQLITE.narrow_table_suffix))
        elif callable(step):
            step(transaction)


def revert_points(database, clock, window_bytes):
    """Unsealed points and unfinished jobs stay in the journal."""
    for store in Store(database, clock, window_bytes).domain_stores.values():
        if store.has_unsealed_purge:  # in format 1, a finished purge precedes the checkpoint
            store.seal_all()
        addresses = store.storage.snapshot.series_index.list_addresses(0, MAX_ADDRESS)
        for _ in compaction.consolidate_series(store.storage, addresses, lambda points, _: points.counts > 0):
            pass
        assert not len(store.storage.snapshot.blocks)
    created_tables = [step.split()[2] for step in POINT_STEPS if isinstance(step, str) and "CREATE TABLE" in step]
    with database.write() as transaction:
        # Format 1 has no rejected purges. Their outcomes are restored afterwards, for the audit log.
        transaction.query("CREATE TABLE saved_deletions AS SELECT * FROM deletions")
        _run_steps(transaction, [_CREATE_SERIES, _FILL_SERIES, *(f"DROP TABLE {table}" for table in created_tables)])


def migrate_points(database):
    with database.write() as transaction:
        if transaction.query("SELECT 1 FROM sqlite_schema WHERE name = 'series'"):
            _run_steps(transaction, [*POINT_STEPS, *_RESTORE_DELETIONS])

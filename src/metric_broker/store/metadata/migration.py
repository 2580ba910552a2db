"""The step of the migration from format 1 that gives line protocol's Tags a metric and labels."""

import msgspec
from msgspec.structs import replace

from metric_broker.model.dtypes import get_dtype_code, parse_dtype
from metric_broker.model.line_sources import parse_stored_source
from metric_broker.store.database.interface import Transaction, insert_rows
from metric_broker.store.metadata.documents import TagSettings

_LINE_PROTOCOL_DTYPES = {parse_dtype(f"cts_{y}").code for y in ("f64", "i64", "u64", "d8")}


def fill_labels(transaction: Transaction) -> None:
    for (domain_id,) in transaction.query("SELECT id FROM domains"):
        # Imported here, so that opening a database that needs no migration loads no kernels.
        from metric_broker.store.metadata.domain import read_tag_rows

        for rows in read_tag_rows(transaction, domain_id):
            changed_rows = [
                (domain_id, "tag", name, version, new_body)
                for name, version, body in rows
                if body and get_dtype_code(int(name)) in _LINE_PROTOCOL_DTYPES and (new_body := _add_labels(body))
            ]
            on_conflict = "ON CONFLICT (domain, kind, name) DO UPDATE SET body = excluded.body"
            insert_rows(transaction, "documents", changed_rows, on_conflict)


def _add_labels(body: str) -> str | None:
    tag = msgspec.json.decode(body, type=TagSettings)
    if not (parsed := parse_stored_source(tag.source or "")):
        return None
    # Without escapes, a source whose tags are unsorted keeps their order in its name.
    name = parsed.name if tag.name == tag.source and "\\" in parsed.source else tag.name
    return msgspec.json.encode(replace(tag, name=name, metric=parsed.metric, labels=parsed.labels)).decode()

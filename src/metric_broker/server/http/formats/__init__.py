"""Encodes a query's result in each response format."""

from collections.abc import Iterator
from typing import Literal

from metric_broker.query.result import QueryResult
from metric_broker.server.http.formats import flat, nested
from metric_broker.store.metadata.registry import Domain
from metric_broker.wire.text_columns import Text

Format = Literal["json", "rows", "csv", "arrow"]

MEDIA_TYPES: dict[Format, str] = {
    "json": "application/json",
    "rows": "application/json",
    "csv": "text/csv; charset=utf-8",
    "arrow": "application/vnd.apache.arrow.stream",
}


def encode_result(domain: Domain, result: QueryResult, format: Format, has_run_ends: bool = False) -> Iterator[Text]:
    if format == "arrow":
        # Imported on first use: PyArrow costs a tenth of a second and some 40 MB.
        from metric_broker.server.http.formats.arrow import encode_arrow

        return encode_arrow(domain, result, has_run_ends)
    return {"json": nested.encode_json, "rows": flat.encode_rows, "csv": flat.encode_csv}[format](domain, result)

"""The SQL for one Domain's chunks. The chunks of a series never overlap in x, and only `last_x` is indexed."""

from collections.abc import Sequence
from itertools import batched, chain
from typing import NamedTuple

from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.blocks.chunk_codec import Chunk
from metric_broker.store.database.interface import Row, Transaction
from metric_broker.store.integrity.corrupt_ranges import Extent

CHUNK_COLUMNS = "address, first_x, last_x, last_y, count, first_day, last_day, summary, data"
_META_COLUMNS = "address, first_x, last_x, count, first_day, last_day"
_KEYS_PER_STATEMENT = 1000
_BIGINT = "CAST(? AS BIGINT)"


class ChunkMeta(NamedTuple):
    """What is known of a chunk without reading its blobs."""

    address: int
    first_x: int
    last_x: int
    point_count: int
    first_day: int
    last_day: int

    @property
    def extent(self) -> Extent:
        return Extent(self.address, self.address, self.first_x, self.last_x)


def _build_range_filter(domain_id: int, address: str, before: int, after: int) -> str:
    """Return the condition for the chunks from x `range.low` to `range.high`, and `before` and `after` more."""
    own = f"SELECT last_x FROM chunks WHERE domain = {domain_id} AND address = {address}"
    below = f"({own} AND last_x < requested.low ORDER BY last_x DESC LIMIT 1 OFFSET {before - 1})"
    above = f"({own} AND last_x >= requested.high ORDER BY last_x LIMIT 1 OFFSET {after})"
    return (
        f"domain = {domain_id} AND address = {address}"
        f" AND last_x >= {f'coalesce({below}, {-MAX})' if before else 'requested.low'}"
        f" AND last_x <= coalesce({above}, {MAX}) {'' if after else 'AND first_x <= requested.high'}"
    )


class ChunkTable:
    def __init__(self, domain_id: int) -> None:
        self._domain_id = domain_id

    def _select_series(
        self, source: Transaction, columns: str, address: int, first_x: int, last_x: int, neighbors: Row, order: str
    ) -> list[Row]:
        # Without a join, so that the index gives the order, and a LIMIT ends the scan.
        condition = _build_range_filter(self._domain_id, "?", *neighbors).replace("requested.low", "?")
        below = (address, first_x) if neighbors[0] else (first_x,)
        return source.query(
            f"SELECT {columns} FROM chunks WHERE {condition.replace('requested.high', '?')} ORDER BY last_x {order}",
            *(address, *below, address, last_x, *(() if neighbors[1] else (last_x,))),
        )

    def list_overlapping(
        self, source: Transaction, address: int, first_x: int = MIN, last_x: int = MAX
    ) -> list[ChunkMeta]:
        rows = self._select_series(source, _META_COLUMNS, address, first_x, last_x, (0, 0), "")
        return list(map(ChunkMeta._make, rows))

    def fetch_summaries(
        self,
        source: Transaction,
        addresses: list[int],
        first_x: int,
        last_x: int,
        neighbors: tuple[int, int],
        limit: int,
        descending: bool,
        with_data: bool,
    ) -> list[Row]:
        """Return up to `limit` rows of a ChunkMeta's fields, the summary blob, and the data blob or None.

        They are of the chunks in the range, and of `neighbors` more before and after it. The rows of one address come
        in x order, reversed if `descending`; those of several in any order.
        """
        columns = f"{_META_COLUMNS}, summary, {'data' if with_data else 'NULL'}"
        if len(addresses) == 1:
            order = f"{'DESC' if descending else ''} LIMIT {limit}"
            return self._select_series(source, columns, addresses[0], first_x, last_x, neighbors, order)
        return source.query(
            f"SELECT {columns} FROM (SELECT column1, {_BIGINT} AS low, {_BIGINT} AS high"
            f" FROM (VALUES {','.join([f'({_BIGINT})'] * len(addresses))}) AS listed) AS requested CROSS JOIN chunks"
            f" WHERE {_build_range_filter(self._domain_id, 'requested.column1', *neighbors)} LIMIT {limit}",
            *(first_x, last_x, *addresses),
        )

    def _query_by_key(self, source: Transaction, statement: str, chunks: Sequence[Row]) -> list[Row]:
        """`chunks` start with a ChunkMeta's fields."""
        rows = []
        for batch in batched(chunks, _KEYS_PER_STATEMENT, strict=False):
            rows += source.query(
                f"{statement} FROM chunks WHERE (domain, address, last_x) IN (SELECT {self._domain_id},"
                f" column1, column2 FROM (VALUES {','.join([f'({_BIGINT}, {_BIGINT})'] * len(batch))}) AS requested)",
                *chain.from_iterable((chunk[0], chunk[2]) for chunk in batch),
            )
        return rows

    def fetch_data(self, source: Transaction, chunks: Sequence[Row]) -> dict[tuple[int, int], bytes]:
        """Return the data blobs by address and last x."""
        rows = self._query_by_key(source, "SELECT address, last_x, data", chunks)
        return {(address, last_x): data for address, last_x, data in rows}

    def fetch_first_blobs(self, source: Transaction, address: int, x: int) -> Row | None:
        """Return the summary and data of a series' first chunk that ends at or after `x`."""
        sql = (
            "SELECT summary, data FROM chunks WHERE domain = ? AND address = ? AND last_x >= ? ORDER BY last_x LIMIT 1"
        )
        return next(iter(source.query(sql, self._domain_id, address, x)), None)

    def fetch_chunk(self, source: Transaction, chunk: ChunkMeta) -> Chunk:
        return Chunk(*self._query_by_key(source, f"SELECT {CHUNK_COLUMNS}", [chunk])[0])

    def delete_chunks(self, transaction: Transaction, chunks: Sequence[ChunkMeta]) -> None:
        self._query_by_key(transaction, "DELETE", chunks)

    def measure_series(self, source: Transaction, first_address: int, last_address: int) -> list[Row]:
        """Return the address, point count, first x and last x of each series in a range that has chunks."""
        return source.query(
            "SELECT address, CAST(sum(count) AS BIGINT), min(first_x), max(last_x) FROM chunks"
            " WHERE domain = ? AND address >= ? AND address <= ? GROUP BY address ORDER BY address",
            *(self._domain_id, first_address, last_address),
        )

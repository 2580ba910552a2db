"""Statistics of each series' sealed points, in pages of consecutive addresses.

An index is immutable, so any thread may keep one. An update copies and stores only the pages that it changes.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.buffers import allocate_buffer, pad_bytes
from metric_broker.kernels.decorators import Ints, make_array_type
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.blocks import packing
from metric_broker.store.integrity import checksum

_FIELDS = ("address", "count", "first_x", "last_x", "last_y", "block_count", "chunk_last_x", "flags")
INDEX_ROW = np.dtype([(name, "i8") for name in _FIELDS])
"""`count` is of the stored points, replaced ones included, and `block_count` of those among them that are in blocks.
`chunk_last_x` is at least the greatest x in the series' chunks, and MIN if it never had any."""
IndexRows = Annotated[NDArray[np.void], make_array_type(INDEX_ROW)]

MAY_HAVE_DUPLICATES = 1
"""A flag: the series may have several stored points with one x."""
IS_STALE = 2
"""A flag: points were deleted, so the row holds only outer bounds, and `last_y` is invalid, until it is rebuilt."""

PAGE_SERIES = 2048
_EMPTY_ROW = np.array([(0, 0, MAX, MIN, 0, 0, MIN, 0)], INDEX_ROW)


class Page(NamedTuple):
    rows: IndexRows
    addresses: Ints
    all_flags: int

    @classmethod
    def from_rows(cls, rows: IndexRows) -> Page:
        return cls(rows, rows["address"].copy(), int(np.bitwise_or.reduce(rows["flags"])))

    def encode(self) -> bytes:
        columns = np.ascontiguousarray(self.rows.view(np.int64).reshape(-1, len(_FIELDS)).T)
        out = allocate_buffer(packing.MAX_BYTES_PER_VALUE * columns.size + packing.MAX_HEADER_BYTES * len(columns))
        size = packing.pack_columns(columns.ravel(), len(self.rows), 0, out)
        return checksum.append_checksum(len(self.rows).to_bytes(4, "little") + out[:size].tobytes())

    @classmethod
    def decode(cls, blob: bytes) -> Page:
        """`blob` must have passed its checksum."""
        row_count = int.from_bytes(blob[:4], "little")
        columns = np.empty((len(_FIELDS), row_count), np.int64)
        packing.unpack_columns(pad_bytes(blob), 4, row_count, 0, columns.ravel())
        return cls.from_rows(np.ascontiguousarray(columns.T).reshape(-1).view(INDEX_ROW))


def create_rows(addresses: Ints) -> IndexRows:
    """Return rows for series without points."""
    rows = _EMPTY_ROW.repeat(len(addresses))
    rows["address"] = addresses
    return rows


def concatenate_rows(parts: list[IndexRows]) -> IndexRows:
    # As plain integers: NumPy copies a structured array one field at a time.
    return np.concatenate([part.view(np.int64) for part in (_EMPTY_ROW[:0], *parts)]).view(INDEX_ROW)


class SeriesIndex:
    def __init__(self, pages: Mapping[int, Page]) -> None:
        """`pages` are keyed by their first possible address. Each reaches up to the next one."""
        self.pages = dict(sorted({0: Page.from_rows(_EMPTY_ROW[:0]), **pages}.items()))
        self._starts, self._page_list = np.array(list(self.pages), np.int64), list(self.pages.values())

    def _split_by_page(self, addresses: Ints) -> Iterator[tuple[int, slice]]:
        if len(addresses):
            first, last = (self._starts.searchsorted((addresses[0], addresses[-1]), "right") - 1).tolist()
            cuts = addresses.searchsorted(self._starts[first + 1 : last + 1]).tolist() if last > first else []
            for number, (start, stop) in enumerate(pairwise([0, *cuts, len(addresses)]), first):
                if stop > start:
                    yield number, slice(start, stop)

    def get_rows(self, addresses: Ints) -> IndexRows:
        """Return a new row for each of the sorted `addresses`. A series without sealed points has a count of 0."""
        if len(addresses) == 1:
            address = addresses.item()
            page = self._page_list[self._starts.searchsorted(address, "right") - 1]
            index = page.addresses.searchsorted(address)
            is_listed = index < len(page.rows) and page.addresses[index] == address
            return page.rows.take((index,)) if is_listed else create_rows(addresses)
        parts = []
        for number, part in self._split_by_page(addresses):
            page = self._page_list[number]
            indexes = page.addresses.searchsorted(addresses[part])
            parts.append(page.rows.take(indexes, mode="clip") if len(page.rows) else create_rows(addresses[part]))
        rows = parts[0] if len(parts) == 1 else concatenate_rows(parts)
        if len(missing := (rows["address"] != addresses).nonzero()[0]):
            rows[missing] = create_rows(addresses[missing])
        return rows

    def list_addresses(self, first_address: int, last_address: int, limit: int = MAX, flag: int = 0) -> Ints:
        """Return, in order, the first `limit` addresses in a range; with `flag`, only of the series that have it."""
        parts, count = [self._starts[:0]], 0
        first, stop = self._starts.searchsorted((first_address, last_address), "right").tolist()
        for page in self._page_list[max(first - 1, 0) : stop]:
            if flag and not page.all_flags & flag:
                continue
            addresses = page.addresses[page.rows["flags"] & flag != 0] if flag else page.addresses
            parts.append(addresses[slice(*addresses.searchsorted((first_address, last_address + 1)).tolist())])
            if (count := count + len(parts[-1])) >= limit:
                break
        return np.concatenate(parts)[:limit]

    def build_changed_pages(self, rows: IndexRows) -> dict[int, Page]:
        """Return the pages that result from storing the sorted `rows`. A count of 0 removes its series."""
        pages, addresses = {}, rows["address"].copy()
        for number, part in self._split_by_page(addresses):
            page = self._page_list[number]
            merged = rows[part]
            if not np.array_equal(page.addresses, addresses[part]):
                merged = concatenate_rows([page.rows[~np.isin(page.addresses, addresses[part])], merged])
                merged = merged.take(merged["address"].argsort(kind="stable"))
            merged = merged[merged["count"] != 0]
            for index, split in enumerate(np.array_split(merged, max(-(-len(merged) // PAGE_SERIES), 1))):
                pages[int(split["address"][0] if index else self._starts[number])] = Page.from_rows(split.copy())
        return pages

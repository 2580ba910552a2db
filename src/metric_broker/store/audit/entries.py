"""Audit entries as columns: their extraction from journal records, and their compression."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from pcodec import ChunkConfig, standalone

from metric_broker.kernels.decorators import Ints, Record, inline_kernel, kernel
from metric_broker.kernels.hash_table import find_distinct
from metric_broker.model.addresses import MAX_TAG, get_group, get_tag
from metric_broker.model.batch import NO_X, Ops
from metric_broker.model.dtypes import SNS, get_x_digit
from metric_broker.model.errors import ErrorCode
from metric_broker.model.ops import OpType
from metric_broker.store.audit.details import ATTACHMENT_NAME
from metric_broker.store.integrity import checksum
from metric_broker.store.journal import record
from metric_broker.store.journal.journal import JournalEntry
from metric_broker.store.journal.record import Events

WITHOUT_GROUP = -1
NO_DETAIL = -1
ERROR_CODES = (None, *(code.text for code in ErrorCode), "not_found", "conflict", "unauthorized")
"""By stored number. Those after the WebSocket protocol's codes occur only over REST."""
_CONFIG = ChunkConfig(compression_level=6)

AuditEntries = NDArray[np.int64]
"""A matrix with one row for each of the fields below, and one column for each entry."""
TIME, GROUP, ATTRIBUTES, X, COUNT, DETAIL, ORDINAL = range(7)
"""`DETAIL` is an index into a list of `Detail`. `ORDINAL` numbers the entries of one Group and time."""


class Detail(NamedTuple):
    json: bytes
    position: int
    """The journal position of the entry's record, under which the outcome of a purge is stored."""


class EntryAttributes(NamedTuple):
    """The parts of `ATTRIBUTES`. Few combinations occur, so together they compress to a small dictionary index."""

    key_id: Ints
    tag: Ints
    op_type: Ints
    code: Ints
    scope: Ints

    @classmethod
    def unpack(cls, packed: Ints) -> EntryAttributes:
        return cls(packed >> 28, packed >> 12 & MAX_TAG, packed >> 8 & 0xF, packed >> 4 & 0xF, packed & 0xF)


def set_error_code(entries: AuditEntries, index: int, code: str) -> None:
    """Turn an `:ok` entry into an `:error`."""
    entries[ATTRIBUTES, index] |= ERROR_CODES.index(code) << 4


def extract_entries(records: Sequence[JournalEntry], details: list[Detail]) -> AuditEntries:
    """Return the entries by Group and then in op order, without `ORDINAL`, and append their details to `details`."""
    records = [entry for entry in records if entry.is_intact]
    blobs = [entry.data for entry in records]
    (points, headers), point_indexes = record.read_acked_points(blobs)
    events, event_counts = record.read_events(blobs, headers), headers["events"].astype(np.int64)
    detail_indexes = np.full(len(records), NO_DETAIL)
    for index in np.flatnonzero(event_counts == 1).tolist():
        if (detail := records[index].read_attachment(ATTACHMENT_NAME)) is not None:
            detail_indexes[index] = len(details)
            details.append(Detail(detail, records[index].position))

    point_counts = headers["points"].astype(np.int64)
    points_before = (point_counts.cumsum() - point_counts).repeat(event_counts) + events["points_before"]
    order = points_before.argsort(kind="stable")
    acked_before = point_indexes.searchsorted(points_before[order])
    acked_counts = np.diff(point_indexes.searchsorted(point_counts.cumsum()), prepend=0)
    record_of_event = np.arange(len(records)).repeat(event_counts)[order]
    has_group = events["scope"] != record.NO_GROUP
    event_groups = np.where(has_group, get_group(events["address"].astype(np.int64)), WITHOUT_GROUP)
    groups = np.concatenate((get_group(points["address"]), event_groups))
    group_sizes = np.bincount(groups + 1)
    entries = np.empty((ORDINAL, len(groups)), np.int64)
    _merge_by_group(
        *(points, headers["time"].repeat(acked_counts)),
        *(events[order], headers["time"][record_of_event], detail_indexes[record_of_event], acked_before),
        *(group_sizes.cumsum() - group_sizes, entries.ravel()),
    )
    return entries


def add_ordinals(fields: Sequence[Ints] | AuditEntries) -> AuditEntries:
    indexes = np.arange(len(fields[TIME]))
    is_first = (np.diff(fields[TIME], prepend=-1) != 0) | (np.diff(fields[GROUP], prepend=WITHOUT_GROUP - 1) != 0)
    return np.stack([*fields, indexes - np.maximum.accumulate(indexes * is_first)])


def _is_stored_sns_point(packed_attributes: Ints) -> NDArray[np.bool_]:
    """Such a point's x is within a few nanoseconds of its entry's time, so only the difference is stored."""
    attributes = EntryAttributes.unpack(packed_attributes)
    return np.asarray(
        (get_x_digit(attributes.tag) == SNS) & (attributes.op_type == OpType.PUB) & (attributes.code == 0)
    )


def compress_entries(entries: AuditEntries, details: list[Detail]) -> bytes:
    """Encode the entries of one Group."""
    dictionary = find_distinct(entries[ATTRIBUTES])
    indexes = dictionary.searchsorted(entries[ATTRIBUTES])
    has_x = entries[X] != NO_X
    x = (entries[X] - entries[TIME] * _is_stored_sns_point(dictionary)[indexes])[has_x]
    columns = (entries[TIME], dictionary, indexes, has_x, x, entries[COUNT])
    parts: list[object] = [
        standalone.simple_compress(np.ascontiguousarray(column, np.int64), _CONFIG) for column in columns
    ]
    for index in np.flatnonzero(entries[DETAIL] != NO_DETAIL).tolist():
        parts.append((index, *details[entries[DETAIL, index]]))
    return checksum.append_checksum(msgspec.msgpack.encode(parts))


def decompress_entries(data: bytes, group: int, details: list[Detail]) -> AuditEntries:
    """Decode the entries of one Group, and append their details to `details`."""
    parts = msgspec.msgpack.decode(data[: -checksum.SIZE])
    time, dictionary, indexes, has_x, stored_x, count = map(standalone.simple_decompress, parts[:6])
    x, detail_indexes = np.full(len(time), NO_X), np.full(len(time), NO_DETAIL)
    if has_x.any():
        x[has_x == 1] = stored_x + (time * _is_stored_sns_point(dictionary)[indexes])[has_x == 1]
    for index, *detail in parts[6:]:
        detail_indexes[index] = len(details)
        details.append(Detail(*detail))
    return add_ordinals([time, np.full(len(time), group), dictionary[indexes], x, count, detail_indexes])


@inline_kernel
def _add_entry(
    op: Record, time: int, code: int, scope: int, count: int, detail: int, next_indexes: Ints, entries: Ints
) -> None:
    address: Any = np.int64(op["address"])
    group = WITHOUT_GROUP if scope == record.NO_GROUP else get_group(address)
    index, size = next_indexes[group + 1], len(entries) // ORDINAL
    next_indexes[group + 1] += 1
    entries[TIME * size + index], entries[GROUP * size + index] = time, group
    entries[ATTRIBUTES * size + index] = (
        op["key"] << 28 | get_tag(address) << 12 | op["op_type"] << 8 | code << 4 | scope
    )
    entries[X * size + index], entries[COUNT * size + index], entries[DETAIL * size + index] = op["x"], count, detail


@kernel
def _merge_by_group(
    points: Ops,
    point_times: Ints,
    events: Events,
    event_times: Ints,
    event_details: Ints,
    points_before: Ints,
    next_indexes: Ints,
    entries: Ints,
) -> None:
    """Counting sort of the acked `points` and the events, each of which follows `points_before` of them."""
    index = 0
    for row in range(len(points) + 1):
        while index < len(events) and points_before[index] <= row:
            event, time, detail = events[index], event_times[index], event_details[index]
            _add_entry(event, time, event["code"], event["scope"], event["count"], detail, next_indexes, entries)
            index += 1
        if row < len(points):
            _add_entry(points[row], point_times[row], 0, record.ADDRESS, 1, NO_DETAIL, next_indexes, entries)

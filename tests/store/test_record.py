"""Journal records decode to what was encoded."""

import numpy as np
import pytest

from metric_broker.model.batch import allocate_ops
from metric_broker.store.deletions import Purge
from metric_broker.store.journal import record
from metric_broker.store.journal.record import EVENT, JournalRecord

POINT_FIELDS = ["address", "x", "y", "key", "ack"]


def generate_record(rng):
    points = allocate_ops(rng.integers(0, 30))
    points["address"] = rng.choice([0x000C4B01, 0x000C4B02, 0xFFFF4BFF], len(points))
    points["x"], points["y"] = rng.integers(0, 2 ** rng.integers(1, 63), (2, len(points)))
    points["key"], points["ack"] = rng.integers(0, 2, (2, len(points)))
    events = np.frombuffer(rng.bytes(EVENT.itemsize * rng.integers(0, 3)), EVENT)
    attachments = {name: rng.bytes(rng.integers(0, 300)) for name in ("audit", "mqtt")[: rng.integers(0, 3)]}
    return JournalRecord(points, events, attachments=attachments)


@pytest.mark.parametrize("seed", range(20))
def test_points_events_and_attachments_survive_in_any_combination(seed):
    rng = np.random.default_rng(seed)
    originals = [generate_record(rng) for _ in range(5)]
    blobs = [original.encode(1000 * index, 7) for index, original in enumerate(originals)]
    points, headers = record.read_points(blobs)
    assert points[POINT_FIELDS].tolist() == [row for item in originals for row in item.points[POINT_FIELDS].tolist()]
    assert record.read_events(blobs, headers).tobytes() == b"".join(item.events.tobytes() for item in originals)
    assert list(map(record.read_attachments, blobs)) == [item.attachments for item in originals]


def test_a_deletion_is_read_beside_its_attachments():
    original = JournalRecord(deletion=Purge(1, 2, max_deleted=3), attachments={"audit": b"{}"})
    assert record.read_deletion(original.kind, original.encode(1, 2)) == original.deletion

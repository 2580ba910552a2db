"""An MQTT checkpoint is written in bounded transactions, and a crash between any two leaves an exact state."""

from contextlib import contextmanager, suppress
from itertools import count

import pytest

from metric_broker.store import mqtt_checkpoint
from metric_broker.store.journal.journal import JournalPosition
from metric_broker.store.mqtt_checkpoint import MqttCheckpoint

TRANSACTION_BYTES = 1000
STATES = {
    1: {"large": b"a" * 1500, "deleted": b"b" * 1500, "constant": b"c"},
    2: {"large": b"d" * 1500, "temporary": b"e", "constant": b"c"},
    3: {"large": b"d" * 1500, "constant": b"c"},
    4: {"large": b"d" * 1500, "constant": b"c"},
}


class InterruptedDatabase:
    """Calls `interrupt` before the write transaction at `index`, and checks the size of each."""

    def __init__(self, database, index, interrupt):
        self.query, self._database, self._index, self._interrupt = database.query, database, index, interrupt
        self.write_count = 0

    @contextmanager
    def write(self):
        self.write_count += 1
        if self.write_count == self._index + 1:
            self._interrupt()
        sql = "SELECT coalesce(sum(length(data)), 0) FROM mqtt_state"
        with self._database.write() as transaction:
            [(old_bytes,)] = transaction.query(sql)
            yield transaction
            assert abs(transaction.query(sql)[0][0] - old_bytes) <= TRANSACTION_BYTES


def write_changes(checkpoint, base, position):
    states = [STATES.get(index, {}) for index in range(base, position + 1)]
    names = {name for state in states for name in state if state[name] != states[-1].get(name)}
    names |= states[-1].keys() - states[0].keys()
    checkpoint.write(JournalPosition(0, position), {("queue", name): states[-1].get(name) for name in sorted(names)})


def load_checkpoint(database):
    checkpoint = MqttCheckpoint(database, 1)
    position = checkpoint.read_position(database).position
    assert {name: data for _, name, data in checkpoint.read_rows(database)} == STATES[position]
    return checkpoint, position


@pytest.mark.parametrize("other_position", [None, 2, 3], ids=["crash", "same position", "later position"])
def test_an_interrupted_write_leaves_an_exact_state_and_no_obsolete_rows(any_database, other_position, monkeypatch):
    monkeypatch.setattr(mqtt_checkpoint, "_TRANSACTION_BYTES", TRANSACTION_BYTES)
    monkeypatch.setattr(mqtt_checkpoint, "_ROW_OVERHEAD_BYTES", 0)

    def interrupt():
        checkpoint, position = load_checkpoint(any_database)
        if not other_position:
            raise InterruptedError
        write_changes(checkpoint, position, other_position)

    for index in count():
        with any_database.write() as transaction:
            transaction.query("DELETE FROM mqtt_state")
            transaction.query("DELETE FROM mqtt_checkpoints")
            transaction.query("INSERT INTO mqtt_checkpoints VALUES (1, 0, 0)")
        write_changes(MqttCheckpoint(any_database, 1), 0, 1)
        database = InterruptedDatabase(any_database, index, interrupt)
        with suppress(InterruptedError):
            write_changes(MqttCheckpoint(database, 1), 1, 2)
        write_changes(*load_checkpoint(any_database), 4)
        assert load_checkpoint(any_database)[1] == 4
        assert any_database.query("SELECT count(*) FROM mqtt_state") == [(3,)]
        if database.write_count <= index:
            break
    assert index > 4

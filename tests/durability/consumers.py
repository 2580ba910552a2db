"""What MQTT, rules and forwarding keep in a Domain's store, reduced to the calls that they make on it."""

import msgspec

from metric_broker.rules.definitions import RULES, Rule
from metric_broker.rules.journal_feed import JournalFeed
from metric_broker.rules.state import RuleState
from metric_broker.store.forwarding.state import Cursor, advance_cursor, read_cursor
from metric_broker.store.journal.journal import JournalPosition
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.mqtt_checkpoint import MqttCheckpoint
from metric_broker.store.rule_tables import RuleChanges, RuleTables, list_threshold_cursors

_FORWARD_ID = "site"


def build_mqtt_record(store, model, points):
    """The attachment is the message's number. The MQTT state is the concatenation of all attachments."""
    MqttCheckpoint(store.database, store.domain.id).create()
    return JournalRecord(points, attachments={"mqtt": b"%d," % model.mqtt_message_count})


def build_forwarded_record(store, model, points):
    def store_cursor(transaction):
        previous_id = model.forwarded_batch_count
        assert advance_cursor(transaction, store.domain.id, _FORWARD_ID, previous_id, Cursor(previous_id + 1)), (
            "the forward's cursor differs"
        )

    return JournalRecord(points, before_append=store_cursor)


def _recover_mqtt_state(store):
    checkpoint = MqttCheckpoint(store.database, store.domain.id)
    if (position := checkpoint.read_position(store.database)) is None:
        return b""
    parts = [data for _, _, data in checkpoint.read_rows(store.database)]
    for entries in store.journal.read_batches(position, store.journal.end):
        parts += [entry.read_attachment("mqtt") or b"" for entry in entries]
    return b"".join(parts)


def write_mqtt_checkpoint(store):
    rows = {("messages", "all"): _recover_mqtt_state(store)}
    MqttCheckpoint(store.database, store.domain.id).write(store.journal.end, rows)


def advance_rule_cursor(store, registry):
    """Create a threshold alert, or else store that it has checked the whole journal."""
    if list_threshold_cursors(store.database, store.domain.id):
        state = msgspec.json.encode(RuleState("alert", cursor=store.journal.end)).decode()
        RuleTables(store.database, store.domain.id).write_changes([RuleChanges("hot", state)])
        return
    with registry.edit_domain(store.domain.name) as edit:
        rule = Rule(is_checked_per_point=True, saved_position=store.journal.end)
        edit.put_document(RULES.kind, "hot", rule)


def compare_recovered_states(store, model):
    """Assert that each of the three would recover all that was committed, if the process crashed now."""
    expected = b"".join(b"%d," % number for number in range(model.mqtt_message_count))
    assert _recover_mqtt_state(store) == expected, "the MQTT state differs"
    batch_id = read_cursor(store.database, store.domain.id, _FORWARD_ID).batch_id
    assert batch_id == model.forwarded_batch_count, "the forward's cursor differs"
    for cursor in map(JournalPosition._make, list_threshold_cursors(store.database, store.domain.id)):
        batches = JournalFeed(store.journal).read_batches(cursor)
        points = [point for batch in batches for point in batch.points[["seq", "address", "x", "y"]].tolist()]
        assert points == [point for point in model.stream if point[0] > cursor.seq], "an alert's input differs"

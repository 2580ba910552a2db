"""Converts the state to and from the rows of a checkpoint. Only what has changed since the last one is encoded."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from metric_broker.server.mqtt.state.machine import SEGMENT_MESSAGES, MqttState
from metric_broker.server.mqtt.state.messages import Delivery, Message
from metric_broker.server.mqtt.state.queue import compute_total_size
from metric_broker.server.mqtt.state.session import SessionData

type RowKey = tuple[str, str]
"""The kind and the name."""
type RowValue = bytes | Message | dict[int, Delivery] | None
"""Shares nothing mutable with the state, so that payloads can be encoded off the event loop."""

_HEADER, _SESSION, _QUEUE, _RETAINED = "header", "session", "queue", "retained"
_encode = msgspec.msgpack.encode
_decode_session = msgspec.msgpack.Decoder(SessionData).decode
_decode_segment = msgspec.msgpack.Decoder(dict[int, Delivery]).decode
_decode_message = msgspec.msgpack.Decoder(Message).decode


class _Header(Struct):
    next_session_id: int
    share_counters: dict[str, int]
    last_scanned_session_id: int = 0


def count_changes(state: MqttState) -> int:
    return len(state.changed_session_ids) + len(state.changed_segments) + len(state.retained.changed_topics)


def take_changed_rows(state: MqttState) -> dict[RowKey, RowValue]:
    """Return each changed row, with None for one to delete."""
    rows: dict[RowKey, RowValue] = {
        (_HEADER, ""): _encode(
            _Header(state.next_session_id, state.router.share_counters, state.scanner.last_session_id)
        )
    }
    for session_id in state.changed_session_ids:
        if session := state.sessions.get(session_id):
            session.data.next_number = session.queue.next_number
        rows[_SESSION, str(session_id)] = _encode(session.data) if session else None
    for session_id, index in state.changed_segments:
        deliveries = state.sessions[session_id].queue.deliveries if session_id in state.sessions else {}
        numbers = range(index * SEGMENT_MESSAGES, (index + 1) * SEGMENT_MESSAGES) if deliveries else ()
        segment = {number: deliveries[number] for number in numbers if number in deliveries}
        rows[_QUEUE, f"{session_id}/{index}"] = segment or None
    for topic in state.retained.changed_topics:
        rows[_RETAINED, topic] = state.retained.messages.get(topic)
    state.changed_session_ids, state.changed_segments, state.retained.changed_topics = set(), set(), set()
    return rows


def encode_rows(rows: dict[RowKey, RowValue]) -> dict[RowKey, bytes | None]:
    return {key: value if isinstance(value, bytes | None) else _encode(value) for key, value in rows.items()}


def restore_state(rows: Iterable[tuple[str, str, bytes | None]], time: int) -> MqttState:
    """A row whose data is None is corrupt. It is deleted by the next checkpoint, with any session that needed it."""
    state, segments, corrupt_topics = MqttState(), list[tuple[int, int, bytes | None]](), set[str]()
    for kind, name, data in rows:
        if kind == _QUEUE:
            session_id, index = map(int, name.split("/"))
            segments.append((session_id, index, data))
        elif kind == _RETAINED and data:
            state.retained.put(_decode_message(data))
        elif kind == _RETAINED:
            corrupt_topics.add(name)
        elif kind == _SESSION:
            state.next_session_id = max(state.next_session_id, int(name) + 1)
            if data:
                state.restore_session(int(name), _decode_session(data))
            else:
                state.changed_session_ids.add(int(name))
        elif data:
            header = msgspec.msgpack.decode(data, type=_Header)
            state.next_session_id = max(state.next_session_id, header.next_session_id)
            state.router.share_counters = header.share_counters
            state.scanner.last_session_id = header.last_scanned_session_id
    state.retained.changed_topics = corrupt_topics
    incomplete_sessions = []
    for session_id, index, data in sorted(segments, key=lambda segment: segment[:2]):
        if (session := state.sessions.get(session_id)) and data:
            deliveries = _decode_segment(data)
            session.queue.insert(deliveries.items(), compute_total_size(deliveries.values()))
        else:
            state.changed_segments.add((session_id, index))
            incomplete_sessions += [session] if session else []
    state.end_sessions(incomplete_sessions, "A part of the session's queue is corrupt", time)
    return state

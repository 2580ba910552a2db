"""The WebSocket frames that are built one at a time. `wire.frames` builds those of replies and deliveries in bulk."""

from picows import WSFrame, WSMsgType

from metric_broker.model.errors import CloseCode

_MAX_REASON_BYTES = 123
_RESERVED_CLOSE_CODES = (1005, 1006, 1015)
"""picows accepts these, though no peer may send them."""


def encode_frame(frame_type: WSMsgType, payload: bytes) -> bytes:
    first_byte, size = 0x80 | frame_type.value, len(payload)
    if size < 126:
        return bytes((first_byte, size)) + payload
    if size < 65536:
        return bytes((first_byte, 126)) + size.to_bytes(2) + payload
    return bytes((first_byte, 127)) + size.to_bytes(8) + payload


def encode_close_frame(code: int, reason: str) -> bytes:
    """A `code` of 0 gives a frame with no status."""
    reason_bytes = reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore").encode()
    return encode_frame(WSMsgType.CLOSE, code.to_bytes(2) + reason_bytes if code else b"")


def select_reply_code(close_frame: WSFrame) -> int:
    """Return the code with which to reply to a peer's close frame."""
    code = int.from_bytes(close_frame.get_payload_as_bytes()[:2])
    return CloseCode.PROTOCOL if code in _RESERVED_CLOSE_CODES or code >= 5000 else code

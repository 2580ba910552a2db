"""The ops of the WebSocket protocol, with their codes in the bytes encoding."""

from dataclasses import dataclass
from enum import IntEnum


class OpType(IntEnum):
    """The type of a client's op. Those from `PURGE` on are REST requests, which appear only in the audit log."""

    NONE = 0
    PUB = 1
    SUB = 2
    SUB_GROUP = 3
    UNSUB = 4
    UNSUB_GROUP = 5
    PURGE = 6
    SETTINGS = 7
    KEY = 8

    @property
    def text(self) -> str:
        return self.name.lower().replace("_", "-")

    @property
    def has_tag(self) -> bool:
        return self in (OpType.PUB, OpType.SUB, OpType.UNSUB)


@dataclass(frozen=True, slots=True)
class ClientOp:
    op_type: OpType
    code: int
    """Without an ack. The next code requests one."""
    ok: int
    error: int
    has_since: bool = False


CLIENT_OPS = (
    ClientOp(OpType.PUB, 0x01, 0x11, 0x12),
    ClientOp(OpType.SUB, 0x03, 0x13, 0x14),
    ClientOp(OpType.SUB_GROUP, 0x05, 0x15, 0x16),
    ClientOp(OpType.UNSUB, 0x07, 0x17, 0x18),
    ClientOp(OpType.UNSUB_GROUP, 0x09, 0x19, 0x1A),
    ClientOp(OpType.SUB, 0x0B, 0x13, 0x1C, has_since=True),
    ClientOp(OpType.SUB_GROUP, 0x0D, 0x15, 0x1E, has_since=True),
)


class ServerOp(IntEnum):
    MEAS = 0x21
    MEAS_WITH_SEQ = 0x22
    REPLAY_DONE = 0x23
    REPLAY_LOST = 0x24
    HEAD = 0x25


class MeasKind(IntEnum):
    CHANGE = 0
    INITIAL = 1
    REFRESH = 2


SINCE_LATEST = 2**64 - 2
SINCE_NOW = 2**64 - 1

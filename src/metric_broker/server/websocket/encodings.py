"""The two encodings of the WebSocket protocol, each as the same set of functions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from picows import WSMsgType

from metric_broker.broker.delivery.subscriber import Encoder
from metric_broker.kernels.decorators import Bytes, Ints
from metric_broker.model.batch import Ops
from metric_broker.model.ops import MeasKind, ServerOp
from metric_broker.wire.binary import codec as binary
from metric_broker.wire.decoded import DecodedMessages
from metric_broker.wire.frames import EncodedOps, pack_frames
from metric_broker.wire.json import decoder
from metric_broker.wire.json import encoder as json_out


@dataclass(frozen=True, slots=True, eq=False)
class Encoding:
    frame_type: WSMsgType
    estimate_cost: Callable[[bytes], int]
    decode: Callable[[list[bytes]], DecodedMessages]
    encode_replies: Callable[[Ops, Bytes], EncodedOps]
    encode_cursor_op: Callable[[ServerOp, dict[str, int]], bytes]
    encoder: Encoder
    encoder_with_seq: Encoder

    @property
    def is_json(self) -> bool:
        return self.frame_type == WSMsgType.TEXT


def _build_encoder(encode_measurements: Callable[[Ops, MeasKind], EncodedOps], *, is_json: bool) -> Encoder:
    def encode(points: Ops, kind: MeasKind, messages: Ints, rows: Ints, bounds: Ints, /) -> list[bytes]:
        return pack_frames(encode_measurements(points, kind), messages, rows, bounds, is_json=is_json).split_rows()

    return encode


_JSON_ENCODER = _build_encoder(json_out.encode_measurements, is_json=True)

ENCODINGS = {
    "bytes": Encoding(
        frame_type=WSMsgType.BINARY,
        estimate_cost=len,
        decode=binary.decode,
        encode_replies=binary.encode_replies,
        encode_cursor_op=binary.encode_cursor_op,
        encoder=_build_encoder(partial(binary.encode_measurements, with_seq=False), is_json=False),
        encoder_with_seq=_build_encoder(partial(binary.encode_measurements, with_seq=True), is_json=False),
    ),
    "json": Encoding(
        frame_type=WSMsgType.TEXT,
        estimate_cost=decoder.estimate_cost,
        decode=decoder.decode,
        encode_replies=json_out.encode_replies,
        encode_cursor_op=json_out.encode_cursor_op,
        encoder=_JSON_ENCODER,
        encoder_with_seq=_JSON_ENCODER,
    ),
}

"""The messages between a site and its centre: MessagePack with a checksum, in both directions.

A batch is stored only if it names the centre's last batch from that forward. A repeated or delayed request therefore
changes nothing, and a centre that was restored from a backup shows it by an older cursor.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from metric_broker.forwarding.codec import EncodedPoints
from metric_broker.model import limits
from metric_broker.model.addresses import MAX_ADDRESS
from metric_broker.model.errors import BadRequestError
from metric_broker.model.numbers import MAX
from metric_broker.store.forwarding.state import Cursor, Held
from metric_broker.store.integrity import checksum
from metric_broker.store.metadata.documents import TagSettings

ROUTE = "/forwarded"
"""Under `/api/{domain}/metric`."""
MEDIA_TYPE = "application/octet-stream"

Id = Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
Number = Annotated[int, Meta(ge=0, le=MAX)]
Text = Annotated[str, Meta(max_length=limits.NAME_CHARACTERS)]
DiscriminationName = Annotated[str, Meta(min_length=1, max_length=limits.DISCRIMINATION_NAME_CHARACTERS)]
Items = Annotated[dict[Annotated[int, Meta(ge=0)], Text], Meta(max_length=limits.DISCRIMINATION_ITEMS)]


class ForwardedTag(Struct, array_like=True):
    address: Annotated[int, Meta(ge=0, le=MAX_ADDRESS)]
    origin_index: int
    settings: TagSettings
    texts: Items | None
    """Its text states, if its discrimination is its own."""


class Batch(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """It has `tags` or `points`. With neither, it only requests the cursor."""

    version: Literal[1]
    sender: Id
    forward_id: Id
    groups: str
    """The forward's Groups, on which the credential needs P and W."""
    previous_id: Number = 0
    id: Number = 0
    seq: Number = 0
    origins: list[Id] = []
    tags: Annotated[list[ForwardedTag], Meta(max_length=limits.TAGS_PER_CHANGE)] = []
    discriminations: dict[DiscriminationName, Items] = {}
    """The shared ones that `tags` link."""
    points: EncodedPoints | None = None
    is_history: bool = False
    """Whether the points may have been sent before."""


class Reply(Struct):
    receiver: Id
    cursor: Cursor
    """The batch was stored if this is its id."""
    held: Held = {}
    """The batch's addresses that the centre does not accept. The other Tags are stored, but none of the points."""


def encode_message(message: Batch | Reply) -> bytes:
    return checksum.append_checksum(msgspec.msgpack.encode(message))


def decode_message[Message: (Batch, Reply)](data: bytes, message_type: type[Message]) -> Message:
    """Raises `BadRequestError`."""
    if not checksum.has_valid_checksum(data):
        raise BadRequestError(f"The body ({len(data)} bytes) is no forwarding message: its checksum is wrong")
    try:
        return msgspec.msgpack.decode(data[: -checksum.SIZE], type=message_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRequestError(f"Invalid forwarding message: {str(error)[:300]}") from None

"""Every stored blob ends in its CRC-32, because the compressor decodes corrupt input without an error."""

from collections.abc import Sequence

# Six times as fast as the standard library's, which took a third of the time of a query on scattered series.
from zlib_ng.zlib_ng import crc32

SIZE = 4
_RESIDUE = 0x2144DF1C
"""The CRC-32 of any bytes followed by their own."""


def append_checksum(data: bytes) -> bytes:
    return data + crc32(data).to_bytes(SIZE, "little")


def are_all_valid(blobs: Sequence[bytes]) -> bool:
    """Like `has_valid_checksum` of each blob, with no Python call for each."""
    return (
        set(map(type, blobs)) <= {bytes}
        and min(map(len, blobs), default=SIZE + 1) > SIZE
        and set(map(crc32, blobs)) <= {_RESIDUE}
    )


def has_valid_checksum(blob: object) -> bool:
    return isinstance(blob, bytes) and len(blob) > SIZE and crc32(blob) == _RESIDUE

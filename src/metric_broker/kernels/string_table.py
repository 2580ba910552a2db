"""Interns byte strings as dense integer codes, in one arena, with no Python object per string."""

import secrets
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from metric_broker.kernels.buffers import PADDING, allocate_buffer, copy_bytes, load_word, mask_low_bytes, pad_bytes
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints, inline_kernel, kernel
from metric_broker.kernels.hash_table import NOT_FOUND, Int32s, IntTable, find_slot, grow_array, mix_bits


def pack_strings(strings: Sequence[str]) -> tuple[Bytes, Ints, Ints]:
    """Return the UTF-8 bytes of `strings` in one padded buffer, and the start and end offset of each."""
    joined = "".join(strings)
    parts = strings if joined.isascii() else [string.encode(errors="surrogatepass") for string in strings]
    offsets = np.zeros(len(strings) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, parts), np.int64, len(parts)), out=offsets[1:])
    return pad_bytes(joined.encode(errors="surrogatepass")), offsets[:-1], offsets[1:]


def unpack_bytes(data: Bytes, offsets: Ints) -> list[bytes]:
    """Return the spans that `offsets` delimits in `data`."""
    packed = data.tobytes()
    return [packed[start:end] for start, end in pairwise(offsets.tolist())]


def unpack_strings(data: Bytes, offsets: Ints) -> list[str]:
    return [part.decode(errors="surrogatepass") for part in unpack_bytes(data, offsets)]


class StringTable:
    """Code 0 is the empty string.

    The caller serializes `intern` with itself and with `find`. A code that was returned may be read at any time.
    """

    def __init__(self) -> None:
        # With a secret seed, no sender can know which of its strings collide.
        self._seed = secrets.randbits(62)
        self._hashes = IntTable()
        self.data: BytesOut = allocate_buffer(256)
        self.offsets: Ints = np.zeros(len(self._hashes.keys) + 1, np.int64)
        self.intern_strings([""])

    def __len__(self) -> int:
        return self._hashes.count

    @property
    def size_bytes(self) -> int:
        return self._hashes.size_bytes + self.data.nbytes + self.offsets.nbytes

    def intern(self, text: Bytes, starts: Ints, ends: Ints) -> Ints:
        """Return the code of each span of the padded buffer `text`, adding those that are new."""
        codes, position, hashes = np.empty(len(starts), np.int64), 0, self._hashes
        while True:
            done_count, hashes.count = self._probe(text, starts[position:], ends[position:], codes[position:], True)
            if (position := position + done_count) == len(starts):
                return codes
            hashes.reserve(1)
            self.offsets = grow_array(self.offsets, len(hashes.keys) + 1)
            self.data = grow_array(self.data, self.offsets[len(self)] + ends[position] - starts[position] + PADDING)

    def find(self, text: Bytes, starts: Ints, ends: Ints) -> Ints:
        """Return the code of each span of the padded buffer `text`, or `NOT_FOUND`."""
        codes = np.empty(len(starts), np.int64)
        self._probe(text, starts, ends, codes, False)
        return codes

    def _probe(self, text: Bytes, starts: Ints, ends: Ints, codes: Ints, insert: bool) -> tuple[int, int]:
        table = self._hashes.slots, self._hashes.keys, len(self), self.data, self.offsets
        return _probe_strings(text, starts, ends, codes, insert, self._seed, *table)

    def intern_strings(self, strings: Sequence[str]) -> Ints:
        return self.intern(*pack_strings(strings))

    def find_strings(self, strings: Sequence[str]) -> Ints:
        return self.find(*pack_strings(strings))

    def get_sizes(self, codes: Ints) -> Ints:
        """Return the length in bytes of each string."""
        return self.offsets[codes + 1] - self.offsets[codes]

    def gather(self, codes: Ints) -> tuple[BytesOut, Ints]:
        """Return the strings in one padded buffer, and the `len(codes) + 1` offsets that delimit them."""
        offsets = np.zeros(len(codes) + 1, np.int64)
        np.cumsum(self.get_sizes(codes), out=offsets[1:])
        data = allocate_buffer(offsets[-1])
        _gather_strings(self.data, self.offsets, np.ascontiguousarray(codes, np.int64), data)
        return data, offsets

    def get_bytes(self, code: int) -> bytes:
        return self.data[self.offsets[code] : self.offsets[code + 1]].tobytes()

    def list_bytes(self, codes: Ints) -> list[bytes]:
        return unpack_bytes(*self.gather(codes))

    def decode(self, codes: Ints) -> list[str]:
        return unpack_strings(*self.gather(codes))

    def filter_by_prefix(self, codes: Ints, prefix: bytes) -> Ints:
        """Return the `codes` whose string starts with `prefix`."""
        matches = np.empty(len(codes), np.int64)
        return matches[: _filter_by_prefix(self.data, self.offsets, codes, pad_bytes(prefix), matches)]


@inline_kernel
def _is_equal(text: Bytes, start: int, data: BytesOut, data_start: int, size: int) -> bool:
    for offset in range(0, size, 8):
        difference = load_word(text, start + offset) ^ load_word(data, data_start + offset)
        if mask_low_bytes(difference, min(size - offset, 8)):
            return False
    return True


@kernel
def _probe_strings(
    text: Bytes,
    starts: Ints,
    ends: Ints,
    codes: Ints,
    insert: bool,
    seed: int,
    slots: Int32s,
    hashes: Ints,
    count: int,
    data: BytesOut,
    offsets: Ints,
) -> tuple[int, int]:
    """Return how many spans were processed before the table filled up, and the new `count`."""
    code = NOT_FOUND
    for position in range(len(starts)):
        start, size = starts[position], ends[position] - starts[position]
        if position and start == starts[position - 1] and ends[position] == ends[position - 1]:
            codes[position] = code
            continue
        # The first candidate is the next code, as senders repeat their strings in the same order.
        code, key, probe_count = code + 1, seed + size, 0
        while not (
            code < count
            and offsets[code + 1] - offsets[code] == size
            and _is_equal(text, start, data, offsets[code], size)
        ):
            if not probe_count:
                for offset in range(0, size, 8):
                    key = mix_bits(key ^ mask_low_bytes(load_word(text, start + offset), min(size - offset, 8)))
            # Strings with equal hashes take consecutive keys.
            key, probe_count = key + 1, probe_count + 1
            slot = find_slot(slots, hashes, key)
            if insert and not slots[slot]:
                if count == len(hashes) or offsets[count] + size + PADDING > len(data):
                    return position, count
                hashes[count], offsets[count + 1] = key, copy_bytes(data, offsets[count], text, start, start + size)
                count += 1
                slots[slot] = count
            code = slots[slot] - 1
            if code == NOT_FOUND:
                break
        codes[position] = code
    return len(starts), count


@kernel
def _gather_strings(data: Bytes, offsets: Ints, codes: Ints, output: BytesOut) -> None:
    size = 0
    for code in codes:
        size = copy_bytes(output, size, data, offsets[code], offsets[code + 1])


@kernel
def _filter_by_prefix(data: BytesOut, offsets: Ints, codes: Ints, prefix: Bytes, matches: Ints) -> int:
    size, match_count = len(prefix) - PADDING, 0
    for code in codes:
        if offsets[code + 1] - offsets[code] >= size and _is_equal(prefix, 0, data, offsets[code], size):
            matches[match_count] = code
            match_count += 1
    return match_count

"""The labels with which a selector shows its series, as columns of integer codes."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.buffers import allocate_buffer, pad_bytes
from metric_broker.kernels.decorators import Bytes, BytesOut, Ints
from metric_broker.kernels.hash_table import NOT_FOUND
from metric_broker.kernels.string_table import StringTable, pack_strings, unpack_strings
from metric_broker.model.addresses import get_group
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.store.metadata.tag_table import TagTable

GENERIC_METRIC = "metric"
"""The metric name under which every series is visible."""
BUILTIN_LABELS = ("address", "group", "name")

_LOCAL_BASE = 1 << 30
_HEX_DIGITS = np.frombuffer(b"0123456789ABCDEF", np.uint8)


class Matcher(NamedTuple):
    label: str
    value: str
    is_regex: bool = False
    is_negated: bool = False


def is_generic_selector(matchers: Sequence[Matcher]) -> bool:
    """Return whether the selector names `GENERIC_METRIC`, or no metric at all."""
    return Matcher(METRIC_LABEL, GENERIC_METRIC) in matchers or all(
        matcher.label != METRIC_LABEL for matcher in matchers
    )


def format_addresses(addresses: Ints) -> NDArray[np.uint8]:
    """Return the 9 ASCII bytes of each address, as a row of a matrix."""
    text: NDArray[np.uint8] = _HEX_DIGITS[addresses[:, None] >> np.array([28, 24, 20, 16, 0, 12, 8, 4, 0]) & 15]
    text[:, 4] = ord(":")
    return text


class LabelDictionary:
    """The strings of one query: the Domain's, and others that it adds. Equal strings have equal codes; 0 is "".

    Codes are below 2^31. One thread at a time may use it.
    """

    def __init__(self, tags: TagTable) -> None:
        self.tags = tags

    @cached_property
    def _local_strings(self) -> StringTable:
        return StringTable()

    def encode(self, strings: Sequence[str]) -> Ints:
        return self._encode_spans(*pack_strings(strings))

    def _encode_spans(self, text: Bytes, starts: Ints, ends: Ints) -> Ints:
        codes = self.tags.find_spans(text, starts, ends)
        if len(missing := (codes == NOT_FOUND).nonzero()[0]):
            codes[missing] = _LOCAL_BASE + self._local_strings.intern(text, starts[missing], ends[missing])
        return codes

    def encode_builtin_label(self, label: str, addresses: Ints, rows: Ints) -> Ints:
        """Return the codes of one of `BUILTIN_LABELS` for these series, whose `rows` are those of the Tag table."""
        if label == "name":
            return self.tags.get_row_codes("name", rows)
        if label == "address":
            starts = np.arange(len(addresses)) * 9
            return self._encode_spans(pad_bytes(format_addresses(addresses).tobytes()), starts, starts + 9)
        is_first = np.diff(get_group(addresses), prepend=-1) != 0
        starts = np.arange(np.count_nonzero(is_first)) * 9
        codes = self._encode_spans(pad_bytes(format_addresses(addresses[is_first]).tobytes()), starts, starts + 4)
        return np.asarray(codes[is_first.cumsum() - 1])

    def gather(self, codes: Ints) -> tuple[BytesOut, Ints]:
        """Return the strings in one padded buffer, and the `len(codes) + 1` offsets that delimit them."""
        is_local = codes >= _LOCAL_BASE
        if not is_local.any():
            return self.tags.strings.gather(codes)
        if is_local.all():
            return self._local_strings.gather(codes - _LOCAL_BASE)
        shared_data, shared_offsets = self.tags.strings.gather(np.where(is_local, 0, codes))
        local_data, local_offsets = self._local_strings.gather(np.where(is_local, codes - _LOCAL_BASE, 0))
        offsets = shared_offsets + local_offsets
        data, is_local_byte = allocate_buffer(offsets[-1]), is_local.repeat(np.diff(offsets))
        data[: offsets[-1]][is_local_byte] = local_data[: local_offsets[-1]]
        data[: offsets[-1]][~is_local_byte] = shared_data[: shared_offsets[-1]]
        return data, offsets

    def decode(self, codes: Ints) -> list[str]:
        return unpack_strings(*self.gather(codes))


class LabelView:
    """The label sets of the series that one selector matched.

    A generic series is named `GENERIC_METRIC`, and has `BUILTIN_LABELS` in place of any own labels of those names.
    Any other has its own metric and labels, and also `address` if another series of the view has the same ones.
    """

    def __init__(self, dictionary: LabelDictionary, addresses: Ints, matchers: Sequence[Matcher]) -> None:
        self._dictionary, self._tags, self._addresses = dictionary, dictionary.tags, addresses
        self._rows = self._tags.find_rows(addresses)
        self._is_generic = (self._tags.get_row_codes("metric", self._rows) == 0) | is_generic_selector(matchers)

    @cached_property
    def _has_address(self) -> NDArray[np.bool_]:
        hashes = self._tags.get_label_hashes(self._rows)
        ordered = np.sort(hashes[~self._is_generic])
        return np.asarray(self._is_generic | np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))

    def list_names(self) -> list[str]:
        """Return the names of the labels that any series has, sorted."""
        names = self._tags.list_label_names(self._rows)
        if len(self._rows):
            names.add(METRIC_LABEL)
        if self._has_address.any():
            names.add("address")
        if self._is_generic.any():
            names.add("group")
            names = names | {"name"} if self.get_column("name").any() else names - {"name"}
        return sorted(names)

    def get_column(self, label: str) -> Ints:
        """Return each series' value of `label` as a code of the dictionary; 0 if it has none."""
        codes = self._tags.get_label_codes(label, self._rows)
        if label == METRIC_LABEL and self._is_generic.any():
            codes[self._is_generic] = self._dictionary.encode([GENERIC_METRIC])[0]
        elif label in BUILTIN_LABELS and (mask := self._has_address if label == "address" else self._is_generic).any():
            codes[mask] = self._dictionary.encode_builtin_label(label, self._addresses[mask], self._rows[mask])
        return codes

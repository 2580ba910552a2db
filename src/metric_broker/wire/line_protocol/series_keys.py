"""Numbers the series in line protocol, so that Python handles each one once instead of at every point."""

import numpy as np

from metric_broker.kernels.decorators import Bytes, Ints
from metric_broker.kernels.hash_table import IntTable
from metric_broker.kernels.string_table import StringTable
from metric_broker.wire.line_protocol.parser import Fields

_DTYPE_BITS, _FIELD_NAME_BITS = 8, 27


class SeriesKeyCache:
    """Gives a dense index to each measurement with tags, field name and dtype, byte for byte as they were sent."""

    def __init__(self) -> None:
        self._series_keys, self._field_names, self._combinations = StringTable(), StringTable(), IntTable()

    def __len__(self) -> int:
        return self._combinations.count

    @property
    def size_bytes(self) -> int:
        return self._series_keys.size_bytes + self._field_names.size_bytes + self._combinations.size_bytes

    def intern(self, text: Bytes, fields: Fields) -> Ints:
        """Return the index of each of `fields`, which must have no errors."""
        offsets = [fields[name].astype(np.int64) for name in ("line_start", "tags_end", "name_start", "name_end")]
        keys = self._series_keys.intern(text, *offsets[:2]) << _FIELD_NAME_BITS
        keys |= self._field_names.intern(text, *offsets[2:])
        return self._combinations.insert(keys << _DTYPE_BITS | fields["dtype"])

    def get_parts(self, indexes: Ints) -> list[tuple[bytes, bytes, int]]:
        """Return the measurement with its tags, the field name and the dtype code of each index."""
        codes, dtype_codes = np.divmod(self._combinations.keys[indexes], 1 << _DTYPE_BITS)
        key_codes, name_codes = np.divmod(codes, 1 << _FIELD_NAME_BITS)
        columns = self._series_keys.list_bytes(key_codes), self._field_names.list_bytes(name_codes)
        return list(zip(*columns, dtype_codes.tolist(), strict=True))

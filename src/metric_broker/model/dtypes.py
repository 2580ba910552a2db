"""The 105 dtypes. A Tag's first hex digit says what x is, and its second what y is."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metric_broker.model.addresses import get_tag
from metric_broker.model.errors import BadRequestError, quote_value

SNS, CTS, X_F16, X_F32 = 3, 4, 5, 6
"""The x digits that the code branches on. Up to `SNS` the server sets x; up to `CTS` it is a time."""

DISCRETE, UNSIGNED, SIGNED, FLOAT = range(4)
"""The kinds of y: the upper two bits of its digit. The lower two give its size."""


@dataclass(frozen=True, slots=True)
class XType:
    name: str
    numpy: np.dtype[Any]
    """The type in which the server sends x."""
    precision_ns: int = 0
    """Server time is rounded down to a multiple of this; 0 where the client sets x."""

    @property
    def is_time(self) -> bool:
        return self.numpy.kind == "i"

    @property
    def is_server_time(self) -> bool:
        return self.precision_ns > 0


@dataclass(frozen=True, slots=True)
class YType:
    name: str
    numpy: np.dtype[Any]
    kind: int

    @property
    def is_discrete(self) -> bool:
        return self.kind == DISCRETE

    @property
    def is_string_in_json(self) -> bool:
        return self.kind != FLOAT and self.numpy.itemsize == 8

    @property
    def wide(self) -> np.dtype[Any]:
        """The 64-bit type that holds every value of this one."""
        return np.dtype(f"<{self.numpy.kind}8")


@dataclass(frozen=True, slots=True)
class Dtype:
    code: int
    """A Tag's upper byte."""
    x: XType
    y: YType

    @property
    def name(self) -> str:
        return f"{self.x.name}_{self.y.name}"


TAGS_PER_DTYPE = 256
_TIME = np.dtype("<i8")
X_TYPES = (
    XType("smin", _TIME, 60 * 10**9),
    XType("ssec", _TIME, 10**9),
    XType("sms", _TIME, 10**6),
    XType("sns", _TIME, 1),
    XType("cts", _TIME),
    XType("f16", np.dtype("<f2")),
    XType("f32", np.dtype("<f4")),
)
Y_TYPES = {
    kind << 2 | width: YType(f"{prefix}{8 << width}", np.dtype(f"<{numpy_kind}{1 << width}"), kind)
    for kind, (prefix, numpy_kind) in enumerate(zip("duif", "uuif", strict=True))
    for width in range(4)
    if (kind, width) != (FLOAT, 0)
}
DTYPES = {
    x_digit << 4 | y_digit: Dtype(x_digit << 4 | y_digit, x, y)
    for x_digit, x in enumerate(X_TYPES)
    for y_digit, y in Y_TYPES.items()
}
_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}

# By dtype code, invalid ones included: an op with an invalid dtype still has a length.
IS_VALID = np.array([code in DTYPES for code in range(256)])
Y_SIZE = tuple(1 << (code & 3) for code in range(256))
X_SIZE_FROM_SERVER = tuple(X_TYPES[code >> 4].numpy.itemsize if code >> 4 <= X_F32 else 0 for code in range(256))
X_SIZE_IN_PUB = tuple(size if code >> 4 > SNS else 0 for code, size in enumerate(X_SIZE_FROM_SERVER))


# These four take an int or an array, and kernels can call them (see `numbers`).
def get_dtype_code[Value: (int, NDArray[Any])](tag_or_address: Value) -> Value:
    return tag_or_address >> 8 & 0xFF  # type: ignore[no-any-return]


def get_x_digit[Value: (int, NDArray[Any])](tag_or_address: Value) -> Value:
    return tag_or_address >> 12 & 0xF  # type: ignore[no-any-return]


def get_y_digit[Value: (int, NDArray[Any])](tag_or_address: Value) -> Value:
    return tag_or_address >> 8 & 0xF  # type: ignore[no-any-return]


def get_y_kind[Value: (int, NDArray[Any])](tag_or_address: Value) -> Value:
    return tag_or_address >> 10 & 3  # type: ignore[no-any-return]


def make_tag(dtype_code: int, index: int = 0) -> int:
    """Return one of the `TAGS_PER_DTYPE` Tags of a dtype."""
    return dtype_code << 8 | index


def get_dtype(tag_or_address: int) -> Dtype:
    code = get_dtype_code(tag_or_address)
    if code not in DTYPES:
        raise BadRequestError(describe_invalid_dtype(tag_or_address))
    return DTYPES[code]


def parse_dtype(name: str) -> Dtype:
    if name not in _BY_NAME:
        raise BadRequestError(f'dtype must be a name such as "sns_f32" or "cts_i64", not {quote_value(name)}')
    return _BY_NAME[name]


def describe_invalid_dtype(tag_or_address: int) -> str:
    tag = get_tag(tag_or_address)
    return (
        f"Tag {tag:04X} has the invalid dtype {get_dtype_code(tag):02X}: "
        "its first digit must be 0 to 6, and its second not C"
    )

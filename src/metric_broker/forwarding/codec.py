"""Compresses the points of many series for the link, exactly.

A float series is scaled to integers by the power of ten that suits a sample of it. Each column of differences then
goes through pcodec, which is safe on untrusted input. Whatever the scaling gets wrong is sent as a correction.
"""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from pcodec import ChunkConfig, DeltaSpec, standalone

from metric_broker.kernels.decorators import Ints
from metric_broker.kernels.hash_table import find_distinct
from metric_broker.model import limits
from metric_broker.model.addresses import MAX_ADDRESS
from metric_broker.model.dtypes import DTYPES, FLOAT, get_dtype, get_dtype_code
from metric_broker.model.errors import BadRequestError
from metric_broker.model.numbers import decode_float_x, encode_float_x

_MAX_DECIMALS = 9
_UNSCALED = _MAX_DECIMALS + 1
_POWERS_OF_TEN = 10.0 ** np.arange(_UNSCALED + 1)
_SAMPLE_SIZE = 32
_SERIES_CONFIG = ChunkConfig()
_STEP_CONFIG = ChunkConfig(compression_level=6, delta_spec=DeltaSpec.no_op())
_F32_PADDING_BITS = 29
"""The low bits of a double that are zero if it holds an f32 or an f16."""
_FLOAT_SIZES = np.array(
    [DTYPES[code].y.numpy.itemsize if code in DTYPES and DTYPES[code].y.kind == FLOAT else 0 for code in range(256)]
)
"""By dtype code; 0 where y is an integer."""


class SeriesPoints(NamedTuple):
    """Addresses ascend, and so does x within a series. Each series has a point."""

    addresses: Ints
    offsets: Ints
    x: Ints
    y: Ints

    @classmethod
    def from_rows(cls, addresses: Ints, x: Ints, y: Ints) -> SeriesPoints:
        """Sort points that are in the order of publishing. Of those with one address and x, the last is kept."""
        if not _is_ascending(addresses, x):
            order = addresses.argsort(kind="stable")
            if not _is_ascending(addresses[order], x[order]):
                order = np.lexsort((x, addresses))
                order = order[np.append((np.diff(addresses[order]) != 0) | (np.diff(x[order]) != 0), True)]
            addresses, x, y = addresses[order], x[order], y[order]
        starts = np.append(len(x) > 0, addresses[1:] != addresses[:-1]).nonzero()[0]
        return cls(addresses[starts], np.append(starts, len(x)), x, y)

    @property
    def counts(self) -> Ints:
        return np.diff(self.offsets)

    def filter_series(self, is_kept: NDArray[np.bool_]) -> SeriesPoints:
        if is_kept.all():
            return self
        is_point_kept, offsets = is_kept.repeat(self.counts), np.append(0, self.counts[is_kept].cumsum())
        return SeriesPoints(self.addresses[is_kept], offsets, self.x[is_point_kept], self.y[is_point_kept])


class EncodedPoints(Struct, array_like=True):
    series_count: int
    point_count: int
    series_columns: tuple[bytes, bytes, bytes, bytes, bytes, bytes]
    """Address, point count, origin index, decimals, first x and first scaled y."""
    point_columns: tuple[bytes, bytes, bytes]
    """The steps of x and of scaled y within each series, and the corrections to y."""


def encode_points(points: SeriesPoints, origin_indexes: Ints) -> EncodedPoints:
    """`origin_indexes` has one element for each series."""
    counts, float_sizes = points.counts, _FLOAT_SIZES[get_dtype_code(points.addresses)]
    decimals = _choose_decimals(points, float_sizes)
    point_format = decimals.repeat(counts), float_sizes.repeat(counts)
    scaled = _scale_values(points.y, *point_format)
    starts, is_step = points.offsets[:-1], _mark_steps(points.offsets)
    series_columns = points.addresses, counts, origin_indexes, decimals, points.x[starts], scaled[starts]
    steps = np.diff(points.x)[is_step[1:]], np.diff(scaled)[is_step[1:]]
    point_columns = *steps, points.y - _restore_values(scaled, *point_format)
    columns: list[Any] = [
        tuple(_compress_column(column, config) for column in group)
        for group, config in ((series_columns, _SERIES_CONFIG), (point_columns, _STEP_CONFIG))
    ]
    return EncodedPoints(len(counts), len(points.x), *columns)


def decode_points(encoded: EncodedPoints) -> tuple[SeriesPoints, Ints]:
    """Return the points and each series' origin index. Raises `BadRequestError` unless they could have been stored."""
    series_count, point_count = encoded.series_count, encoded.point_count
    if not 0 < series_count <= point_count <= limits.FORWARD_BATCH_POINTS:
        raise BadRequestError(
            f"A batch has {point_count} points in {series_count} series: it must have 1 to "
            f"{limits.FORWARD_BATCH_POINTS} points, and one in each series"
        )
    addresses, counts, origin_indexes, decimals, first_x, first_scaled = (
        _decompress_column(column, series_count) for column in encoded.series_columns
    )
    for name, column, low, high in (
        ("address", addresses, 0, MAX_ADDRESS),
        ("point count", counts, 1, point_count),
        ("count of decimals", decimals, 0, _UNSCALED),
    ):
        if column.min() < low or column.max() > high:
            raise BadRequestError(f"A series' {name} is outside {low} to {high}")
    offsets = np.append(0, counts.cumsum())
    if offsets[-1] != point_count:
        raise BadRequestError(f"The series have {offsets[-1]} points, and the batch has {point_count}")
    x, scaled = (
        _compute_running_totals(first, _decompress_column(column, point_count - series_count), offsets)
        for first, column in zip((first_x, first_scaled), encoded.point_columns, strict=False)
    )
    y = _restore_values(scaled, decimals.repeat(counts), _FLOAT_SIZES[get_dtype_code(addresses)].repeat(counts))
    points = SeriesPoints(addresses, offsets, x, y + _decompress_column(encoded.point_columns[2], point_count))
    _validate_points(points)
    return points, origin_indexes


def _is_ascending(addresses: Ints, x: Ints) -> bool:
    return bool(((addresses[1:] > addresses[:-1]) | (addresses[1:] == addresses[:-1]) & (x[1:] > x[:-1])).all())


def _mark_steps(offsets: Ints) -> NDArray[np.bool_]:
    """Return for each point whether it follows another of its series."""
    is_step = np.ones(offsets[-1], np.bool_)
    is_step[offsets[:-1]] = False
    return is_step


def _compute_running_totals(first_values: Ints, steps: Ints, offsets: Ints) -> Ints:
    sums = np.zeros(offsets[-1], np.int64)
    sums[_mark_steps(offsets)] = steps
    sums.cumsum(out=sums)  # it wraps, as the differences did
    sums += (first_values - sums[offsets[:-1]]).repeat(np.diff(offsets))
    return sums


def _choose_decimals(points: SeriesPoints, float_sizes: Ints) -> Ints:
    """Return the fewest decimals that give each series' sample back, or `_UNSCALED`."""
    decimals, undecided = np.full(len(float_sizes), _UNSCALED), float_sizes.nonzero()[0]
    for candidate in range(_UNSCALED):
        if not len(undecided):
            break
        counts = points.counts[undecided]
        sizes = np.minimum(counts, _SAMPLE_SIZE)
        sample_starts = sizes.cumsum() - sizes
        ranks = np.arange(sizes.sum()) - sample_starts.repeat(sizes)
        sample = points.y[points.offsets[undecided].repeat(sizes) + ranks * (counts // sizes).repeat(sizes)]
        sample_format = np.full(len(sample), candidate), float_sizes[undecided].repeat(sizes)
        restored = _restore_values(_scale_values(sample, *sample_format), *sample_format)
        # Compared as floats, so that -0.0 costs one correction and not the series' scaling.
        is_exact = np.logical_and.reduceat(restored.view(np.float64) == sample.view(np.float64), sample_starts)
        decimals[undecided[is_exact]], undecided = candidate, undecided[~is_exact]
    return decimals


def _get_padding_bits(float_sizes: Ints) -> Ints:
    return np.where((float_sizes == 2) | (float_sizes == 4), _F32_PADDING_BITS, 0)


def _scale_values(y: Ints, decimals: Ints, float_sizes: Ints) -> Ints:
    with np.errstate(all="ignore"):
        scaled = np.rint(y.view(np.float64) * _POWERS_OF_TEN[decimals]).clip(-(2**53), 2**53).astype(np.int64)
    is_unscaled = decimals == _UNSCALED
    return np.where(is_unscaled, y >> _get_padding_bits(float_sizes), scaled) if is_unscaled.any() else scaled


def _restore_values(scaled: Ints, decimals: Ints, float_sizes: Ints) -> Ints:
    values = scaled / _POWERS_OF_TEN[decimals]
    is_f32, is_unscaled = float_sizes == 4, decimals == _UNSCALED
    if is_f32.any():
        values[is_f32] = values[is_f32].astype(np.float32)
    y = values.view(np.int64)
    return np.where(is_unscaled, scaled << _get_padding_bits(float_sizes), y) if is_unscaled.any() else y


def _compress_column(column: Ints, config: ChunkConfig) -> bytes:
    """A column of zeros is empty."""
    return bytes(standalone.simple_compress(np.ascontiguousarray(column), config)) if column.any() else b""


def _decompress_column(data: bytes, count: int) -> Ints:
    column = np.zeros(count, np.int64)
    try:
        progress = standalone.simple_decompress_into(data, column) if data else None
    except (RuntimeError, TypeError) as error:
        raise BadRequestError(f"A column of the batch does not decompress: {error}") from None
    if progress and not (progress.finished and progress.n_processed == count):
        raise BadRequestError(f"A column of the batch does not have {count} values")
    return column


def _validate_points(points: SeriesPoints) -> None:
    point_addresses = points.addresses.repeat(points.counts)
    if not _is_ascending(point_addresses, points.x) or (np.diff(points.addresses) == 0).any():
        raise BadRequestError("The points of a batch must ascend by address and x")
    codes, point_codes = find_distinct(get_dtype_code(points.addresses)), get_dtype_code(point_addresses)
    for code in codes.tolist():
        rows = point_codes == code if len(codes) > 1 else slice(None)
        dtype, x = get_dtype(point_addresses[rows].item(0)), points.x[rows]
        y = points.y[rows].view(dtype.y.wide)
        with np.errstate(all="ignore"):
            is_valid = (y.astype(dtype.y.numpy) == y) & np.isfinite(y)
            if dtype.x.is_time:
                is_valid &= x >= 0
            else:
                rounded = decode_float_x(x).astype(dtype.x.numpy)
                is_valid &= np.isfinite(rounded) & (encode_float_x(rounded.astype(np.float64)) == x)
        if not is_valid.all():
            raise BadRequestError(f"A point of the batch is outside the range of its dtype, {dtype.name}")

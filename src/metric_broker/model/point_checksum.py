"""The checksum by which a purge names the exact points that it may delete."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_point_checksum(batches: Iterable[tuple[NDArray[Any], NDArray[Any]]]) -> str:
    """Return the SHA-256 of each point's x and y as 64-bit little-endian numbers. `batches` are in ascending x."""
    digest = hashlib.sha256()
    for columns in batches:
        digest.update(np.column_stack([column.astype(f"<{column.dtype.kind}8").view("<u8") for column in columns]))
    return digest.hexdigest()

"""Recognizes the staging Tags of `move`, which neither PromQL nor a forward may take for measurements."""

import re

import numpy as np
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Ints
from metric_broker.model.dtypes import get_y_digit, make_tag, parse_dtype
from metric_broker.model.staging import STAGING_SOURCE_PREFIX, STAGING_Y_TYPE
from metric_broker.store.metadata.tag_table import TagTable

_Y_DIGIT = get_y_digit(make_tag(parse_dtype(f"cts_{STAGING_Y_TYPE}").code))
_SOURCE = re.compile(STAGING_SOURCE_PREFIX + "[0-9A-F]{4}:[0-9A-F]{4}")


def mask_staging_tags(tags: TagTable, addresses: Ints) -> NDArray[np.bool_]:
    mask: NDArray[np.bool_] = get_y_digit(addresses) == _Y_DIGIT
    if mask.any():
        sources, indexes = tags.get_distinct("source", addresses[mask])
        mask[mask.nonzero()] = np.array([bool(_SOURCE.fullmatch(source or "")) for source in sources])[indexes]
    return mask

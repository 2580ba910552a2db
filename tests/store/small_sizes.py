"""Shrinks the store's size constants, so that a few hundred points cross every boundary."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from metric_broker.store.blocks import (
    block_codec,
    chunk_codec,
    compaction,
    compaction_plan,
    deletion,
    index_repair,
    retention,
    rewrite,
    seal,
    series_index,
)
from metric_broker.store.head import head_block
from metric_broker.store.scan import batches, block_scan

_STORAGE_SIZES = {
    head_block: {"_MAX_UNSORTED_ADDRESSES": 2},
    block_codec: {"BLOCK_POINTS": 24, "BLOCK_BYTES": 150, "RUN_POINTS": 5},
    chunk_codec: {"MAX_POINTS": 16, "PAGE_POINTS": 4},
    series_index: {"PAGE_SERIES": 3},
    rewrite: {"_SLICE_ROWS": 4},
    seal: {"MIN_CHUNK_POINTS": 14, "_SLICE_POINTS": 60},
    compaction_plan: {"FAN_IN": 2, "TASK_POINTS": 60},
    compaction: {"_MIN_REPACKED_POINTS": 6, "_REPACKED_CHUNKS_PER_SLICE": 2},
    deletion: {"_SLICE_POINTS": 40},
    retention: {"_MAX_SORTED_POINTS": 8, "_HISTOGRAM_BINS": 4},
    index_repair: {"_SERIES_PER_SLICE": 4},
    batches: {"BATCH_POINTS": 32, "BATCH_SERIES": 7},
    block_scan: {"MAX_BLOCKS": 8},
}


@contextmanager
def patch_sizes(other_sizes=None):
    """`other_sizes` has further constants, by module."""
    with ExitStack() as stack:
        for module, sizes in (_STORAGE_SIZES | (other_sizes or {})).items():
            stack.enter_context(patch.multiple(module, **sizes))
        yield

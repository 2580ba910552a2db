"""The `address` and `name` of Arrow results: a text for each series, repeated for its rows."""

import numpy as np
import pyarrow as pa


def expand_runs(runs: pa.ChunkedArray, *, has_narrow_indices: bool = False) -> pa.DictionaryArray:
    """Turn run-end encoded texts into one dictionary array. Narrow indices have the type that pandas would cast to."""
    chunks = runs.chunks
    encoded = pa.chunked_array([chunk.values for chunk in chunks], pa.string()).combine_chunks().dictionary_encode()
    index_type = np.min_scalar_type(-len(encoded.dictionary) - 2) if has_narrow_indices else np.dtype(np.int32)
    if encoded.null_count == len(encoded):
        indices = pa.nulls(len(runs), pa.from_numpy_dtype(index_type))
    else:
        row_counts = np.concatenate([np.diff(chunk.run_ends.to_numpy(), prepend=0) for chunk in chunks])
        codes = encoded.indices.fill_null(-1).to_numpy().astype(index_type).repeat(row_counts)
        indices = pa.array(np.maximum(codes, 0), mask=codes < 0) if encoded.null_count else pa.array(codes)
    return pa.DictionaryArray.from_arrays(indices, encoded.dictionary, safe=False)

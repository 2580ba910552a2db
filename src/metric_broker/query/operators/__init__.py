"""The computations of queries, as kernels or NumPy calls over batches of many series."""

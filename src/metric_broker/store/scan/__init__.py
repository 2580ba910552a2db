"""Reads batches of points from head blocks, blocks and chunks. `store.reader` is its interface."""

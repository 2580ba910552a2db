"""Sealed points: blocks of many series, chunks of one, their index, and the maintenance that rewrites them."""

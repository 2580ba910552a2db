"""Checksums, the ranges that corruption has made unreadable, and the verification of a whole database."""

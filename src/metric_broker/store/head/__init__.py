"""Unsealed points in memory."""

"""Batching, send buffers and the connection registry, which every socket protocol shares."""

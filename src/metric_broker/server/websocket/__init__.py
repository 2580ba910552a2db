"""The WebSocket protocol, in its binary and JSON encodings."""

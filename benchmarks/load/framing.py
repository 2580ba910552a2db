"""The client's side of HTTP and WebSocket, as ready bytes."""

import base64
import os
import struct

import numpy as np

from benchmarks.load.connections import Connection
from benchmarks.servers.process import HOST, RunError

TEXT, BINARY = 0x81, 0x82
MASK = b"\x37\xfa\x21\x3d"


def build_http_request(method: str, path: str, headers: dict[str, str], body: bytes = b"") -> bytes:
    length = {"Content-Length": str(len(body))} if body else {}
    lines = "".join(f"{name}: {value}\r\n" for name, value in ({"Host": HOST} | headers | length).items())
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


def open_websocket(port: int, path: str, headers: dict[str, str]) -> Connection:
    upgrade = {
        "Upgrade": "websocket",
        "Connection": "Upgrade",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
    }
    connection = Connection(port)
    connection.transcript = response = bytearray()
    connection.request(build_http_request("GET", path, headers | upgrade), b"\r\n\r\n")
    connection.transcript = None
    if not response.startswith(b"HTTP/1.1 101"):
        raise RunError(f"the upgrade of {path} returned {bytes(response[:200])!r}")
    return connection


def build_frame(payload: bytes, opcode: int = BINARY) -> bytes:
    size = len(payload)
    if size < 126:
        header = struct.pack("!BB", opcode, 0x80 | size)
    elif size < 65_536:
        header = struct.pack("!BBH", opcode, 0x80 | 126, size)
    else:
        header = struct.pack("!BBQ", opcode, 0x80 | 127, size)
    mask = np.frombuffer(MASK * (size // 4 + 1), np.uint8, size)
    return header + MASK + (np.frombuffer(payload, np.uint8) ^ mask).tobytes()

"""A TCP proxy between a node and PostgreSQL, which injects a fault into one commit."""

import select
import socket
import socketserver
import threading
import time
from contextlib import suppress
from enum import Enum


class CommitFault(Enum):
    DROP_REQUEST = "the commit never arrives"
    DROP_RESPONSE = "its response is lost"
    DELAY_REQUEST = "it arrives after the node has given up on it"
    DROP_RESPONSE_AND_STAY_DOWN = "its response is lost, and the database stays out of reach"


class TcpProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, database_port):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.database_port, self.port = database_port, self.server_address[1]
        self.is_down = False
        self.fault = self.marker = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def inject_commit_fault(self, marker, fault):
        """Target the next transaction that sends these bytes. `fault` is None again once that has happened."""
        self.marker, self.fault = marker, fault

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, node, is_marked = self.server, self.request, False
        with suppress(OSError), socket.create_connection(("127.0.0.1", proxy.database_port)) as database:
            while True:
                source = select.select([node, database], [], [])[0][0]
                data = source.recv(1 << 16)
                if not data or proxy.is_down:
                    return
                if source is database:
                    node.sendall(data)
                elif is_marked and b"COMMIT" in data:
                    self._apply_fault(database, data)
                    return
                else:
                    is_marked |= bool(proxy.fault) and proxy.marker in data
                    database.sendall(data)

    def _apply_fault(self, database, commit):
        fault, self.server.fault = self.server.fault, None
        if fault is CommitFault.DELAY_REQUEST:
            self.request.shutdown(socket.SHUT_RDWR)
            time.sleep(0.5)
        if fault is not CommitFault.DROP_REQUEST:
            database.sendall(commit)
            database.recv(1 << 16)
        self.server.is_down = fault is CommitFault.DROP_RESPONSE_AND_STAY_DOWN

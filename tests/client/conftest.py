import socket
import threading
from contextlib import suppress

import pytest

from metric_broker.client import Client


@pytest.fixture
def client(domain):
    with Client(domain.url, domain.name, domain.key) as connected:
        yield connected


@pytest.fixture
def proxy(server):
    with FaultyProxy(server.port) as running:
        yield running


@pytest.fixture
def proxied_client(domain, proxy):
    """A client whose network the test can break."""
    with Client(proxy.url, domain.name, domain.key, retry_seconds=10) as connected:
        yield connected


class FaultyProxy:
    """Forwards TCP to a real server, and drops connections on request."""

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self.connection_count = 0
        self.is_down = False
        self.byte_limits = []
        """Each next connection is dropped once it has forwarded this many bytes from the server."""
        self.drops_next_response = False
        """The server's next bytes are lost, and the connection with them."""
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_connections(self):
        _shutdown_sockets(*self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                client_socket, _ = self._listener.accept()
                if self.is_down:
                    client_socket.close()
                    continue
                server_socket = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [client_socket, server_socket]
                self.connection_count += 1
                byte_limit = self.byte_limits.pop(0) if self.byte_limits else 2**62
                threading.Thread(
                    target=self._forward_requests, args=(client_socket, server_socket), daemon=True
                ).start()
                threading.Thread(
                    target=self._forward_responses, args=(client_socket, server_socket, byte_limit), daemon=True
                ).start()

    def _forward_requests(self, client_socket, server_socket):
        with suppress(OSError):
            while data := client_socket.recv(1 << 16):
                server_socket.sendall(data)
        _shutdown_sockets(server_socket)

    def _forward_responses(self, client_socket, server_socket, byte_limit):
        with suppress(OSError):
            while byte_limit > 0 and (data := server_socket.recv(1 << 16)):
                if self.drops_next_response:
                    self.drops_next_response = False
                    break
                client_socket.sendall(data[:byte_limit])
                byte_limit -= len(data)
        _shutdown_sockets(client_socket, server_socket)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shutdown_sockets(self._listener, *self._sockets)
        for sock in (self._listener, *self._sockets):
            sock.close()


def _shutdown_sockets(*sockets):
    for sock in sockets:
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

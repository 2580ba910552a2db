"""All open WebSocket and MQTT connections."""

import asyncio
from contextlib import suppress
from typing import Protocol

from metric_broker.broker.broker import Broker
from metric_broker.model.claims import Permissions, Principal
from metric_broker.model.errors import CloseCode
from metric_broker.server.transport.send_buffer import SendBudget

_CLOSE_TIMEOUT_SECONDS = 2
_STOPPING = (CloseCode.STOPPING, "The server is stopping")


class Connection(Protocol):
    @property
    def closing(self) -> object:
        """True once the connection accepts no more messages."""

    def close(self, code: CloseCode, reason: str) -> None:
        """Close after the replies to the messages that were accepted."""

    def tick(self) -> None:
        """Called every second."""


class ConnectionRegistry:
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.send_budget = SendBudget()
        self.slow_close_count = 0
        self._principals: dict[Connection, Principal | None] = {}
        self._connections_by_key: dict[tuple[str, int], dict[Connection, Principal]] = {}
        self._checked_permissions: dict[tuple[str, int], Permissions] = {}
        """For each key, the permissions that are known to cover those of all its connections."""
        self._is_stopping = False
        self._is_empty = asyncio.Event()

    @property
    def connection_count(self) -> int:
        return len(self._principals)

    def add(self, connection: Connection, principal: Principal | None) -> None:
        """A connection that authenticates in its own protocol is added with None, and later with its principal."""
        self._principals[connection] = principal
        self._is_empty.clear()
        if self._is_stopping:
            connection.close(*_STOPPING)
        if principal:
            self.broker.usage.pin(principal.domain)
            self._connections_by_key.setdefault((principal.domain, principal.key_id), {})[connection] = principal
            # The key may have changed since it was authenticated.
            _close_if_unauthorized(connection, principal, self._get_key_permissions(principal.domain, principal.key_id))

    def remove(self, connection: Connection) -> None:
        if principal := self._principals.pop(connection, None):
            self.broker.usage.unpin(principal.domain)
            key = (principal.domain, principal.key_id)
            del self._connections_by_key[key][connection]
            if not self._connections_by_key[key]:
                del self._connections_by_key[key]
                self._checked_permissions.pop(key, None)
        if not self._principals:
            self._is_empty.set()

    def list_key_connections(self, domain: str, key_id: int) -> list[Connection]:
        return list(self._connections_by_key.get((domain, key_id), ()))

    def close_unauthorized(self) -> None:
        """Close each connection whose key is revoked or expired, or has lost a permission that it holds."""
        for key, connections in list(self._connections_by_key.items()):
            key_permissions = self._get_key_permissions(*key)
            if key_permissions is None or key_permissions is not self._checked_permissions.get(key):
                if key_permissions is not None:
                    self._checked_permissions[key] = key_permissions
                for connection, principal in list(connections.items()):
                    _close_if_unauthorized(connection, principal, key_permissions)

    def tick(self) -> None:
        self.close_unauthorized()
        for connection in list(self._principals):
            connection.tick()

    def close_all(self) -> None:
        self._is_stopping = True
        for connection in list(self._principals):
            connection.close(*_STOPPING)

    async def wait_closed(self) -> None:
        await self.broker.committer.drain()
        with suppress(TimeoutError):
            if self._principals:
                await asyncio.wait_for(self._is_empty.wait(), _CLOSE_TIMEOUT_SECONDS)

    def _get_key_permissions(self, domain: str, key_id: int) -> Permissions | None:
        return self.broker.credentials.get_key_permissions(domain, key_id)


def _close_if_unauthorized(connection: Connection, principal: Principal, key_permissions: Permissions | None) -> None:
    if key_permissions is None:
        connection.close(CloseCode.REVOKED, "The key was revoked or has expired")
    elif not key_permissions.covers(principal.permissions):
        connection.close(CloseCode.TOO_SLOW, "The key has lost a claim that this connection holds: reconnect")

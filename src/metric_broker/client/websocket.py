"""Opens a bytes WebSocket, and backs off between reconnects."""

import asyncio
import logging
import random
import time
from typing import TYPE_CHECKING

from metric_broker.client.endpoint import Endpoint
from metric_broker.client.errors import UnreachableError, build_connect_error, parse_http_error

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

INITIAL_DELAY_SECONDS = 0.05
MAX_DELAY_SECONDS = 5.0

log = logging.getLogger("metric_broker.client")
# At the debug level websockets logs the handshake's headers, and so the key.
_socket_log = log.getChild("socket")
_socket_log.setLevel(logging.INFO)


async def open_websocket(endpoint: Endpoint) -> ClientConnection:
    """Raises UnreachableError where a later attempt may work, and another BrokerError where none will."""
    from websockets.asyncio.client import connect
    from websockets.exceptions import InvalidStatus, WebSocketException

    try:
        return await connect(
            "ws" + endpoint.api_url.removeprefix("http") + "/metric/connect/bytes",
            additional_headers=endpoint.headers,
            ssl=endpoint.tls,
            proxy=None if endpoint.is_local else True,
            compression=None,
            open_timeout=endpoint.timeout_seconds,
            ping_timeout=endpoint.timeout_seconds,
            close_timeout=1,
            logger=_socket_log,
        )
    except InvalidStatus as rejection:
        status = rejection.response.status_code
        error = parse_http_error(status, bytes(rejection.response.body))
        if status >= 500 or status == 429:
            raise UnreachableError(f"Cannot connect to {endpoint.url}: {error}") from None
        raise error from None
    except (OSError, WebSocketException) as error:
        raise build_connect_error(endpoint.url, error) from error


def build_connection_lost_error(endpoint: Endpoint, cause: Exception) -> UnreachableError:
    return UnreachableError(f"The connection to {endpoint.url} was lost: {cause}")


class Backoff:
    """Exponential backoff with jitter, so that the clients of a restarted server don't all reconnect at once."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._delay = INITIAL_DELAY_SECONDS

    async def wait(self, cause: UnreachableError) -> None:
        """Sleep before a retry. Raises `cause` once `timeout_seconds` have passed since the first failure."""
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._timeout_seconds
        if now >= self._deadline:
            raise cause
        log.info("%s; retrying", cause)
        await asyncio.sleep(min(self._delay * random.uniform(0.5, 1), self._deadline - now))
        self._delay = min(2 * self._delay, MAX_DELAY_SECONDS)

"""The HTTP connection from a site to its centre."""

import asyncio
import gzip
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from metric_broker.forwarding.protocol import MEDIA_TYPE, ROUTE, Batch, Reply, decode_message, encode_message
from metric_broker.model.errors import BadRequestError, UnavailableError
from metric_broker.store.forwarding.documents import Forward

if TYPE_CHECKING:
    import httpx

_TIMEOUT_SECONDS = 30
"""Without any progress. A slow link may take longer over a batch."""


class _ErrorBody(msgspec.Struct):
    message: str


class Link:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._client: httpx.AsyncClient | None = None

    def _create_client(self) -> httpx.AsyncClient:
        import httpx  # a server without forwards saves its memory

        logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs every request
        headers = {"Authorization": f"Bearer {self._forward.key}", "Content-Type": MEDIA_TYPE}
        return httpx.AsyncClient(headers=headers, timeout=_TIMEOUT_SECONDS)

    async def send(self, batch: Batch) -> Reply:
        """Raises `UnavailableError` on any failure, after which the batch may or may not have been stored."""
        if not self._forward.key:
            raise UnavailableError(
                "The forward has no key, as after a restore from a backup: repeat its `metric-broker forward add`"
            )
        # Loading the certificates takes long enough to delay acks.
        self._client = self._client or await asyncio.to_thread(self._create_client)
        import httpx

        body, headers = encode_message(batch), {}
        if batch.tags:
            body, headers = await asyncio.to_thread(gzip.compress, body, 6), {"Content-Encoding": "gzip"}
        url = f"{self._forward.url}/api/{self._forward.remote_domain}/metric{ROUTE}"
        try:
            response = await self._client.post(url, content=body, headers=headers)
            if response.status_code == httpx.codes.OK:
                return decode_message(response.content, Reply)
            cause = f"The centre responded with {response.status_code}"
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                cause += f": {msgspec.json.decode(response.content, type=_ErrorBody).message}"
        except (httpx.HTTPError, OSError, BadRequestError) as error:
            cause = f"The centre cannot be reached: {str(error) or type(error).__name__}"
        # The connection may be out of step. And a proxy's error may quote the request.
        await self.close()
        raise UnavailableError(cause.replace(self._forward.key, "…")[:500])

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

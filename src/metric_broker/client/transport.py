"""HTTP requests to one Domain, with every failure as a BrokerError."""

import io
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from metric_broker.client.endpoint import Endpoint
from metric_broker.client.errors import UnreachableError, build_connect_error, parse_http_error
from metric_broker.model.errors import BadRequestError, BrokerError, OutcomeUnknownError

if TYPE_CHECKING:
    import httpx

Json = dict[str, Any]


class Transport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._http: httpx.Client | None = None
        self._lock = threading.Lock()

    def request_json(self, method: str, path: str, body: Json | None = None, **params: object) -> Json:
        return self.request_json_with_headers(method, path, body, {}, params)

    def request_json_with_headers(
        self, method: str, path: str, body: Json | None, headers: Mapping[str, str], params: Mapping[str, Any]
    ) -> Json:
        import orjson

        with self._request(method, path, body, params, headers) as response:
            content = response.read()
        try:
            payload: Json = orjson.loads(content or b"{}")
        except ValueError:
            raise BrokerError(f"{self._endpoint.url} did not respond with JSON: is it a Metric Broker?") from None
        return payload

    def iterate_pages(self, path: str, field: str, **params: object) -> Iterator[Json]:
        """Yield the items of a paginated list, fetching each page on demand."""
        while True:
            payload = self.request_json("GET", path, None, **params)
            yield from payload[field]
            if payload["next"] is None:
                return
            params["page"] = payload["next"]

    @contextmanager
    def download(self, path: str, body: Json, **params: object) -> Iterator[io.BufferedIOBase]:
        """Yield a query's response as a streaming file."""
        with self._request("POST", path, body, params) as response:
            file = _ArrowReader(_ChunkFile(response.iter_bytes()))
            yield file
            file.read()  # Only the end of the transfer shows that it was complete.

    def close(self) -> None:
        if self._http is not None:
            self._http.close()
            self._http = None

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        body: Json | None,
        params: Mapping[str, Any],
        extra_headers: Mapping[str, str] | None = None,
    ) -> Iterator[httpx.Response]:
        import httpx

        content = None if body is None else _encode_json(body)
        headers = {} if body is None else {"Content-Type": "application/json"}
        headers.update(extra_headers or {})
        try:
            with self._get_http_client().stream(
                method, path, content=content, headers=headers, params=drop_none(params)
            ) as response:
                # The broker's only 5xx is 503. Any other comes from a proxy, which may have forwarded the request.
                if response.is_server_error and response.status_code != 503:
                    cause = f"{self._endpoint.url} responded with HTTP status {response.status_code}"
                    raise _build_lost_response_error(method, path, cause)
                if not response.is_success:
                    raise parse_http_error(response.status_code, response.read())
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError) as error:
            raise build_connect_error(self._endpoint.url, error) from error
        except httpx.RequestError as error:
            cause = f"The response from {self._endpoint.url} was interrupted: {error}"
            raise _build_lost_response_error(method, path, cause) from error

    def _get_http_client(self) -> httpx.Client:
        import httpx

        endpoint = self._endpoint
        with self._lock:
            if self._http is None:
                self._http = httpx.Client(
                    base_url=endpoint.api_url,
                    headers=endpoint.headers,
                    verify=endpoint.tls or False,  # Plain HTTP need not load certificates: no redirect is followed.
                    trust_env=not endpoint.is_local,
                    timeout=endpoint.timeout_seconds,
                    # Below the server's own five seconds, so that no request reuses a connection that is closing.
                    limits=httpx.Limits(keepalive_expiry=2),
                )
            return self._http


def _build_lost_response_error(method: str, path: str, cause: str) -> BrokerError:
    if method == "GET" or path.startswith("/metric/query/"):
        return UnreachableError(cause)
    return OutcomeUnknownError(f"This may or may not have taken effect. {cause}")


def drop_none(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def quote_path_segment(name: object) -> str:
    """Percent-encode `name` as one path segment."""
    return quote(str(name), safe="").replace(".", "%2E")


def _encode_json(body: Json) -> bytes:
    import orjson

    try:
        return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise BadRequestError(f"A field cannot be encoded as JSON: {error}") from None


class _ArrowReader(io.BufferedReader):
    def read_buffer(self, size: int) -> memoryview:
        """PyArrow prefers this to `read`. NumPy allocates large arrays in huge pages, which saves most page faults."""
        import numpy as np

        buffer = np.empty(size, np.uint8).data
        return buffer[: self.readinto(buffer)]


class _ChunkFile(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._remainder = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._remainder = self._remainder or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._remainder))
        buffer[:size] = self._remainder[:size]
        self._remainder = self._remainder[size:]
        return size

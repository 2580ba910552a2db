"""A client's server URL, Domain and credential."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlsplit

from metric_broker.model.errors import BadRequestError, UnauthorizedError


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str
    domain: str
    key: str = field(repr=False)
    tls: ssl.SSLContext | None
    timeout_seconds: float

    @property
    def api_url(self) -> str:
        return f"{self.url}/api/{quote(self.domain, safe='')}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"}

    @property
    def is_local(self) -> bool:
        """A proxy from the environment can't reach such a server, and must not see its key."""
        return urlsplit(self.url).hostname in ("127.0.0.1", "::1", "localhost")


def resolve_endpoint(
    url: str | None, domain: str | None, key: str | None, ca_file: str | Path | None, timeout_seconds: float
) -> Endpoint:
    """Fill in the arguments that are None from the environment, and then from the local default server."""
    url = os.environ.get("METRIC_BROKER_URL") if url is None else url
    key = os.environ.get("METRIC_BROKER_KEY") if key is None else key
    domain = os.environ.get("METRIC_BROKER_DOMAIN", "default") if domain is None else domain
    if url is None:
        url = f"http://127.0.0.1:{os.environ.get('METRIC_BROKER_PORT', '8750')}"
        key = _read_admin_key() if key is None else key
    url = _normalize_url(url)
    if key is None:
        raise UnauthorizedError(f"{url} needs a key: pass one, or set METRIC_BROKER_KEY")
    # HTTP libraries quote a header that they reject, which would put the key into an error message.
    if not re.fullmatch(r"[!-~]+", key.strip()):
        raise UnauthorizedError("key must be non-empty printable ASCII with no spaces")
    tls = ssl.create_default_context(cafile=ca_file) if url.startswith("https") else None
    return Endpoint(url, domain, key.strip(), tls, timeout_seconds)


def _read_admin_key() -> str:
    path = Path(os.environ.get("METRIC_BROKER_DATA", "data")) / "admin.key"
    if not path.is_file():
        raise UnauthorizedError(
            f"No key was passed and {path} does not exist: pass one, or set METRIC_BROKER_KEY or METRIC_BROKER_DATA"
        )
    return path.read_text()


def _normalize_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment or parts.username)
    except ValueError:
        is_valid = False
    if not is_valid or parts.scheme not in ("http", "https"):
        # A URL with user information or a query string may hold a credential, so it is not echoed.
        received = "one with credentials or a query" if set("@?#") & set(url) else repr(url)
        raise BadRequestError(f"url must look like http://127.0.0.1:8750 or https://broker.example.com, not {received}")
    return parts.geturl().rstrip("/")

"""Extracts the key or token from a request."""

import base64

from starlette.requests import HTTPConnection

from metric_broker.model.errors import UnauthorizedError


def parse_authorization(header: str | None, *, allow_user: bool = False) -> str:
    """Return the secret in `Bearer secret`; with `allow_user`, also in `Token [user:]secret` and Basic.

    Raises:
        UnauthorizedError: The header is missing, malformed or has another scheme.
    """
    scheme, _, text = (header or "").partition(" ")
    scheme = scheme.lower()
    if allow_user and scheme == "basic":
        try:
            text = base64.b64decode(text).decode()
        except ValueError:
            raise UnauthorizedError("Basic credentials must be user:key in base64") from None
    secret = (text.rpartition(":")[2] if allow_user else text).strip()
    if not secret or scheme not in (("bearer", "token", "basic") if allow_user else ("bearer",)):
        alternatives = ", `Token …`, or Basic's password" if allow_user else ""
        raise UnauthorizedError(f"Send a key or a token as `Authorization: Bearer …`{alternatives}")
    return secret


def extract_secret(request: HTTPConnection) -> str:
    """Return the secret in any form that InfluxDB's and Prometheus's clients send. The user name is ignored."""
    return parse_authorization(request.headers.get("authorization"), allow_user=True)

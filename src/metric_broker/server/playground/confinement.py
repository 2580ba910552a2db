"""Limits what a sandbox's visitor can hold of the server."""

from fastapi import Request

from metric_broker.model import limits
from metric_broker.model.claims import SANDBOX_DOMAIN
from metric_broker.model.errors import ForbiddenError, TooLargeError


def check_sandbox_request(request: Request, requested_domain: str | None) -> None:
    """Keep a sandbox's token from taking disk through Tag names, or memory through large bodies."""
    if requested_domain is None:  # line protocol takes its Domain from the credential, and allocates Tags
        raise ForbiddenError(f"A sandbox's token works only under /api/{SANDBOX_DOMAIN}")
    if request.scope["path"].rstrip().endswith("/tags/allocate"):
        raise ForbiddenError("A sandbox can't allocate Tags: publish to any Tag of its Group")
    headers = request.headers
    is_size_unknown = "transfer-encoding" in headers or "content-encoding" in headers
    if is_size_unknown or int(headers.get("content-length", 0)) > limits.SANDBOX_BODY_BYTES:
        raise TooLargeError(
            f"A sandbox takes a body of up to {limits.SANDBOX_BODY_BYTES} bytes, neither chunked nor compressed"
        )

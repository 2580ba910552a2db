"""Builds every HTTP error response."""

from collections.abc import Callable

import orjson
from starlette.responses import Response

from metric_broker.model.errors import BrokerError

ErrorFormat = Callable[[BrokerError, str], tuple[int, dict[str, str]]]
"""Returns the status and the JSON body for an error and its message, by one protocol's conventions."""

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class InternalServerError(BrokerError):
    status = 500


class MethodNotAllowedError(BrokerError):
    code, status = "bad_request", 405


class HeadersTooLargeError(BrokerError):
    code, status = "limit", 431


def format_rest_error(error: BrokerError, message: str) -> tuple[int, dict[str, str]]:
    return error.status, {"code": error.code, "message": message}


def build_error_response(error: BrokerError, error_format: ErrorFormat = format_rest_error) -> Response:
    # A message may quote a lone surrogate from the request, which JSON can't carry.
    status, body = error_format(error, str(error).encode(errors="replace").decode())
    return Response(orjson.dumps(body), status, _HEADERS_BY_STATUS.get(status), "application/json")

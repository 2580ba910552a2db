"""Calls the API's handlers directly. FastAPI's middleware and dependency solver would double a small request's cost."""

import logging
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from metric_broker.model.errors import BrokerError, OutcomeUnknownError
from metric_broker.server.http.errors import ErrorFormat, InternalServerError, build_error_response
from metric_broker.server.http.routing import Routes

log = logging.getLogger(__name__)


class _Route(NamedTuple):
    pattern: re.Pattern[str]
    handler: Callable[[Request], Awaitable[Response]]
    error_format: ErrorFormat


class Dispatcher:
    """Serves every route of the OpenAPI document. The static pages, /docs, 404 and 405 are left to `app`."""

    def __init__(self, app: FastAPI, collections: Iterable[Routes]) -> None:
        self._app = app
        self._routes: dict[tuple[str, str], list[_Route]] = {}
        """By method and last path segment, which is "" where it is a parameter."""
        for routes in collections:
            for route in routes.router.routes:
                if isinstance(route, APIRoute) and route.include_in_schema:
                    segment = "" if route.path.endswith("}") else route.path.rpartition("/")[2]
                    for method in route.methods or ():
                        entry = _Route(route.path_regex, route.endpoint, routes.error_format)
                        self._routes.setdefault((method, segment), []).append(entry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope["method"], scope["path"]
        for segment in (path.rpartition("/")[2].removesuffix("\n"), ""):
            for route in self._routes.get((method, segment), ()):
                if match := route.pattern.match(path):
                    scope["app"], scope["path_params"] = self._app, match.groupdict()
                    with ExitStack() as scope["state"]["cleanup"]:
                        response = await _call_handler(route, Request(scope, receive, send))
                        await response(scope, receive, send)
                    return
        await self._app(scope, receive, send)


async def _call_handler(route: _Route, request: Request) -> Response:
    try:
        return await route.handler(request)
    except BrokerError as error:
        if isinstance(error, OutcomeUnknownError):
            request.state.transport.abort()  # any response would claim an outcome
        return build_error_response(error, route.error_format)
    except Exception:
        log.exception("Unexpected error in %s %s", request.method, route.pattern.pattern)
        return build_error_response(InternalServerError("Internal error: see the server's log"), route.error_format)

"""Declares routes whose bodies and responses are msgspec structs. FastAPI only describes them in the OpenAPI document.

The credential is checked first, then the parameters, and only then is the body read.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Annotated, Any, get_type_hints

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import UNSET, Meta, Struct
from pydantic import TypeAdapter

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError
from metric_broker.server.http.bodies import SMALL_BODY_BYTES, read_body
from metric_broker.server.http.context import Authorized, authenticate_bearer
from metric_broker.server.http.errors import ErrorFormat, format_rest_error
from metric_broker.server.http.validation import check_parameter_names, decode_body, parse_parameter

Name = Annotated[str, Meta(max_length=limits.NAME_CHARACTERS)]
Hex = Annotated[str, Meta(examples=["000C"])]
HexRanges = Annotated[
    list[Hex | list[Hex]], Meta(min_length=1, examples=[["000C"]], description="Single values and [first, last] pairs")
]
Time = Annotated[str, Meta(examples=["2026-11-02T10:00:00Z"])]


class Body(Struct, forbid_unknown_fields=True):
    def to_changes(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not UNSET}


class Error(Struct):
    code: str
    message: str


DOCUMENTED_TYPES: list[Any] = [Error]
"""The types of the OpenAPI document's components."""
SCHEMA_REFERENCE = "#/components/schemas/{name}"


class Routes:
    def __init__(self, prefix: str, tag: str, error_format: ErrorFormat = format_rest_error) -> None:
        self.router, self.error_format = APIRouter(prefix=prefix, tags=[tag]), error_format
        """A handler added to `router` directly must take the request alone, and return a Response."""

    def add[Endpoint: Callable[..., Any]](
        self, method: str, path: str, status: int = 200, response_type: Any = None
    ) -> Callable[[Endpoint], Endpoint]:
        """Register an endpoint, which returns a struct, None, or a Response that holds a `response_type`.

        It may take `body`, `request`, an `Authorized` context, and path and query parameters. Unless it is a
        coroutine function, it runs in a thread.
        """

        def register(endpoint: Endpoint) -> Endpoint:
            hints = get_type_hints(endpoint, include_extras=True)
            body_type = hints.get("body")
            extra = {"requestBody": {"required": True, "content": _describe_content(body_type)}} if body_type else {}
            success = {} if status == 204 else {"content": _describe_content(response_type or hints["return"])}
            self.router.add_api_route(
                path,
                _build_handler(endpoint, self.router.prefix + path, body_type, status),
                methods=[method],
                status_code=status,
                name=endpoint.__name__,
                operation_id=endpoint.__name__,
                description=inspect.getdoc(endpoint),
                response_class=Response,
                responses={
                    status: success,
                    "default": {"description": "An error", "content": _describe_content(Error)},
                },
                openapi_extra=extra,
            )
            return endpoint

        return register


def _describe_content(struct_type: Any) -> dict[str, Any]:
    DOCUMENTED_TYPES.append(struct_type)
    return {"application/json": {"schema": {"$ref": SCHEMA_REFERENCE.format(name=struct_type.__name__)}}}


def _build_handler(
    endpoint: Callable[..., Any], path: str, body_type: Any, status: int
) -> Callable[[Request], Awaitable[Response]]:
    parameters = inspect.signature(endpoint).parameters
    documented = [parameter for name, parameter in parameters.items() if name not in ("body", "request")]
    context_name = next((parameter.name for parameter in documented if parameter.annotation == Authorized), None)
    # A trailing underscore lets a parameter have a keyword's name.
    inputs = {parameter.name.rstrip("_"): parameter for parameter in documented if parameter.name != context_name}
    query_names = {name for name in inputs if f"{{{name}}}" not in path and f"{{{name}:" not in path}
    is_async = inspect.iscoroutinefunction(endpoint)

    @cache
    def get_adapter(name: str) -> TypeAdapter[Any]:
        return TypeAdapter(inputs[name].annotation)

    async def handle_request(request: Request) -> Response:
        arguments: dict[str, Any] = {"request": request} if "request" in parameters else {}
        if context_name:
            arguments[context_name] = await authenticate_bearer(request, request.path_params["domain"])
        texts = request.path_params
        if request.scope["query_string"]:
            check_parameter_names(request.query_params, query_names)
            texts = {**request.query_params, **texts}
        for name, parameter in inputs.items():
            if name in texts:
                arguments[parameter.name] = parse_parameter(name, texts[name], get_adapter(name))
            elif parameter.default is parameter.empty:
                raise BadRequestError(f"The query parameter `{name}` is required")
        if body_type:
            data = await read_body(request) or b"{}"
            is_small = len(data) <= SMALL_BODY_BYTES
            arguments["body"] = (
                decode_body(data, body_type) if is_small else await asyncio.to_thread(decode_body, data, body_type)
            )
        result = await endpoint(**arguments) if is_async else await asyncio.to_thread(endpoint, **arguments)
        if result is None or isinstance(result, Response):
            return result or Response(status_code=status)
        return Response(msgspec.json.encode(result), status, media_type="application/json")

    handle_request.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in documented]
    )
    return handle_request

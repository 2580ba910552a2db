"""InfluxDB's write API, versions 1 and 2. It keeps InfluxDB's statuses, and ignores unknown parameters."""

import re
from collections.abc import Awaitable, Callable

import orjson
from fastapi import Request, Response

import metric_broker
from metric_broker.model.addresses import FULL_RANGE, Ranges
from metric_broker.model.errors import BadRequestError, BrokerError, ForbiddenError, NotFoundError, quote_value
from metric_broker.model.line_sources import parse_bucket_name
from metric_broker.server.http.bodies import read_body
from metric_broker.server.http.context import RequestContext, authenticate_request
from metric_broker.server.http.credentials import extract_secret
from metric_broker.server.http.errors import build_error_response
from metric_broker.server.http.forms import read_parameters
from metric_broker.server.http.routing import Routes
from metric_broker.server.influx.address_cache import Bucket
from metric_broker.server.influx.writer import LineProtocolWriter
from metric_broker.wire.line_protocol.parser import PRECISIONS

Endpoint = Callable[[Request], Awaitable[Response]]

_ERROR_CODES = {400: "invalid", 401: "unauthorized", 403: "forbidden", 404: "not found", 413: "request too large"}
_CREATE_DATABASE = re.compile(r"\s*CREATE\s+DATABASE\s+[^;\s][^;]*(;\s*)?", re.IGNORECASE)
_VERSION_HEADERS = {"X-Influxdb-Version": metric_broker.__version__, "X-Influxdb-Build": "Metric Broker"}
_GROUPS_FORMAT = "a Group such as 000C, or a range such as 0064-00C7"


def _format_error(error: BrokerError, message: str) -> tuple[int, dict[str, str]]:
    """Version 1's clients read `error`, and version 2's read `code` and `message`."""
    status = 400 if error.status == 422 else error.status
    return status, {"code": _ERROR_CODES.get(status, "unavailable"), "message": message, "error": message}


routes = Routes("", "InfluxDB", _format_error)


def _add_route(method: str, path: str, status: int) -> Callable[[Endpoint], Endpoint]:
    return routes.router.api_route(
        path,
        methods=[method],
        status_code=status,
        response_class=Response,
        responses={"default": {"description": "An error, in InfluxDB's format"}},
    )


async def _authenticate(request: Request) -> RequestContext:
    return await authenticate_request(request, None, request.query_params.get("p") or extract_secret(request))


def _parse_bucket(caller: RequestContext, request: Request, parameter: str) -> Bucket:
    if not (value := request.query_params.get(parameter)):
        raise BadRequestError(f"{parameter} is missing: give a name, {_GROUPS_FORMAT}")
    if (name := parse_bucket_name(value)) is None:
        first, is_range, last = value.partition("/")[0].partition("-")
        try:
            return Bucket(Ranges.from_json([(first, last if is_range else first)], parameter), None)
        except BadRequestError:
            raise NotFoundError(
                f"{parameter} {quote_value(value)} has only hex digits and hyphens, so it must be {_GROUPS_FORMAT}"
            ) from None
    if (groups_text := request.query_params.get("groups")) is not None:
        return Bucket(Ranges.from_text(groups_text, "groups"), name)
    groups, key = caller.permissions.groups["P"], caller.domain.keys.get(caller.principal.key_id)
    if not groups:
        raise ForbiddenError(f"Writing to {parameter} {quote_value(value)} needs the P claim on some Group")
    if key and key.admin and groups == FULL_RANGE:
        raise NotFoundError(
            f"With an admin's credential, {parameter} must be {_GROUPS_FORMAT}; received {quote_value(value)}. "
            "A name stands for the Groups on which a key has P, so create a key with P on a range"
        )
    return Bucket(groups, name)


def _parse_precision(request: Request) -> int | None:
    precision = request.query_params.get("precision")
    if precision and precision not in PRECISIONS:
        raise BadRequestError(f"precision must be one of {', '.join(PRECISIONS)}; received {quote_value(precision)}")
    return PRECISIONS[precision] if precision else None


async def _write_body(request: Request, parameter: str) -> Response:
    caller = await _authenticate(request)
    bucket = _parse_bucket(caller, request, parameter)
    caller.permissions.require("P", bucket.groups)
    unit_ns, body = _parse_precision(request), await read_body(request)
    writer: LineProtocolWriter = request.app.state.line_writer
    result = await writer.write(caller.principal, caller.domain, bucket, body, unit_ns)
    if result.invalid_line_count:
        response = build_error_response(BadRequestError(result.describe(body)), _format_error)
    else:
        response = Response(status_code=204)
    if result.skipped_text_count:
        response.headers["X-Skipped-String-Fields"] = str(result.skipped_text_count)
    return response


@_add_route("POST", "/api/v2/write", 204)
async def write_lines(request: Request) -> Response:
    """Stores line protocol in the Groups of `?bucket=`, with times in the unit of `?precision=`. Needs P."""
    return await _write_body(request, "bucket")


@_add_route("POST", "/write", 204)
async def write_lines_v1(request: Request) -> Response:
    """Stores line protocol in the Groups of `?db=`, with times in the unit of `?precision=`. Needs P."""
    return await _write_body(request, "db")


@_add_route("GET", "/ping", 204)
@_add_route("HEAD", "/ping", 204)
async def ping(request: Request) -> Response:
    """With `?verbose=true`, responds with 200 and the version. Needs no credential."""
    # As InfluxDB reads it.
    if request.query_params.get("verbose", "") in ("", "0", "false"):
        return Response(status_code=204, headers=_VERSION_HEADERS)
    return Response(orjson.dumps({"version": metric_broker.__version__}), 200, _VERSION_HEADERS, "application/json")


@_add_route("POST", "/query", 200)
async def create_database(request: Request) -> Response:
    """Accepts `q=CREATE DATABASE …`, which senders begin with. It changes nothing: every Group exists already."""
    await _authenticate(request)
    if not _CREATE_DATABASE.fullmatch(statement := (await read_parameters(request)).get("q", "")):
        raise BadRequestError(
            f"q may only be CREATE DATABASE; received {quote_value(statement)}. "
            "Read points with the REST or the Prometheus API"
        )
    return Response(b'{"results":[{"statement_id":0}]}', media_type="application/json")

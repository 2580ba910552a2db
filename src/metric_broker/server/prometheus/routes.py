"""The routes of the Prometheus API. They keep Prometheus's statuses, and ignore unknown parameters."""

from collections.abc import Callable

from fastapi import Request, Response
from starlette.datastructures import QueryParams

import metric_broker
from metric_broker.model.errors import BrokerError
from metric_broker.query.context import QueryContext
from metric_broker.query.promql.budget import EvaluationError
from metric_broker.server.http.context import authenticate_request
from metric_broker.server.http.credentials import extract_secret
from metric_broker.server.http.forms import read_parameters
from metric_broker.server.http.query_responses import stream_query
from metric_broker.server.http.routing import Routes
from metric_broker.server.prometheus import endpoints, rule_endpoints
from metric_broker.server.prometheus.endpoints import Parts, encode_success

type Endpoint = Callable[[QueryContext, QueryParams], Parts]

_METADATA = {"metric": [{"type": "gauge", "help": "Every series, by its group, address and name", "unit": ""}]}
# Clients choose their requests by the version, so it is that of the Prometheus whose behavior is implemented.
_BUILD_INFO = {"version": "3.9.1", "revision": f"metric-broker-{metric_broker.__version__}"}
_BUILD_INFO |= dict.fromkeys(("branch", "buildUser", "buildDate", "goVersion"), "")

_ENDPOINTS: dict[str, tuple[str, Endpoint]] = {
    "/query": ("`query` at `time`.", endpoints.query_instant),
    "/query_range": ("`query` at each `step` from `start` to `end`.", endpoints.query_range),
    "/query_exemplars": ("Always empty: no exemplars are stored.", lambda *_: encode_success([])),
    "/series": ("The labels of each series that a `match[]` selects.", endpoints.list_series),
    "/labels": ("The names of labels.", endpoints.list_label_names),
    "/label/{name}/values": ("The values of one label.", endpoints.list_label_values),
    "/rules": ("The alert and recording rules.", rule_endpoints.list_rules),
    "/alerts": ("The pending and firing alerts.", rule_endpoints.list_alerts),
    "/metadata": ("Describes the metric `metric`.", lambda *_: encode_success(_METADATA)),
    "/status/buildinfo": ("The version of Prometheus whose API this follows.", lambda *_: encode_success(_BUILD_INFO)),
}


def _format_error(error: BrokerError, message: str) -> tuple[int, dict[str, str]]:
    status, error_type = error.status, error.code
    if isinstance(error, EvaluationError) or error.code == "limit":
        error_type = "execution"
    elif error.code == "bad_request":
        status, error_type = 400, "bad_data"
    elif status == 503:
        error_type = "unavailable"
    return status, {"status": "error", "errorType": error_type, "error": message}


routes = Routes("/api/{domain}/metric/prometheus/api/v1", "Prometheus", _format_error)


def _add_route(path: str, description: str, endpoint: Endpoint) -> None:
    async def handle_request(request: Request) -> Response:
        caller = await authenticate_request(request, request.path_params["domain"], extract_secret(request))
        parameters = await read_parameters(request)
        if "name" in request.path_params:
            parameters = QueryParams([*parameters.multi_items(), ("name", request.path_params["name"])])
        return await stream_query(caller, request, lambda context: endpoint(context, parameters), "application/json")

    path_names = ("domain", "name") if "{name}" in path else ("domain",)
    documented = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in path_names]
    for method in ("GET", "POST"):
        routes.router.add_api_route(
            path,
            handle_request,
            methods=[method],
            name=f"prometheus {path[1:]}",
            description=f"{description} Only Groups with S are read.",
            responses={"default": {"description": "An error, in Prometheus's format"}},
            openapi_extra={"parameters": documented, "security": [{"HTTPBearer": []}]},
        )


for _path, (_description, _endpoint) in _ENDPOINTS.items():
    _add_route(_path, _description, _endpoint)

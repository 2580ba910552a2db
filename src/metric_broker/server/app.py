"""The HTTP application: its routes, its errors and its OpenAPI document."""

from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

import metric_broker
from metric_broker.forwarding.receiver import ForwardReceiver
from metric_broker.forwarding.worker import ForwardWorker
from metric_broker.ingest.resolver import SourceResolver
from metric_broker.model.errors import NotFoundError
from metric_broker.query.executor import QueryExecutor
from metric_broker.server.http import routing
from metric_broker.server.http.bodies import BodyReader
from metric_broker.server.http.dispatcher import Dispatcher
from metric_broker.server.http.errors import MethodNotAllowedError, build_error_response
from metric_broker.server.http.routes import (
    audit,
    dashboards,
    data,
    expressions,
    forwards,
    keys,
    pages,
    queries,
    retention,
    rules,
    series,
    series_list,
    settings,
    status,
    tags,
)
from metric_broker.server.influx import routes as influx
from metric_broker.server.influx.writer import LineProtocolWriter
from metric_broker.server.mqtt import routes as mqtt_routes
from metric_broker.server.mqtt.service import MqttService
from metric_broker.server.playground import routes as playground
from metric_broker.server.prometheus import routes as prometheus
from metric_broker.server.transport.registry import ConnectionRegistry

_ROUTES = (
    data,
    queries,
    expressions,
    series_list,
    series,
    settings,
    retention,
    tags,
    rules,
    dashboards,
    audit,
    forwards,
    keys,
    influx,
    prometheus,
    mqtt_routes,
    status,
    playground,
    pages,
)
_DESCRIPTION = """Publish, query and manage measurements. Authorize with a key or a token.

Live delivery is on the WebSockets `/api/{domain}/metric/connect/bytes` and `/api/{domain}/metric/connect/json`."""


def create_app(
    sockets: ConnectionRegistry, resolver: SourceResolver, mqtt: MqttService, *, public_playground: bool = False
) -> ASGIApp:
    app: FastAPI = FastAPIOffline(
        title="Metric Broker",
        version=metric_broker.__version__,
        description=_DESCRIPTION,
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.broker, app.state.sockets, app.state.executor = sockets.broker, sockets, QueryExecutor()
    app.state.public_playground, app.state.body_reader = public_playground, BodyReader()
    app.state.resolver, app.state.mqtt = resolver, mqtt
    app.state.line_writer = LineProtocolWriter(sockets.broker, app.state.resolver)
    app.state.forward_receiver = ForwardReceiver(sockets.broker)
    app.state.forward_worker = ForwardWorker(sockets.broker.store)
    sockets.broker.workers.add(app.state.forward_worker)
    playground.install(app, sockets)
    for module in _ROUTES:
        app.include_router(module.routes.router)
    app.add_exception_handler(HTTPException, _handle_routing_error)
    _add_schemas(app)
    dispatcher = Dispatcher(app, [module.routes for module in _ROUTES])
    # Outermost, so that errors carry the headers too. No cookie is ever read, so every origin may call.
    return CORSMiddleware(
        dispatcher, ["*"], ["*"], ["*"], allow_private_network=True, expose_headers=["Retry-After", "ETag"]
    )


async def _handle_routing_error(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    error_type = MethodNotAllowedError if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED else NotFoundError
    response = build_error_response(error_type(f"{HTTPStatus(error_type.status).phrase}: /docs lists the routes"))
    response.headers.update(error.headers or {})
    return response


def _add_schemas(app: FastAPI) -> None:
    build_paths = app.openapi

    def build_document() -> dict[str, Any]:
        document = build_paths()
        _, schemas = msgspec.json.schema_components(routing.DOCUMENTED_TYPES, ref_template=routing.SCHEMA_REFERENCE)
        document["components"].setdefault("schemas", {}).update(schemas)
        return document

    app.openapi = build_document  # type: ignore[method-assign]

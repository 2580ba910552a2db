"""Runs the server until it is told to stop."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import uvicorn

from metric_broker.broker.broker import Broker
from metric_broker.ingest.resolver import SourceResolver
from metric_broker.model import limits
from metric_broker.model.errors import BrokerError
from metric_broker.rules.runner import RuleService
from metric_broker.server.allocator import configure_allocator
from metric_broker.server.app import create_app
from metric_broker.server.http.protocol import BoundedHttpProtocol
from metric_broker.server.mqtt.listener import start_listener
from metric_broker.server.mqtt.service import MqttService
from metric_broker.server.mqtt.websocket import MqttWebSocket
from metric_broker.server.transport.registry import ConnectionRegistry
from metric_broker.server.websocket.batch import WebSocketAcceptor
from metric_broker.server.websocket.upgrade import UpgradeProtocol
from metric_broker.store.database.disk_space import DiskSpaceMonitor
from metric_broker.store.store import Store

log = logging.getLogger(__name__)

_TICK_SECONDS = 1
_BACKLOG = 4096
_RESERVED_FILE_DESCRIPTORS = 128
_SHUTDOWN_TIMEOUT_SECONDS = 10


class ServerOptions(NamedTuple):
    listener: socket.socket
    mqtt_listener: socket.socket | None
    tls: tuple[Path, Path] | None
    """The certificate and its key."""
    public_playground: bool
    on_ready: Callable[[], None]


def serve(store: Store, space: DiskSpaceMonitor | None, options: ServerOptions) -> None:
    # A commit waits for the GIL several times, and by default a sealing or querying thread would keep it for 5 ms.
    sys.setswitchinterval(0.0005)
    configure_allocator()
    # Under TLS, the event loop warns of every write to a peer that has just gone.
    logging.getLogger("asyncio").addFilter(lambda record: "SSL connection is closed" not in str(record.msg))
    with asyncio.Runner(loop_factory=uvicorn.Config(None).get_loop_factory()) as runner:  # type: ignore[arg-type]
        runner.run(_run(store, space, options))


def bind(host: str, port: int, option: str = "--port") -> socket.socket:
    """Bind the port, so that a conflict shows at once. Nothing is accepted until the server is ready."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise BrokerError(
            f"Can't listen on {host} port {port} ({error.strerror}): choose another --host or {option}"
        ) from None
    return listener


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        sockets: ConnectionRegistry,
        mqtt: MqttService,
        options: ServerOptions,
        max_connections: int,
    ) -> None:
        super().__init__(config)
        self._sockets, self._mqtt, self._options, self._max_connections = sockets, mqtt, options, max_connections
        self._mqtt_server: asyncio.Server | None = None

    def handle_exit(self, sig: int, frame: object) -> None:
        """uvicorn's own would raise the signal again afterwards, before the store has been closed."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if listener := self._options.mqtt_listener:
            self._mqtt_server = await start_listener(
                listener,
                self._mqtt,
                self._sockets,
                tls=self.config.ssl,
                backlog=_BACKLOG,
                has_capacity=self._has_capacity,
            )
        await super().startup(sockets)
        # What was imported lives for ever; scanning it in every full collection would stall acks for 50 ms.
        gc.freeze()
        gc.enable()
        self._options.on_ready()

    def _has_capacity(self) -> bool:
        return len(self.server_state.connections) + self._sockets.connection_count < self._max_connections

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping")
        if self._mqtt_server:
            self._mqtt_server.close()
        self._sockets.close_all()
        await asyncio.gather(super().shutdown(sockets), self._sockets.wait_closed())
        await self._mqtt.stop()


async def _run(store: Store, space: DiskSpaceMonitor | None, options: ServerOptions) -> None:
    listener, _, tls, public_playground, _ = options
    broker = Broker(store, space)
    sockets, max_connections = ConnectionRegistry(broker), _raise_file_limit()
    resolver = SourceResolver(store)
    RuleService(broker, resolver).install()
    mqtt = MqttService(broker, resolver)
    accept_mqtt = partial(MqttWebSocket, sockets, mqtt.authenticate)
    config = uvicorn.Config(
        create_app(sockets, resolver, mqtt, public_playground=public_playground),
        http=partial(
            BoundedHttpProtocol,
            max_connections=max_connections,
            count_other_connections=lambda: sockets.connection_count,
        ),  # type: ignore[arg-type]
        ws=partial(UpgradeProtocol, broker, WebSocketAcceptor(sockets), accept_mqtt),  # type: ignore[arg-type]
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,  # it would print query strings, and so credentials
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        ssl_certfile=tls and tls[0],
        ssl_keyfile=tls and tls[1],
    )
    async with broker.run():
        server_task = asyncio.create_task(_Server(config, sockets, mqtt, options, max_connections).serve([listener]))
        periodic_task = asyncio.create_task(_run_periodic_tasks(broker, sockets))
        done, _ = await asyncio.wait((server_task, periodic_task, broker.crashed), return_when=asyncio.FIRST_COMPLETED)
        periodic_task.cancel()
        done.pop().result()


async def _run_periodic_tasks(broker: Broker, sockets: ConnectionRegistry) -> None:
    while True:
        await broker.run_periodic_tasks()
        sockets.tick()
        await asyncio.sleep(_TICK_SECONDS)


def _raise_file_limit() -> int:
    """Raise the process's limit on open files, and return the number of connections that it allows."""
    if sys.platform == "win32":
        return limits.CONNECTIONS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    required = limits.CONNECTIONS + _RESERVED_FILE_DESCRIPTORS
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, required if hard < 0 else min(required, hard)), hard))
    max_connections = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], required) - _RESERVED_FILE_DESCRIPTORS
    if max_connections < limits.CONNECTIONS:
        log.info("The limit on open files allows %d connections", max_connections)
    return max_connections

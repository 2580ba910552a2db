"""`metric-broker serve`."""

import logging
import shlex
import shutil
import socket
import ssl
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from metric_broker.cli.server_options import (
    DEFAULT_DATA,
    DEFAULT_REPLAY_MB,
    Data,
    DatabaseUrl,
    ReplayMb,
    build_server_option,
    open_postgres,
    reject_reserved_domain,
)
from metric_broker.kernels.precompile import compile_in_workers, configure_imports
from metric_broker.model.errors import BadRequestError, BrokerError, ConflictError
from metric_broker.model.limits import MIB

if TYPE_CHECKING:
    from metric_broker.store.database.data_directory import DataDirectory
    from metric_broker.store.database.disk_space import DiskSpaceMonitor
    from metric_broker.store.metadata.registry import Registry
    from metric_broker.store.store import Store

commands = typer.Typer()
log = logging.getLogger(__name__)

_LOG_LEVEL = logging.INFO
_SIGN_IN_SECONDS = 3600
_DEFAULT_PORT = 8750


@commands.command(
    rich_help_panel="Server", epilog="Example: metric-broker serve --data /var/lib/metric-broker --host 0.0.0.0"
)
def serve(
    data: Data = DEFAULT_DATA,
    host: Annotated[str, build_server_option("host", "The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[
        int, build_server_option("port", "The port for HTTP and WebSockets.", min=0, max=65535)
    ] = _DEFAULT_PORT,
    mqtt_port: Annotated[
        int | None, build_server_option("mqtt-port", "A port for MQTT, such as 1883; 8883 with TLS.", min=0, max=65535)
    ] = None,
    domain: Annotated[str, build_server_option("domain", "The Domain to create if there is none yet.")] = "default",
    tls_cert: Annotated[
        Path | None, build_server_option("tls-cert", "A PEM certificate chain.", exists=True, dir_okay=False)
    ] = None,
    tls_key: Annotated[
        Path | None, build_server_option("tls-key", "Its PEM private key.", exists=True, dir_okay=False)
    ] = None,
    database: DatabaseUrl = None,
    allow_async_failover: Annotated[
        bool,
        build_server_option(
            "allow-async-failover", "Accept a --database with several hosts but no synchronous standby."
        ),
    ] = False,
    replay_mb: ReplayMb = DEFAULT_REPLAY_MB,
    public_playground: Annotated[
        bool, build_server_option("public-playground", "Give sandboxes to visitors without a key.")
    ] = False,
) -> None:
    """Run the broker. The first start creates a Domain and its admin key."""
    configure_imports()
    from metric_broker.kernels.decorators import cache_miss_handlers
    from metric_broker.store.database.data_directory import DataDirectory

    cache_miss_handlers.append(compile_in_workers)
    logging.basicConfig(level=_LOG_LEVEL, format="%(asctime)s %(levelname)s %(message)s")
    tls, directory = _validate_tls_files(tls_cert, tls_key), DataDirectory(data).create()
    with _open_store(directory, database, replay_mb * MIB, allow_async_failover) as (store, disk_space):
        from metric_broker.server import runtime as server

        listener = server.bind(host, port)
        mqtt_listener = _bind_mqtt_port(host, mqtt_port, port)
        is_new = _create_first_domain(store.registry, directory, domain)
        on_ready = partial(_print_startup_banner, _format_url(listener, bool(tls)), store.registry, directory, is_new)
        server.serve(store, disk_space, server.ServerOptions(listener, mqtt_listener, tls, public_playground, on_ready))


def _bind_mqtt_port(host: str, mqtt_port: int | None, port: int) -> socket.socket | None:
    from metric_broker.server.runtime import bind

    if mqtt_port and mqtt_port == port:
        raise BadRequestError(f"--mqtt-port ({mqtt_port}) must differ from --port, which serves MQTT at /mqtt")
    return None if mqtt_port is None else bind(host, mqtt_port, "--mqtt-port")


@contextmanager
def _open_store(
    directory: DataDirectory, url: str | None, window_bytes: int, allow_async_failover: bool
) -> Iterator[tuple[Store, DiskSpaceMonitor | None]]:
    """Open the store. Every check that can fail comes before the slow imports."""
    if url:
        with closing(open_postgres(url)) as postgres:
            if not allow_async_failover:
                postgres.require_synchronous_failover()
            log.info("Starting on PostgreSQL")
            from metric_broker.store.cluster.shared_store import SharedStore

            yield SharedStore(postgres, time.time_ns, window_bytes), None
        return
    with directory.lock(), closing(directory.open_database()) as sqlite:
        log.info("Starting on %s", directory.path)
        from metric_broker.store.database.disk_space import DiskSpaceMonitor
        from metric_broker.store.store import Store

        sqlite.restore_page_size()
        disk_space = DiskSpaceMonitor(directory)
        try:
            yield Store(sqlite, time.time_ns, window_bytes), disk_space
        finally:
            disk_space.release_ballast()


def _validate_tls_files(certificate: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if not certificate and not key:
        return None
    if not (certificate and key):
        raise BadRequestError(f"--tls-cert ({certificate}) and --tls-key ({key}) go together: pass both")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password=lambda: b"")
    except ssl.SSLError as error:
        raise BadRequestError(
            f"{certificate} and {key} are not a PEM certificate and its unencrypted key: {error}"
        ) from None
    return certificate, key


def _create_first_domain(registry: Registry, directory: DataDirectory, domain: str) -> bool:
    from metric_broker.broker.auth.credentials import Credentials

    if registry.list_names():
        return False
    reject_reserved_domain(domain)
    try:
        Credentials(registry).create_domain(domain, directory.save_admin_key)
    except ConflictError:  # another node was first
        return False
    return True


def _format_url(listener: socket.socket, has_tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _print_startup_banner(url: str, registry: Registry, directory: DataDirectory, is_new: bool) -> None:
    log.info("Listening on %s", url)
    if is_new:
        # After `make run` the command is in a virtual environment that the other terminal hasn't activated.
        command = "metric-broker" if shutil.which("metric-broker") else Path(sys.executable).with_name("metric-broker")
        domain = min(registry.list_names())
        print(
            f'\nCreated the Domain "{domain}". Its admin key is in {directory.admin_key_path}.',
            "Next, in another terminal in this directory:\n",
            *(f"  export {assignment}" for assignment in _list_client_variables(url, domain, directory)),
            f"  {command} pub shed_temp 23.5 --group 0020    # stores a point",
            f"  {command} demo                               # publishes a simulated plant, with a dashboard",
            sep="\n",
        )
    # Only on a terminal: anywhere else the output is a log, and no credential may reach a log.
    fragment = _build_sign_in_fragment(registry, directory) if sys.stdout.isatty() else ""
    print(f"\nConsole:   {url}/me/metric/{fragment}\nREST API:  {url}/docs\n", flush=True)


def _list_client_variables(url: str, domain: str, directory: DataDirectory) -> list[str]:
    """Return the shell assignments that client commands need in order to reach this server."""
    variables = {} if domain == "default" else {"DOMAIN": shlex.quote(domain)}
    origin, _, port = url.rpartition(":")
    if origin == "http://127.0.0.1":
        if int(port) != _DEFAULT_PORT:
            variables["PORT"] = port
        if directory.path != DEFAULT_DATA:
            variables["DATA"] = shlex.quote(str(directory.path))
    else:  # With a URL, clients do not read admin.key.
        variables |= {"URL": shlex.quote(url), "KEY": f'"$(cat {shlex.quote(str(directory.admin_key_path))})"'}
    return [f"METRIC_BROKER_{name}={value}" for name, value in variables.items()]


def _build_sign_in_fragment(registry: Registry, directory: DataDirectory) -> str:
    from metric_broker.broker.auth.credentials import Credentials

    credentials = Credentials(registry)
    try:
        principal = credentials.authenticate(None, directory.admin_key_path.read_text().strip())
        return f"#domain={principal.domain}&token={credentials.create_token(principal, _SIGN_IN_SECONDS, None)[0]}"
    except BrokerError, OSError:  # the key was removed or revoked
        return ""

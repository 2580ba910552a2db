"""The routes that give sandboxes to the Playground's visitors, and the limit on their connections."""

from functools import partial
from typing import Annotated

from fastapi import FastAPI, Query, Request
from msgspec import Meta, Struct

from metric_broker.broker.sandboxes import Sandbox, SandboxManager
from metric_broker.model import limits
from metric_broker.model.addresses import format_group, parse_group
from metric_broker.model.claims import SANDBOX_DOMAIN
from metric_broker.model.errors import CloseCode, UnauthorizedError
from metric_broker.model.times import format_time
from metric_broker.server.http.context import authenticate_bearer
from metric_broker.server.http.routing import Hex, Routes, Time
from metric_broker.server.transport.registry import ConnectionRegistry

routes = Routes("/playground", "Playground")


_CONNECTION_LIMIT_REASON = (
    f"Connection limit reached: sandbox_connections={limits.SANDBOX_CONNECTIONS}, "
    f"playground_connections={limits.PLAYGROUND_CONNECTIONS}"
)


class Terms(Struct):
    public: Annotated[bool, Meta(description="Whether a sandbox is given without a credential")]
    points: int
    seconds: int


class SandboxInfo(Struct, omit_defaults=True):
    domain: str
    group: Hex
    expires_at: Time
    points_left: int
    token: Annotated[str | None, Meta(description="The sandbox's credential, shown once")] = None


def install(app: FastAPI, sockets: ConnectionRegistry) -> None:
    app.state.sandboxes = sandboxes = SandboxManager(sockets.broker)
    sockets.broker.periodic_tasks.append(partial(_close_excess_connections, sockets, sandboxes))


def _close_excess_connections(sockets: ConnectionRegistry, sandboxes: SandboxManager) -> None:
    """Each connection may hold a message's worth of memory. The sandboxes with the fewest keep theirs."""
    by_sandbox = [sockets.list_key_connections(SANDBOX_DOMAIN, group) for group in sandboxes.get_active_keys()]
    free_slots = limits.PLAYGROUND_CONNECTIONS
    for connections in sorted(by_sandbox, key=len):
        still_open = [connection for connection in connections if not connection.closing]
        kept_count = min(len(still_open), limits.SANDBOX_CONNECTIONS, free_slots)
        free_slots -= kept_count
        for connection in still_open[kept_count:]:
            connection.close(CloseCode.TOO_SLOW, _CONNECTION_LIMIT_REASON)


def _describe_sandbox(sandbox: Sandbox, token: str | None = None) -> SandboxInfo:
    group, expires_at, points_left = sandbox
    return SandboxInfo(SANDBOX_DOMAIN, format_group(group), format_time(expires_at), points_left, token)


async def _require_credential(request: Request) -> None:
    if "authorization" not in request.headers:
        raise UnauthorizedError("A sandbox needs a key or a token, unless the broker runs with --public-playground")
    await authenticate_bearer(request, None)


@routes.add("GET", "/terms")
async def show_terms(request: Request) -> Terms:
    """Who gets a sandbox, how many points it takes, and for how long."""
    return Terms(request.app.state.public_playground, limits.SANDBOX_POINTS, limits.SANDBOX_SECONDS)


@routes.add("POST", "/sandbox", 201)
async def open_sandbox(
    request: Request,
    group: Annotated[str | None, Query(examples=["000C"], description="Granted if it is a free sandbox Group")] = None,
) -> SandboxInfo:
    """Needs a credential of any Domain, unless the Playground is public. The token has P and S on an empty Group."""
    if not request.app.state.public_playground:
        await _require_credential(request)
    return _describe_sandbox(*await request.app.state.sandboxes.open(None if group is None else parse_group(group)))


@routes.add("GET", "/sandbox")
async def show_sandbox(request: Request) -> SandboxInfo:
    """Needs a sandbox's token."""
    context = await authenticate_bearer(request, SANDBOX_DOMAIN)
    return _describe_sandbox(request.app.state.sandboxes.describe(context.principal.key_id))

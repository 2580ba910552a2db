"""Receives forwarded batches, and shows this server's own forwards."""

import asyncio
from collections.abc import Iterator

from fastapi import Request, Response
from msgspec import Struct
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from metric_broker.broker.auth.credentials import require_admin
from metric_broker.forwarding import administration, protocol
from metric_broker.forwarding.progress import get_lag_seconds
from metric_broker.forwarding.receiver import ForwardReceiver
from metric_broker.forwarding.worker import ForwardWorker
from metric_broker.model.errors import ForbiddenError
from metric_broker.model.times import Clock
from metric_broker.server.http.bodies import read_body
from metric_broker.server.http.context import Authorized
from metric_broker.server.http.routing import Routes
from metric_broker.store.forwarding.documents import get_public_id

routes = Routes("/api/{domain}/metric", "Forwarding")


class ForwardList(Struct):
    forwards: list[administration.ForwardInfo]


class ForwardingMessage(Struct):
    """A binary message between two servers."""


@routes.add("GET", "/forwards")
def list_forwards(caller: Authorized) -> ForwardList:
    """The Domain's forwards, each with its lag, last error and held addresses. Needs an admin key."""
    require_admin(caller.principal)
    return ForwardList(administration.list_forwards(caller.broker.store.registry, caller.domain.name))


@routes.add("POST", protocol.ROUTE, response_type=ForwardingMessage)
async def receive_forwarded_batch(caller: Authorized, request: Request) -> Response:
    """Stores a batch from another server's forward. The body and the response are binary. Needs P and W."""
    if not caller.permissions.groups["P"] & caller.permissions.groups["W"]:
        raise ForbiddenError("A forward's key needs the P and W claims on its Groups")
    batch = await asyncio.to_thread(protocol.decode_message, await read_body(request), protocol.Batch)
    receiver: ForwardReceiver = request.app.state.forward_receiver
    return Response(
        protocol.encode_message(await receiver.receive(caller.principal, batch)), media_type=protocol.MEDIA_TYPE
    )


class ForwardMetrics(Collector):
    def __init__(self, worker: ForwardWorker, clock: Clock) -> None:
        self._worker, self._clock = worker, clock

    def collect(self) -> Iterator[Metric]:
        lag, failing, held = (
            GaugeMetricFamily(f"metric_broker_forward_{name}", description, labels=["id"])
            for name, description in (
                ("lag_seconds", "For how long the centre has lacked points"),
                ("failing", "1 while the forward has an error"),
                ("held_addresses", "Addresses whose points are held back"),
            )
        )
        for tracker in self._worker.trackers:
            labels = [get_public_id(tracker.forward_id)]  # No name: the route needs no credential.
            lag.add_metric(labels, get_lag_seconds(tracker.progress, self._clock()))
            failing.add_metric(labels, tracker.progress.last_error is not None)
            held.add_metric(labels, len(tracker.held_addresses))
        yield from (lag, failing, held)

"""`/health` and `/metrics`, for operators' tools. They need no credential, and show counts only."""

from collections.abc import Iterator

from fastapi import Request, Response
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from metric_broker.ingest.resolver import SourceResolver
from metric_broker.model.errors import ErrorCode, UnavailableError
from metric_broker.server.http.routes.forwards import ForwardMetrics
from metric_broker.server.http.routing import Routes
from metric_broker.server.mqtt.metrics import MqttCollector
from metric_broker.server.transport.registry import ConnectionRegistry

routes = Routes("", "Status")


class Health(Struct):
    status: str


class _Counts(Collector):
    def __init__(self, sockets: ConnectionRegistry, resolver: SourceResolver) -> None:
        self._sockets, self._resolver = sockets, resolver

    def collect(self) -> Iterator[Metric]:
        sockets, broker = self._sockets, self._sockets.broker
        domain_stores = broker.store.domain_stores.values()
        loaded_names = list(broker.store.domain_stores)
        heads = [domain_store.get_head_size() for domain_store in domain_stores]
        gauges = {
            "can_store": ("1 while points can be stored", not broker.get_health_error()),
            "connections": ("Open WebSocket and MQTT connections", sockets.connection_count),
            "unread_bytes": ("Waiting for slow connections", sockets.send_budget.unread_bytes),
            "unsealed_points": ("Points that are in the journal but not yet sealed", sum(head[0] for head in heads)),
            "head_bytes": ("The memory that unsealed points take", sum(head[1] for head in heads)),
            "maintenance_jobs": (
                "Seals, purges, sweeps and compactions not yet done",
                sum(len(store.jobs) or store.has_maintenance_work() for store in domain_stores),
            ),
            "loaded_domains": ("Domains that this node has in memory", len(loaded_names)),
            "leased_domains": (
                "Domains that it maintains",
                sum(bool(broker.store.get_lease(name)) for name in loaded_names),
            ),
            "losses": ("Corrupt ranges", sum(len(store.corrupt_ranges.list_extents()) for store in domain_stores)),
        }
        if broker.disk_space:
            gauges["free_disk_bytes"] = ("Free space on the data directory's disk", broker.disk_space.get_free_bytes())
            gauges["reserve_disk_bytes"] = (
                "With less free space than this, pubs are rejected",
                broker.disk_space.reserve_bytes,
            )
        for name, (text, value) in gauges.items():
            yield GaugeMetricFamily(f"metric_broker_{name}", text, value)
        for name, text, value in (
            ("stored_points", "Points stored", broker.publish_stats.point_count),
            ("commits", "Journal commits", broker.committer.commit_count),
            ("slow_closes", "Connections closed with 1013", sockets.slow_close_count),
            ("skipped_strings", "Text values that were not stored", self._resolver.skipped_text_count),
        ):
            yield CounterMetricFamily(f"metric_broker_{name}", text, value)
        op_errors = CounterMetricFamily("metric_broker_refusals", "Ops rejected", labels=["code"])
        for code in ErrorCode:
            op_errors.add_metric([code.text], broker.publish_stats.error_counts[code])
        yield op_errors


@routes.add("GET", "/health")
async def health(request: Request) -> Health:
    """503, with the cause, while nothing can be stored."""
    if error := request.app.state.broker.get_health_error():
        raise UnavailableError(error)
    return Health("ok")


@routes.router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Counts(request.app.state.sockets, request.app.state.resolver))
    registry.register(MqttCollector(request.app.state.mqtt))
    registry.register(ForwardMetrics(request.app.state.forward_worker, request.app.state.broker.store.clock))
    ProcessCollector(registry=registry)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

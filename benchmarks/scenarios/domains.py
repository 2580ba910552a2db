"""Many Domains on one node, each with a connection of its own, against one VictoriaMetrics with all their series."""

from collections.abc import Iterator, Sequence

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter, JsonAdapter, LineProtocolAdapter, ProtocolAdapter, RestAdapter
from benchmarks.load.bulk import Ingest, measure_ingest
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import run_closed_loop
from benchmarks.points import FIRST_GROUP, Points, concatenate_points, generate_random_walk
from benchmarks.rows import Row, Times
from benchmarks.scenarios import scenario
from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.victoria import Victoria

DOMAIN_COUNT = 200
SERIES_PER_DOMAIN = 10
POINTS_PER_SERIES = 1500
ADAPTERS = {"bytes": (BytesAdapter, Times(2)), "JSON": (JsonAdapter, None), "REST": (RestAdapter, None)}


def measure_ingest_by_domain(adapters: Sequence[ProtocolAdapter], points: Points) -> Ingest:
    """Send the same points to every Domain, with one message in flight for each, and seal them."""
    server = adapters[0].server
    queues = [adapter.encode_messages(points, ack_every=adapter.bulk_size) for adapter in adapters]
    messages = [message for batch in zip(*queues, strict=True) for message in batch]
    with (
        ConnectionGroup(adapter.connect_publisher() for adapter in adapters) as connections,
        server.measure_cost() as cost,
    ):
        run_closed_loop(connections, messages)
        for adapter in adapters:
            adapter.server.seal()
    return Ingest(server.name, len(points) * len(adapters), cost, server.read_peak_megabytes())


@scenario("domains", "200 Domains on one node over bytes, JSON and REST, sealing included, against VictoriaMetrics")
def measure_many_domains(bench: Bench) -> Iterator[Row]:
    domain_count = min(DOMAIN_COUNT, bench.scale_count(DOMAIN_COUNT))
    rounds = POINTS_PER_SERIES * max(1, round(bench.scale))
    with bench.create_server(Victoria) as victoria:
        all_points = generate_random_walk(domain_count * SERIES_PER_DOMAIN, rounds)
        peer = measure_ingest(LineProtocolAdapter(victoria), all_points)
    with bench.create_server(MetricBrokerServer) as broker:
        domains = [broker.create_domain(f"tenant-{number}") for number in range(domain_count)]
        written = []
        for group, (name, (adapter_type, must)) in enumerate(ADAPTERS.items(), FIRST_GROUP):
            written.append(generate_random_walk(SERIES_PER_DOMAIN, rounds, first_group=group))
            result = measure_ingest_by_domain([adapter_type(domain) for domain in domains], written[-1])
            for domain in domains:
                domain.check(concatenate_points(written), compared_series=2)
            yield result.compare_with(peer, f"Ingest over {name}: {domain_count} Domains", must)

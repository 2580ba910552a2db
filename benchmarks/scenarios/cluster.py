"""Nodes on PostgreSQL: one node against the embedded store, and the cost of a point with 1, 2 and 4 nodes.

The nodes share the servers' core, and the database shares the load's. So only one node has a rate by the clock, and
several are compared by CPU time. Each node writes to a Domain of its own, and all do so at once.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

import psutil

from benchmarks.bench import Bench
from benchmarks.load.adapters import BytesAdapter
from benchmarks.load.connections import ConnectionGroup
from benchmarks.load.patterns import run_closed_loop
from benchmarks.points import Points, generate_random_walk
from benchmarks.rows import Row, Times, Unit
from benchmarks.scenarios import acks, scenario
from benchmarks.scenarios import ingest as bulk
from benchmarks.servers.metric_broker import MetricBrokerServer
from metric_broker.model.limits import OPS_PER_MESSAGE
from tests.support.postgres import Postgres

NODE_COUNTS = (1, 2, 4)


class Workload(NamedTuple):
    description: str
    points: Points
    """For each Domain."""
    connection_count: int
    message_size: int


class ClusterCost(NamedTuple):
    seconds: float
    node_cpu_seconds: list[float]
    database_cpu_seconds: float


def read_cpu_seconds(postgres: Postgres) -> float:
    """Sum over all its processes, including those that have ended."""
    postmaster = psutil.Process(int((postgres.data / "postmaster.pid").read_text().split()[0]))
    while True:
        with suppress(psutil.NoSuchProcess):  # one ended meanwhile, so its time has moved to the postmaster
            return sum(sum(process.cpu_times()[:4]) for process in (postmaster, *postmaster.children()))


def run_workload(domains: list[MetricBrokerServer], workload: Workload, postgres: Postgres) -> ClusterCost:
    """Each connection has one message in flight. The cost includes sealing."""
    adapters, size = [BytesAdapter(domain) for domain in domains], workload.message_size
    messages = adapters[0].encode_messages(workload.points, size, ack_every=size)
    with ExitStack() as stack:
        publishers = (adapter.connect_publisher() for _ in range(workload.connection_count) for adapter in adapters)
        connections = stack.enter_context(ConnectionGroup(publishers))
        costs = [stack.enter_context(domain.measure_cost()) for domain in domains]
        database_start = read_cpu_seconds(postgres)
        run_closed_loop(connections, [message for message in messages for _ in domains])
        for domain in domains:
            domain.seal()
        database_seconds = read_cpu_seconds(postgres) - database_start
    for domain in domains:
        domain.check(workload.points, compared_series=2)
    return ClusterCost(costs[0].seconds, [cost.cpu_seconds for cost in costs], database_seconds)


def build_cpu_row(work: str, point_count: int, cpu_seconds: float, note: str = "") -> Row:
    note = f"{cpu_seconds / point_count * 1e9:,.0f} ns a point{note}"
    return Row(work, Unit.PER_CPU_SECOND, point_count / cpu_seconds, note=note)


def measure_workload(
    bench: Bench, postgres: Postgres, nodes: list[MetricBrokerServer], name: str, workload: Workload
) -> Iterator[Row]:
    point_count = len(workload.points)
    with bench.create_server(MetricBrokerServer) as broker:
        embedded = run_workload([broker], workload, postgres)
    for node_count in NODE_COUNTS:
        domains = [node.create_domain(f"{name}-{node_count}-{index}") for index, node in enumerate(nodes[:node_count])]
        with nodes[-1].measure_cost() as idle_cost:
            cost = run_workload(domains, workload, postgres)
        work = f"{workload.description}, {node_count} of {len(nodes)} nodes writing"
        if node_count == 1:
            rates = point_count / cost.seconds, point_count / embedded.seconds
            yield Row(
                f"{workload.description}: one node on PostgreSQL", Unit.PER_SECOND, *rates, "embedded", Times(0.5)
            )
            idle_share = idle_cost.cpu_seconds / idle_cost.seconds
            note = f"; a node with no client in that Domain used {idle_share:.1%} of a core"
        else:
            note = f"; by node: {', '.join(f'{seconds:.2f}' for seconds in cost.node_cpu_seconds)} CPU s"
        yield build_cpu_row(f"{work}: a node's CPU", point_count * node_count, sum(cost.node_cpu_seconds), note)
        yield build_cpu_row(f"{work}: the database's CPU", point_count * node_count, cost.database_cpu_seconds)


@scenario("cluster", "one node on PostgreSQL against embedded, and the CPU of 1, 2 and 4 nodes and of their database")
def measure_cluster(bench: Bench) -> Iterator[Row]:
    workloads = {
        "bulk": Workload(bulk.WORK, generate_random_walk(bulk.SERIES, bench.scale_count(4000)), 50, OPS_PER_MESSAGE),
        "acks": Workload(acks.WORK, generate_random_walk(acks.DEVICES, bench.scale_count(100)), acks.DEVICES, 1),
    }
    # Beside the run's directory, which the database's user may not be able to enter.
    with Postgres(fsync=True, parent=bench.directory.parent) as postgres, ExitStack() as stack:
        options = "--database", postgres.create_database()
        nodes = [
            stack.enter_context(bench.create_server(MetricBrokerServer, *options)) for _ in range(max(NODE_COUNTS))
        ]
        for name, workload in workloads.items():
            yield from measure_workload(bench, postgres, nodes, name, workload)

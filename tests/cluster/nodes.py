"""Starting nodes, and observing them from outside."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx

from metric_broker.store.database.postgres import PostgresDatabase
from metric_broker.store.integrity.verification import find_corruption
from tests.support.server import Domain, Server


@contextmanager
def run_nodes(directory, url, *options):
    """Yield two nodes that started at the same moment."""
    nodes = [Server(directory / name, *options, database=url) for name in ("a", "b")]
    try:
        with ThreadPoolExecutor() as executor:
            list(executor.map(Server.start, nodes))
        yield nodes
    finally:
        for node in nodes:
            if node.process:
                node.kill()


def create_leased_domain(node, name="plant"):
    """Return a new Domain whose lease `node` holds, because it was the first to load it."""
    domain = node.create_domain(name)
    domain.call("GET", "/me")
    assert has_lease(node, domain)
    return domain


def has_lease(node, domain):
    log = node.log.read_text().rpartition("Starting on PostgreSQL")[2]
    return log.rfind(f"Domain {domain.name}: this node now") > log.rfind(f"Domain {domain.name}: this node no longer")


@contextmanager
def freeze_node(node):
    node.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        node.process.send_signal(signal.SIGCONT)


def connect_via(node, domain):
    """Return the same Domain and credential on another node."""
    return Domain(node, domain.name, domain.key)


def get_health(node):
    return httpx.get(f"{node.url}/health", verify=False)


def read_gauge(node, name):
    lines = httpx.get(f"{node.url}/metrics", verify=False).text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"metric_broker_{name} "))


def assert_no_corruption(url):
    with closing(PostgresDatabase(url)) as database:
        assert list(find_corruption(database)) == []

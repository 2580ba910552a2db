"""Forwards between real servers, and an unreliable link to put between them."""

import random
import select
import socket
import socketserver
import threading
import time
from contextlib import closing, suppress

from metric_broker.forwarding.administration import add_forward, remove_forward
from metric_broker.model.addresses import Ranges
from metric_broker.store.forwarding.documents import FORWARDS
from metric_broker.store.forwarding.state import read_progress
from metric_broker.store.metadata.registry import Registry
from tests.support.queries import format_offset, open_database
from tests.support.server import wait_until

GROUPS = "0100-01FF"
ALL_GROUPS = [GROUPS.split("-")]


def create_forward_key(centre, groups=GROUPS):
    return centre.with_claims({"groups": [groups.split("-")], "flags": "PW"})


def start_forward(site, centre, url=None, name="centre", key=None, groups=GROUPS):
    """Do what `forward add` does, without the cost of a process."""
    key = key or create_forward_key(centre, groups).key
    with closing(open_database(site.server.data, site.server.database)) as database:
        registry = Registry(database, time.time_ns)
        add_forward(registry, site.name, name, url or centre.url, key, centre.name, Ranges.from_text(groups, "groups"))


def remove_forwards(*sites):
    """They would otherwise keep running on a shared server."""
    for site in sites:
        with closing(open_database(site.server.data, site.server.database)) as database:
            registry = Registry(database, time.time_ns)
            for name in registry.load_domain(site.name).get_documents(FORWARDS):
                remove_forward(registry, site.name, name)


def get_status(site):
    return site.call("GET", "/metric/forwards")["forwards"][0]


def read_saved_progress(site):
    with closing(open_database(site.server.data, site.server.database)) as database:
        domain = Registry(database, time.time_ns).load_domain(site.name)
        return read_progress(database, domain.id, domain.get_documents(FORWARDS)["centre"].id)[0]


def publish_values(domain, address, values_by_second):
    domain.publish(address, list(map(format_offset, values_by_second)), list(values_by_second.values()))


def read_values(domain, address):
    return [y for _, y in domain.read_points(address)]


def read_contents(domain):
    """Return the points and the settings of every series in the forwarded Groups."""
    points = domain.call("POST", "/metric/query/raw", {"groups": ALL_GROUPS, "limit": 1_000_000})["series"]
    return points, domain.call("GET", "/metric/series", groups=GROUPS)["series"]


def wait_until_equal(site, centre):
    expected = read_contents(site)
    assert expected[0]
    with suppress(AssertionError):
        wait_until(lambda: read_contents(centre) == expected, timeout=60)
    assert read_contents(centre) == expected, get_status(site)


class UnreliableProxy(socketserver.ThreadingTCPServer):
    """With probability `fault_rate`, it cuts, stalls or repeats what it relays. It can also replay old requests."""

    daemon_threads = True

    def __init__(self, target_port, seed=0):
        super().__init__(("127.0.0.1", 0), _ProxyConnection)
        self.target_port, self.url = target_port, f"http://127.0.0.1:{self.server_address[1]}"
        self.rng, self.fault_rate, self.fault_count, self.is_down = random.Random(seed), 0, 0, False
        self.transcripts = []
        """What each connection's client has sent."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def sent_bytes(self):
        return sum(map(len, self.transcripts))

    def replay_requests(self):
        """Send each request that has passed again, and wait for its response."""
        for request in b"".join(self.transcripts).split(b"POST /api/")[1:]:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.target_port), timeout=0.2) as target:
                target.sendall(b"POST /api/" + request)
                target.recv(1 << 16)

    def __exit__(self, *details):
        self.is_down = True
        self.shutdown()
        super().__exit__(*details)


class _ProxyConnection(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        proxy.transcripts.append(transcript := bytearray())
        with suppress(OSError), socket.create_connection(("127.0.0.1", proxy.target_port)) as target:
            while True:
                source = select.select([client, target], [], [])[0][0]
                data, destination = source.recv(1 << 16), target if source is client else client
                if not data or proxy.is_down:
                    return
                if source is client:
                    transcript += data
                fault = proxy.rng.choice(["cut", "stall", "repeat"]) if proxy.rng.random() < proxy.fault_rate else None
                proxy.fault_count += fault is not None
                if fault == "cut":
                    destination.sendall(data[: proxy.rng.randrange(len(data) + 1)])
                    return
                if fault == "stall":
                    time.sleep(proxy.rng.random() / 5)
                destination.sendall(data * 2 if fault == "repeat" else data)

"""A mixed load at a modest rate, while memory, open files, threads and disk usage are sampled."""

import random
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial

from metric_broker.client.codec import Measurement, Position, Request, decode_message, encode_message
from metric_broker.model.limits import MIB
from metric_broker.model.ops import SINCE_NOW, OpType, ServerOp
from tests.durability.fleet import run_fleet
from tests.durability.resource_usage import ResourceUsage
from tests.durability.traffic import COUNTER_TAG, Publisher, Workers, format_message_time, open_socket
from tests.support.mqtt import MqttServer
from tests.support.queries import seal

_PERIODS = 15
_SAMPLES_PER_PERIOD = 20
_CAPPED_GROUP = "0010"
_MAX_DISK_BYTES_PER_POINT = 16


class Soak:
    def __init__(self, domain, seconds, fleet):
        self.domain, self.period_seconds, self.fleet = domain, seconds / _PERIODS, fleet
        self.kept, self.purged = Publisher(0x0001), Publisher(0x0003)
        self.purged_until = 0
        self.counts = Counter()

    def list_tasks(self):
        streams = [
            partial(publisher.stream, self.domain, in_flight=1, interval_seconds=0.05)
            for publisher in (self.kept, self.purged)
        ]
        return [*streams, self.resume_repeatedly, self.run_queries, self.cycle_keys, self.run_deletions]

    def resume_repeatedly(self, stop):
        """Reconnect repeatedly, and assert that each value of the counter arrives once."""
        cursor, last = SINCE_NOW, None
        while not stop.wait(0.3):
            with open_socket(self.domain) as socket:
                socket.send(encode_message([Request(OpType.SUB_GROUP, self.kept.group, since=cursor)]))
                for _ in range(20):
                    try:
                        ops = decode_message(socket.recv(1))
                    except TimeoutError:
                        break
                    for op in ops:
                        cursor = op.seq
                        if isinstance(op, Position):
                            self.counts[op.op.name.lower()] += 1
                            last = None if op.op == ServerOp.REPLAY_LOST else last
                        elif isinstance(op, Measurement) and op.tag == COUNTER_TAG:
                            assert last is None or op.y == last + 1, f"message {op.y} came after {last}"
                            last = op.y

    def run_queries(self, stop):
        while not stop.wait(0.5):
            now = self.kept.sent + 1
            span = {"groups": self.kept.groups, "from": format_message_time(0), "until": format_message_time(now)}
            self.domain.call("POST", "/metric/query/plot", {**span, "width": 200})
            self.domain.call("POST", "/metric/query/aggregate", {**span, "functions": ["count", "max"]})
            self.domain.call("POST", "/metric/query/raw", {**span, "order": "desc", "limit": 2000})
            for path in ("series", "snapshot", "audit", "info"):
                self.domain.call("GET", f"/metric/{path}")
            self.counts["reads"] += 7

    def cycle_keys(self, stop):
        """Create a key, publish late points and a forbidden one with it, and revoke it."""
        rng = random.Random(0)
        while not stop.wait(0.5):
            client = self.domain.with_claims({"groups": [_CAPPED_GROUP], "flags": "P"})
            xs = [format_message_time(rng.randrange(10**5)) for _ in range(100)]
            client.publish(f"{_CAPPED_GROUP}:4F{rng.randrange(8):02X}", xs, [rng.random() for _ in xs])
            forbidden = {"measurements": [{"address": "0020:3E00", "y": 1}]}
            assert client.http.post("/metric/data", json=forbidden).status_code == 403
            client.http.close()
            for key in self.domain.call("GET", "/keys")["keys"]:
                if not key["admin"]:
                    self.domain.call("DELETE", f"/keys/{key['id']}")
            self.counts["keys"] += 1

    def run_deletions(self, stop):
        self.domain.call("PUT", f"/metric/groups/{_CAPPED_GROUP}", {"retention_days": 1, "max_points": 5000})
        while not stop.wait(self.period_seconds):
            self.purged_until = max(self.purged.sent - 10, 0)
            for group in self.purged.groups:
                span = {"from": format_message_time(1), "until": format_message_time(self.purged_until + 1)}
                self.domain.call("POST", "/metric/purge", {"target": group, **span})
            seal(self.domain)
            if self.fleet:
                seal(self.fleet.centre)
            self.counts.update(purges=2, sweeps=1)

    def check_results(self):
        for publisher, first in ((self.kept, 0), (self.purged, self.purged_until + 1)):
            assert publisher.close_code is None and len(publisher.acked) == publisher.sent
            publisher.check_stored(self.domain, first)
            self.counts["acked points"] += publisher.count_points(publisher.acked)
        assert self.purged.read_stored(self.domain, 1) == set(range(self.purged_until + 1, self.purged.sent))
        if self.fleet:
            self.counts.update(self.fleet.check_results({self.kept: self.kept.acked}))


def run(directory, seconds, report=print, *, with_fleet=True):
    """Fail on a lost point or on growth. Return counts of the operations."""
    with (
        MqttServer(directory / "data", "--replay-mb", "4") as server,
        run_fleet(server, interval_seconds=0.01) if with_fleet else nullcontext() as fleet,
    ):
        soak, start = Soak(server.open_default_domain(), seconds, fleet), time.monotonic()
        servers = {"site": server} | ({"centre": fleet.centre.server} if fleet else {})
        periods = {name: [] for name in servers}
        with Workers(*soak.list_tasks()) as workers:
            while len(periods["site"]) < _PERIODS and not workers.stop.is_set():
                samples, end = [], start + (len(periods["site"]) + 1) * soak.period_seconds
                while not samples or time.monotonic() < end:
                    samples.append({name: ResourceUsage.measure(running) for name, running in servers.items()})
                    if workers.stop.wait(min(soak.period_seconds / _SAMPLES_PER_PERIOD, 1)):
                        break
                for name, maxima in periods.items():
                    maxima.append(ResourceUsage.find_max(sample[name] for sample in samples))
                    report(f"  until minute {(time.monotonic() - start) / 60:4.1f}, {name}: {maxima[-1]}")
        soak.check_results()
        for name, running in servers.items():
            assert "ERROR" not in running.log.read_text(), running.log.read_text()
            assert_no_growth(periods[name], soak.counts["acked points"] + soak.counts["MQTT messages"])
    return soak.counts


def assert_no_growth(periods, point_count):
    """The first third is the warm-up. Assert that the last third does not clearly exceed the second.

    The database may grow by its share of the `point_count` points that all periods together have stored.
    """
    third = len(periods) // 3
    middle, last = ResourceUsage.find_max(periods[third:-third]), ResourceUsage.find_max(periods[-third:])
    max_growth = ResourceUsage(
        memory_mib=0.1 * middle.memory_mib,
        wal_mib=8,
        open_files=10,
        thread_count=4,
        journal_mib=4,
        database_mib=4 + _MAX_DISK_BYTES_PER_POINT * point_count / 3 / MIB,
    )
    for field, before, after, limit in zip(ResourceUsage._fields, middle, last, max_growth, strict=True):
        assert after - before <= limit, f"{field} grew from {before:.1f} to {after:.1f}, which is over {limit:.1f} more"

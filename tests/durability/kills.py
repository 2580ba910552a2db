"""kill -9 at a random moment, while messages, seals, purges and sweeps are under way."""

import random
import time
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial

import httpx

from tests.durability.fleet import run_fleet
from tests.durability.traffic import Publisher, Workers
from tests.support.mqtt import MqttServer
from tests.support.server import wait_until

_PURGED_ADDRESS = "00F0:4B00"


class DeletionLoad:
    """Sweeps seal every point, so with this load the kill often interrupts maintenance."""

    def __init__(self):
        self.written, self.purged = 0, 0
        """The last y whose publish was acked, and the last whose purge was."""

    def run_deletions(self, domain, stop):
        with suppress(httpx.TransportError):
            while not stop.wait(0.03):
                domain.publish(_PURGED_ADDRESS, ["2026-01-01T00:00:00Z"], [str(self.written + 1)])
                self.written += 1
                domain.call("POST", "/metric/purge", {"target": _PURGED_ADDRESS})
                self.purged = self.written
                domain.call("POST", "/metric/retention/run")

    def check_purged(self, domain):
        assert all(int(y) > self.purged for _, y in domain.read_points(_PURGED_ADDRESS)), "a purged point came back"


def _choose_victims(server, fleet, rng):
    if not fleet:
        return [server]
    return rng.choices([[server], [fleet.centre.server], [fleet.centre.server, server]], (3, 1, 1))[0]


def run(directory, kills, seed=0, *, with_fleet=True):
    """Run `kills` rounds. With the fleet, each kills the site's server, the centre's, or both."""
    rng, counts = random.Random(seed), Counter()
    publishers, deletion_load = [Publisher(group) for group in (0x0001, 0x0003, 0x0005)], DeletionLoad()
    seen = {publisher: set() for publisher in publishers}
    with (
        MqttServer(directory / "data", "--replay-mb", "1") as server,
        run_fleet(server, interval_seconds=0.002) if with_fleet else nullcontext() as fleet,
    ):
        domain = server.open_default_domain()
        for kill in range(kills):
            first_numbers = {publisher: publisher.sent for publisher in publishers}
            tasks = [partial(publisher.stream, domain) for publisher in publishers]
            victims = _choose_victims(server, fleet, rng)
            # In the other rounds, a kill may also interrupt the recovery of sessions, rules and the forward.
            if fleet and (victims != [server] or rng.random() < 0.5):
                fleet.wait_for_progress()
            # Every third round has no deletions, so that the next start finds a long journal.
            with Workers(*tasks, *([partial(deletion_load.run_deletions, domain)] if kill % 3 != 1 else [])):
                for publisher, first in first_numbers.items():
                    wait_until(lambda publisher=publisher, first=first: first in publisher.acked, timeout=120)
                for victim in victims:
                    time.sleep(rng.uniform(0, 0.4))
                    victim.kill()
                    counts["kills of the site" if victim is server else "kills of the centre"] += 1
            for victim in victims:
                victim.start()
            deletion_load.check_purged(domain)
            for publisher, first in first_numbers.items():
                seen[publisher] |= publisher.check_stored(domain, first)
        for publisher, stored in seen.items():
            assert publisher.check_stored(domain) == stored, "a later crash changed what an earlier one had left"
            assert not publisher.rejected
            counts["acked messages"] += len(publisher.acked)
            counts["acked points"] += publisher.count_points(publisher.acked)
            counts["unacked messages, complete"] += len(stored - publisher.acked)
            counts["unacked messages, absent"] += publisher.sent - len(stored)
        counts["completed purges"] = deletion_load.purged
        if fleet:
            counts.update(fleet.check_results(seen))
    return counts

"""A real broker in the test's process, with one Domain, whose wall clock and running clock the test controls."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.broker.broker import Broker
from metric_broker.broker.settings import SettingsService
from metric_broker.model.addresses import get_group
from metric_broker.model.batch import allocate_ops
from metric_broker.model.numbers import MAX, MIN
from metric_broker.model.ops import OpType
from metric_broker.model.times import HOUR, parse_time
from metric_broker.store.audit import entries as audit_entries
from metric_broker.store.store import Store

MIDNIGHT = parse_time("2026-11-02T00:00:00Z")


class ClockedBroker:
    """Assigning to `now` steps the wall clock, and `advance_to` lets time pass."""

    def __init__(self, database):
        self.database, self.now, self.running_time = database, MIDNIGHT + 12 * HOUR, 0
        self.key = Credentials(self._open_store().registry).create_domain("plant")

    def _open_store(self):
        return Store(self.database, lambda: self.now, 1 << 20)

    @asynccontextmanager
    async def run(self):
        self.broker = Broker(self._open_store(), running_clock=lambda: self.running_time)
        self.domain_store = self.broker.store.get_domain_store("plant")
        self.principal = self.broker.credentials.authenticate("plant", self.key)
        self.settings = SettingsService(self.broker.store, self.principal)
        async with self.broker.run():
            yield

    def set_retention(self, address, days, max_points=None):
        self.settings.update_group(get_group(address), {"retention_days": days, "max_points": max_points})

    async def publish(self, address, *xs):
        ops = allocate_ops(len(xs))
        ops["op_type"], ops["ack"], ops["address"], ops["x"] = OpType.PUB, True, address, xs
        await self.broker.publish(self.principal, ops)
        assert not ops["error"].any()

    async def advance_to(self, time):
        self.running_time += time - self.now
        await self.step_clock(time - self.now)

    async def step_clock(self, step):
        """Run the periodic tasks afterwards, and wait for any sweep that they start."""
        self.now, tasks_before = self.now + step, asyncio.all_tasks()
        await self.broker.run_periodic_tasks()
        await asyncio.gather(*asyncio.all_tasks() - tasks_before)

    def read_xs(self, address):
        batches = self.domain_store.reader.select(np.array([address]), MIN, MAX)
        return [x for batch in batches for x in batch.x.tolist()]

    def list_audited_groups(self):
        entries = self.domain_store.audit.read_newest(
            100, 0, (MAX, 0, 0), lambda _: True, lambda entries: entries[audit_entries.COUNT] > 0
        )
        return sorted(entries[audit_entries.GROUP].tolist())

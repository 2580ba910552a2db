"""A real Domain store beside a plain model of its points. x and y are the integers that the store works with."""

from collections import defaultdict

import numpy as np

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.model.batch import allocate_ops
from metric_broker.model.numbers import MAX, MIN
from metric_broker.model.times import DAY
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.store import Store

START_TIME = 20_000 * DAY


class ModeledStore:
    def __init__(self, database, name="test"):
        self.database, self.name, self.now = database, name, START_TIME
        self.model = defaultdict(dict)
        self.store = Store(database, lambda: self.now, 0)
        Credentials(self.store.registry).create_domain(name)
        self.domain_store = self.store.get_domain_store(name)

    @property
    def reader(self):
        return self.domain_store.reader

    @property
    def snapshot(self):
        return self.domain_store.storage.snapshot

    def restart(self):
        self.store = Store(self.database, lambda: self.now, 0)
        self.domain_store = self.store.get_domain_store(self.name)

    def _append(self, record):
        [(_, entry)] = self.store.append_records([(self.domain_store, record)])
        return self.domain_store.apply_entry(entry, record.points)

    def publish(self, addresses, x, y):
        points = allocate_ops(len(x))
        points["address"], points["x"], points["y"] = addresses, x, y
        self._append(JournalRecord(points))
        for address, point_x, point_y in points[["address", "x", "y"]].tolist():
            self.model[address][point_x] = point_y

    def delete(self, deletion):
        """Run a purge or a sweep, and return its count. The caller updates the model."""
        job = self._append(JournalRecord(deletion=deletion))
        while self.domain_store.jobs:
            self.domain_store.run_next_job()
        return job.deleted_count.result()

    def seal(self):
        self.domain_store.seal_all()

    def finish_maintenance(self):
        while self.domain_store.has_maintenance_work():
            self.domain_store.run_maintenance_step()

    def read(self, addresses, first_x=MIN, last_x=MAX, **options):
        """Return each address's list of (x, y)."""
        points = {address: [] for address in addresses}
        for batch in self.reader.select(np.array(addresses, np.int64), first_x, last_x, **options):
            for index, address in enumerate(batch.addresses.tolist()):
                part = list(zip(*(column.tolist() for column in batch.get_points(index)), strict=True))
                points[address] = part + points[address] if options.get("descending") else points[address] + part
        return points

    def get_expected(self, address, first_x=MIN, last_x=MAX, before=0, after=0):
        points = sorted(self.model[address].items())
        start, stop = sum(x < first_x for x, _ in points), sum(x <= last_x for x, _ in points)
        return points[max(start - before, 0) : stop + after]

    def assert_matches_model(self):
        addresses = sorted(self.model)
        assert self.read(addresses) == {address: self.get_expected(address) for address in addresses}

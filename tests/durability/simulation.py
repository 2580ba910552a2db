"""Days of publishes, deletions, resumes, clock steps, failed commits and crashes, compared with a plain model."""

import logging
import random
import tempfile
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.broker.settings import SettingsService
from metric_broker.model.addresses import Ranges, get_group
from metric_broker.model.claims import Claim, Permissions, Principal
from metric_broker.model.errors import ConflictError, UnavailableError
from metric_broker.model.op_errors import OpError
from metric_broker.model.ops import ServerOp
from metric_broker.model.times import DAY, SECOND
from metric_broker.store.database.sqlite import SqliteDatabase
from metric_broker.store.integrity.verification import find_corruption
from metric_broker.store.metadata.registry import Registry
from tests.durability import comparisons, consumers, format1, inputs
from tests.durability.harness import (
    CommitFault,
    FaultyDatabase,
    ResumingConnection,
    SimulatedCrashError,
    SimulatedProcess,
    patch_all_sizes,
)
from tests.durability.model import Model

NO_FAULT = (-1, CommitFault.NONE)
_STEP_COUNT = 30
_MEMORY_DIRECTORY = Path("/dev/shm")


class Tenant(NamedTuple):
    domain_id: int
    principal: Principal
    model: Model


class Simulation:
    """`only_fault` is the index of a commit and its fault. Without it, faults come at random."""

    def __init__(self, database, seed, only_fault=None):
        self.rng, self._fault_rng, self._only_fault = random.Random(seed), random.Random(~seed), only_fault
        self.now = self._max_now = 20_000 * DAY + self.rng.randrange(DAY)
        self.window_bytes = self.rng.choice([0, 1500, 5000, 10**6])
        self._reliable_database = database
        self.tenants = [self._create_tenant(domain_id) for domain_id in (1, 2)]
        self.database = FaultyDatabase(database, self._choose_fault, self._run_concurrent_step)
        self.counts = Counter()
        self._is_maintaining = self._is_finishing = False
        self._start_process()

    def _create_tenant(self, domain_id):
        Credentials(Registry(self._reliable_database, lambda: self.now)).create_domain(f"d{domain_id}")
        permissions = Permissions([Claim(Ranges.from_spans([inputs.GROUPS]), "PSW")])
        return Tenant(domain_id, Principal(f"d{domain_id}", 1, "admin", True, False, permissions), Model())

    def _start_process(self):
        self.database.is_down = False
        self.process = SimulatedProcess(self.database, lambda: self.now, self.window_bytes)
        self._pending_deletions = []

    def _restart_process(self):
        self.process.stop()
        self._start_process()

    def _get_store(self, tenant):
        return self.process.store.get_domain_store(tenant.principal.domain)

    def _pick_tenant(self):
        return self.tenants[self.rng.random() < 0.2]

    # Faults

    def _choose_fault(self):
        if self._is_finishing:
            return CommitFault.NONE
        if self._only_fault:
            return self._only_fault[1] if len(self.database.faults) == self._only_fault[0] else CommitFault.NONE
        return self._fault_rng.choices(list(CommitFault), (92, 2, 2, 2))[0]

    def _run_concurrent_step(self):
        """Do what other threads do between the commits of maintenance."""
        if self._is_maintaining and self.rng.random() < 0.08:
            with self._set_maintaining(False):
                self.rng.choice([self.publish, self.read])()

    @contextmanager
    def _set_maintaining(self, is_maintaining):
        previous, self._is_maintaining = self._is_maintaining, is_maintaining
        try:
            yield
        finally:
            self._is_maintaining = previous

    def _run_committer(self, update_model):
        """Call `update_model` with whether each commit succeeded, even if one of them crashed."""
        start = len(self.database.faults)
        try:
            self.process.run_until_idle()
        finally:
            update_model([fault.is_committed for fault in self.database.faults[start:]])

    def _read_next_seq(self, tenant):
        """The model cannot predict the gaps between seqs, so it is told where its next record ends."""
        sql = "SELECT DISTINCT seq FROM journal WHERE domain = ? AND seq > ? ORDER BY seq"
        rows = self.database.query(sql, tenant.domain_id, tenant.model.seq)
        assert rows, "a commit took no new seq"
        return rows[0][0]

    # Steps

    def publish(self):
        messages = [(self._pick_tenant(), inputs.generate_message(self.rng)) for _ in range(self.rng.choice([1, 1, 3]))]
        all_ops = [inputs.build_ops(pubs) for _, pubs in messages]
        tasks = [
            self.process.start_task(self.process.broker.publish(tenant.principal, ops))
            for (tenant, _), ops in zip(messages, all_ops, strict=True)
        ]

        def update_model(committed):
            for (tenant, pubs), ops, task in zip(messages, all_ops, tasks, strict=True):
                assert task.done() or self.database.is_down, "a message got no reply"
                is_acked = task.done() and OpError.NOT_STORED not in ops["error"]
                assert not task.done() or is_acked == committed[0], "the reply contradicts the commit"
                if committed[0]:
                    stamped = tenant.model.publish(pubs, self.now, self._read_next_seq(tenant))
                    assert not is_acked or ops["x"].tolist() == [pub.x for pub in stamped], "the acked x differ"
                    self.counts["points"] += sum(pub.is_allowed for pub in pubs)
                elif any(committed):
                    tenant.model.reject_pubs(pubs, self.now)

        self._run_committer(update_model)

    def _append_record(self, build_record, counter_name, may_be_empty):
        """Commit a record as MQTT and a forward's receiver do, without the validation of `publish`."""
        tenant = self._pick_tenant()
        pubs = [pub._replace(ack=False) for pub in inputs.generate_message(self.rng) if pub.is_allowed]
        pubs.sort(key=lambda pub: get_group(pub.address))
        point_count = 0 if may_be_empty and self.rng.random() < 0.5 else len(pubs)
        model = tenant.model
        try:
            record = build_record(self._get_store(tenant), model, inputs.build_ops(pubs)[:point_count])
        except UnavailableError:
            return
        task = self.process.start_task(self.process.broker.committer.append(tenant.principal.domain, record))

        def update_model(committed):
            assert not task.done() or (task.exception() is None) == committed[0], "the reply contradicts the commit"
            if committed and committed[0]:
                model.publish(pubs[:point_count], self.now, self._read_next_seq(tenant) if point_count else model.seq)
                setattr(model, counter_name, getattr(model, counter_name) + 1)

        self._run_committer(update_model)

    def publish_mqtt(self):
        self._append_record(consumers.build_mqtt_record, "mqtt_message_count", may_be_empty=True)

    def receive_forwarded_batch(self):
        self._append_record(consumers.build_forwarded_record, "forwarded_batch_count", may_be_empty=False)

    def write_mqtt_checkpoint(self):
        with suppress(UnavailableError):
            consumers.write_mqtt_checkpoint(self._get_store(self._pick_tenant()))

    def advance_rule_cursor(self):
        with suppress(UnavailableError):
            consumers.advance_rule_cursor(self._get_store(self._pick_tenant()), self.process.store.registry)

    def _start_deletion(self, coroutine, delete_from_model, log_failure=None):
        task = self.process.start_task(coroutine)

        def update_model(committed):
            if committed[0]:
                self._pending_deletions.append((task, delete_from_model()))
                return
            assert self.database.is_down or isinstance(task.exception(), UnavailableError)
            if any(committed):
                log_failure()

        self._run_committer(update_model)

    def purge(self):
        tenant, arguments = self._pick_tenant(), inputs.generate_purge(self.rng)
        self._start_deletion(
            self.process.broker.deletion.purge(tenant.principal, *arguments),
            lambda: tenant.model.purge(*arguments, self.now, self._read_next_seq(tenant)),
            lambda: tenant.model.reject_purge(*arguments[:2], self.now),
        )

    def sweep(self):
        tenant = self._pick_tenant()
        coroutine = self.process.broker.deletion.sweep(tenant.principal.domain)
        self._start_deletion(coroutine, lambda: tenant.model.sweep(self.now))

    def set_retention(self):
        tenant, (group, days, cap) = self._pick_tenant(), inputs.generate_retention(self.rng)
        settings = SettingsService(self.process.store, tenant.principal)
        changes = {"retention_days": days, "max_points": cap}
        try:
            with suppress(UnavailableError):
                settings.update_defaults(changes) if group is None else settings.update_group(group, changes)
        finally:
            if self.database.faults[-1].is_committed:
                tenant.model.retention[group] = (days, cap)

    def seal(self):
        self._get_store(self._pick_tenant()).freeze_head()
        self.run_maintenance()

    def run_maintenance(self):
        """Often stop within a job or a compaction, so that later steps meet it."""
        while store := self.process.store.find_next_domain_to_maintain():
            if not self._is_finishing and self.rng.random() < 0.05:
                break
            had_jobs, version = bool(store.jobs), store.storage.snapshot.version
            try:
                with self._set_maintaining(True):
                    store.run_maintenance_step()
            except UnavailableError:
                assert self.database.faults[-1] == CommitFault.FAILURE, "maintenance failed without a fault"
            self.counts["compaction steps"] += not had_jobs and store.storage.snapshot.version > version
        self.process.run_until_idle()
        for task, expected_count in self._pending_deletions:
            if task.done():
                is_rejected = isinstance(task.exception(), ConflictError)
                assert (None if is_rejected else task.result()) == expected_count, "the count of deleted points differs"
                self.counts["rejected purges"] += is_rejected
        self._pending_deletions = [deletion for deletion in self._pending_deletions if not deletion[0].done()]

    def compact(self):
        self._restart_process()
        with suppress(UnavailableError):
            for store in self.process.store.domain_stores.values():
                store.compact()
        self._restart_process()

    def migrate(self):
        self.process.stop()
        format1.revert_points(self._reliable_database, lambda: self.now, self.window_bytes)
        while True:
            self.database.is_down = False
            with suppress(UnavailableError, SimulatedCrashError):
                format1.migrate_points(self.database)
                break
        self._start_process()
        self.read()

    def restart(self):
        """Without a crash in a commit: with the maintenance so far done, and the head unsealed."""
        self.run_maintenance()
        self._restart_process()
        self.read()
        self.resume()

    def step_clock(self):
        self.now += inputs.generate_clock_step(self.rng)

    def read(self):
        self._compare_with_model(self._pick_tenant())

    def _compare_with_model(self, tenant):
        comparisons.compare_all(self._get_store(tenant), tenant.model, self.rng)
        consumers.compare_recovered_states(self._get_store(tenant), tenant.model)

    def resume(self):
        tenant, group = self._pick_tenant(), self.rng.choice(inputs.GROUPS)
        model, broker = tenant.model, self.process.broker
        issued = [0, model.seq, *(point[0] for point in model.stream[-self.rng.choice([30, 300]) :])]
        cursor = self.rng.choice(issued) + self.rng.choice([0, 0, 0, 0, 50])
        connection = ResumingConnection(tenant.principal, group, cursor)
        broker.submit_batch(tenant.principal.domain, lambda: connection)
        self.process.run_until_idle()
        broker.get_subscription_registry(tenant.principal.domain).remove_subscriber(connection.subscriber)
        ((closing_op, seq),) = connection.notices
        assert seq == model.seq, "the new cursor differs"
        if closing_op == ServerOp.REPLAY_DONE:
            assert model.can_resume(cursor, group), "a replay hid a gap"
            missed = [point for point in model.stream if point[0] > cursor and get_group(point[1]) == group]
            assert connection.received == missed, "a replay differs"
        elif model.can_resume(cursor, group):
            assert not model.is_certainly_in_window(cursor, self.window_bytes, self._max_now), "a replay was rejected"
        self.counts[closing_op.name.lower()] += 1

    # The run

    def _take_step(self, step):
        self.now += self.rng.choice([0, self.rng.randrange(SECOND)])
        self._max_now = max(self._max_now, self.now)
        self.counts[step.__name__] += 1
        try:
            step()
        except SimulatedCrashError:
            self._restart_process()
            self.read()

    def run_steps(self, step_names=None):
        """Without `step_names`, the steps are random."""
        weights = {
            self.publish: 26,
            self.publish_mqtt: 4,
            self.receive_forwarded_batch: 3,
            self.write_mqtt_checkpoint: 3,
            self.advance_rule_cursor: 3,
            self.seal: 14,
            self.run_maintenance: 7,
            self.purge: 8,
            self.sweep: 5,
            self.set_retention: 4,
            self.step_clock: 10,
            self.resume: 8,
            self.read: 2,
            self.restart: 6,
            self.migrate: 1,
            self.compact: 0.5,
        }
        steps = self.rng.choices(list(weights), list(weights.values()), k=_STEP_COUNT)
        try:
            for step in [getattr(self, name) for name in step_names] if step_names else steps:
                self._take_step(step)
            self._finish_run()
        finally:
            self.process.stop()
        self.counts.update(f"commit fault {fault.name.lower()}" for fault in self.database.faults)

    def _finish_run(self):
        self._is_finishing = True
        if self.rng.random() < 0.5:
            self._restart_process()
        self.run_maintenance()
        for tenant in self.tenants:
            self._compare_with_model(tenant)
        assert list(find_corruption(self.database)) == []


def run_seed(seed, only_fault=None, step_names=None):
    """Return counts of what happened. A failure names its seed."""
    with (
        tempfile.TemporaryDirectory(dir=_MEMORY_DIRECTORY if _MEMORY_DIRECTORY.is_dir() else None) as directory,
        closing(SqliteDatabase(Path(directory, "broker.db"))) as database,
        patch_all_sizes(),
        patch("secrets.randbelow", random.Random(seed).randrange),  # the gap that a start may leave between seqs
    ):
        logging.disable(logging.ERROR)
        try:
            simulation = Simulation(database, seed, only_fault)
            simulation.run_steps(step_names)
        except Exception as error:
            error.add_note(f"To repeat it: tests.durability.simulation.run_seed({seed}, {only_fault}, {step_names})")
            raise
        finally:
            logging.disable(logging.NOTSET)
    return simulation.counts


def run_with_crash_at_every_commit(seed, step_names=None):
    """Run a seed again for each side of each of its commits. Return the number of runs that crashed."""
    crash_count = 0
    for index in range(run_seed(seed, NO_FAULT, step_names)["commit fault none"]):
        for fault in (CommitFault.CRASH_BEFORE, CommitFault.CRASH_AFTER):
            crash_count += run_seed(seed, (index, fault), step_names)[f"commit fault {fault.name.lower()}"]
    return crash_count

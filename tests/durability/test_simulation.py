"""The simulation, and the proof that it can fail."""

import sys
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from metric_broker.broker.write.committer import Committer
from metric_broker.model.times import HOUR
from metric_broker.store.blocks import compaction, retention
from metric_broker.store.blocks.rewrite import Rewrite
from metric_broker.store.database.sqlite import SqliteDatabase
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.head.head import Head
from metric_broker.store.jobs import JobRunner
from metric_broker.store.journal import journal
from metric_broker.store.points import sort_and_deduplicate
from metric_broker.store.scan import chunk_scan
from metric_broker.store.store import Store
from tests.durability.harness import patch_all_sizes
from tests.durability.simulation import NO_FAULT, Simulation, run_seed, run_with_crash_at_every_commit

SEEDS = range(40)
SCRIPT = ("publish", "seal", "publish", "seal", "publish", "purge", "migrate", "set_retention", "sweep", "restart")
SCRIPT_SEED = 7


def test_the_store_agrees_with_the_model_through_crashes_and_failed_commits():
    counts = sum(map(run_seed, SEEDS[1:]), run_seed(SEEDS[0]))
    commit_faults = [f"commit fault {name}" for name in ("failure", "crash_before", "crash_after")]
    for event in ("replay_done", "replay_lost", "compaction steps", *commit_faults):
        assert counts[event] > 20, counts
    assert counts["migrate"] > 5 and counts["rejected purges"] > 3, counts


def test_a_crash_before_or_after_any_commit_loses_nothing():
    counts = run_seed(SCRIPT_SEED, NO_FAULT, SCRIPT)
    assert counts["compaction steps"], counts
    assert run_with_crash_at_every_commit(SCRIPT_SEED, SCRIPT) > 30


def test_the_audit_log_is_complete_after_the_clock_was_set_back(tmp_path):
    with closing(SqliteDatabase(tmp_path / "broker.db")) as database, patch_all_sizes():
        simulation = Simulation(database, 0, NO_FAULT)
        for step in (HOUR, -HOUR):
            simulation.now += step
            for _ in range(10):
                simulation.publish()
        for _ in range(20):
            simulation.read()
        simulation.process.stop()


def test_a_seed_repeats_its_run():
    assert run_seed(7) == run_seed(7)


def ack_before_the_commit(monkeypatch):
    commit = Committer._commit

    async def ack_and_commit(self, pending_records):
        for pending in pending_records:
            if publishing := getattr(pending.on_commit, "__self__", None):
                publishing._batch.send_replies()
        await commit(self, pending_records)

    monkeypatch.setattr(Committer, "_commit", ack_and_commit)


def move_the_checkpoint_before_the_seal(monkeypatch):
    run_job = JobRunner._run_job

    def run_job_after_checkpoint(self, job):
        with self._database.write() as transaction:
            self._journal.move_checkpoint(transaction, job.end, job.time)
        yield from run_job(self, job)

    monkeypatch.setattr(JobRunner, "_run_job", run_job_after_checkpoint)


def prefer_a_chunk_to_its_replacement(monkeypatch):
    monkeypatch.setattr(compaction, "sort_and_deduplicate", lambda parts: sort_and_deduplicate(parts[::-1]))


def prefer_an_older_block(monkeypatch):
    add_blocks = Rewrite.add_blocks
    monkeypatch.setattr(
        Rewrite, "add_blocks", lambda self, points, sequence, level: add_blocks(self, points, -abs(sequence), level)
    )


def use_a_summary_that_newer_points_overlap(monkeypatch):
    monkeypatch.setattr(chunk_scan, "find_overlapped_pages", lambda series, *_: np.zeros(len(series), np.bool_))


def expire_points_a_day_early(monkeypatch):
    run_sweep = retention.run_sweep
    monkeypatch.setattr(
        retention, "run_sweep", lambda storage, sweep: run_sweep(storage, replace(sweep, today=sweep.today + 1))
    )


def drop_purges_at_a_restart(monkeypatch):
    load = DomainStore.__init__

    def load_without_purges(self, *arguments):
        load(self, *arguments)
        self.journal._purges.clear()

    monkeypatch.setattr(DomainStore, "__init__", load_without_purges)


def keep_purged_points_in_the_recovered_head(monkeypatch):
    monkeypatch.setattr(Head, "drop_series", lambda *_: None)


def trim_past_the_mqtt_checkpoint(monkeypatch):
    query = SqliteDatabase.query

    def query_without_checkpoint(self, sql, *parameters):
        is_hidden = sys._getframe(1).f_code.co_name == "trim_until" and "mqtt_checkpoints" in sql
        return [] if is_hidden else query(self, sql, *parameters)

    monkeypatch.setattr(SqliteDatabase, "query", query_without_checkpoint)


def trim_past_an_alerts_cursor(monkeypatch):
    monkeypatch.setattr(journal, "list_threshold_cursors", lambda *_: [])


def commit_a_forwards_cursor_before_its_points(monkeypatch):
    append_records = Store.append_records

    def append_after_cursor(self, records):
        for _, record in records:
            if record.before_append:
                with self.database._database.write() as transaction:
                    record.before_append(transaction)
                record.before_append = None
        return append_records(self, records)

    monkeypatch.setattr(Store, "append_records", append_after_cursor)


@pytest.mark.parametrize(
    ("plant_fault", "first_seed", "message"),
    [
        (ack_before_the_commit, 9, "the reply contradicts the commit|the acked x differ"),
        (move_the_checkpoint_before_the_seal, 0, "points.* differ"),
        (prefer_a_chunk_to_its_replacement, 6, "points of .* differ"),
        (prefer_an_older_block, 0, "points of .* differ"),
        (use_a_summary_that_newer_points_overlap, 0, "the buckets differ|count of deleted points differs"),
        (expire_points_a_day_early, 72, "points.* differ"),
        (drop_purges_at_a_restart, 16, "a replay hid a gap"),
        (keep_purged_points_in_the_recovered_head, 4, "points.* differ"),
        (trim_past_the_mqtt_checkpoint, 2, "the MQTT state differs"),
        (trim_past_an_alerts_cursor, 6, "an alert's input differs"),
        (commit_a_forwards_cursor_before_its_points, 64, "the forward's cursor differs"),
    ],
)
def test_a_planted_fault_is_caught_and_its_seed_named(monkeypatch, plant_fault, first_seed, message):
    """`first_seed` is one that catches the fault. After a change to the simulation, a later one does."""
    plant_fault(monkeypatch)
    with pytest.raises(AssertionError, match=message) as caught:
        for seed in range(first_seed, first_seed + 200):
            run_seed(seed)
    assert f"run_seed({seed}," in caught.value.__notes__[0]

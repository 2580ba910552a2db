"""Two stores in one process, stepped explicitly through interleavings that real timing would seldom produce."""

import threading
import time
from contextlib import ExitStack, closing
from unittest.mock import patch

import numpy as np
import psycopg
import pytest

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.model.batch import allocate_ops
from metric_broker.model.errors import CorruptionError, OutcomeUnknownError, UnavailableError
from metric_broker.model.limits import MIB
from metric_broker.model.times import DAY
from metric_broker.store.cluster.shared_store import SharedStore
from metric_broker.store.database.postgres import PostgresDatabase
from metric_broker.store.deletions import Purge
from metric_broker.store.integrity.verification import find_corruption
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.metadata.documents import Retention
from tests.support.postgres import execute

ADDRESS = 0x000C4F01


class Node:
    def __init__(self, database, url, clock):
        self.store, self._url = SharedStore(database, clock, 64 * MIB), url

    def _apply_remote_changes(self):
        while self.store.remote_changes:
            domain_store, entries, *_ = self.store.remote_changes.popleft()
            for entry in entries:
                domain_store.apply_entry(entry, entry.decode_points())

    def catch_up(self):
        self.store.fetch_remote_changes(self.store.domain_stores)
        self._apply_remote_changes()

    def append(self, record, domain="a"):
        ((_, entry),) = self.store.append_records([(self.store.get_domain_store(domain), record)])
        self._apply_remote_changes()
        return self.store.get_domain_store(domain).apply_entry(entry, record.points)

    def publish(self, xs, domain="a"):
        points = allocate_ops(len(xs))
        points["address"], points["x"] = ADDRESS, xs
        self.append(JournalRecord(points), domain)

    def take_lease(self):
        execute(self._url, "UPDATE nodes SET renewed_at = '-infinity'")
        self.store.refresh_state()

    def run_maintenance(self):
        self.catch_up()
        while domain_store := self.store.find_next_domain_to_maintain():
            self.store.run_maintenance(domain_store, True)

    def read_xs(self):
        batches = self.store.get_domain_store("a").reader.select(np.array([ADDRESS]), 0, 10**9)
        return [x for batch in batches for x in batch.x.tolist()]


class Clock:
    offset = 0

    def __call__(self):
        return time.time_ns() + self.offset


@pytest.fixture
def url(postgres):
    return postgres.create_database()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def nodes(url, clock):
    """The first holds the leases."""
    with ExitStack() as stack:
        first, second = (Node(stack.enter_context(closing(PostgresDatabase(url))), url, clock) for _ in range(2))
        for name in ("a", "b"):
            Credentials(first.store.registry).create_domain(name)
            for node in (first, second):
                node.store.get_domain_store(name)
            assert first.store.get_lease(name) and not second.store.get_lease(name)
        yield first, second
        assert list(find_corruption(first.store.database)) == []


def test_a_node_that_lost_the_lease_cannot_write_purged_points_back(nodes):
    stale, other = nodes
    stale.publish([1, 2, 3])
    stale.append(JournalRecord(is_seal=True))
    storage = stale.store.get_domain_store("a").storage
    reload = storage.reload

    def lose_lease():
        storage.reload = reload
        other.take_lease()
        other.append(JournalRecord(deletion=Purge(ADDRESS, ADDRESS)))
        other.run_maintenance()

    storage.reload = lose_lease
    with pytest.raises(UnavailableError, match="taken over"):
        stale.run_maintenance()
    stale.store.refresh_state()
    stale.run_maintenance()
    assert stale.read_xs() == other.read_xs() == []


def test_a_block_that_vanishes_under_a_node_that_lost_the_lease_only_ends_its_job(nodes):
    stale, other = nodes
    stale.publish([1, 2, 3])
    job = stale.append(JournalRecord(deletion=Purge(ADDRESS, ADDRESS, 3, 3)))
    storage = stale.store.get_domain_store("a").storage
    fetch = storage.fetch_blocks

    def fetch_after_takeover(*arguments):
        other.take_lease()
        other.run_maintenance()
        return fetch(*arguments)

    storage.fetch_blocks = fetch_after_takeover
    with pytest.raises(UnavailableError, match="Another node has"):
        stale.run_maintenance()
    stale.store.refresh_state()
    stale.run_maintenance()
    assert (stale.read_xs(), job.deleted_count.result(0)) == ([1, 2], 1)


def test_maintenance_waits_for_its_own_commit_that_is_still_in_flight(nodes, url):
    node, _ = nodes
    node.publish([1])
    node.append(JournalRecord(is_seal=True))
    node.run_maintenance()
    job = node.append(JournalRecord(deletion=Purge(ADDRESS, ADDRESS)))
    domain_store = node.store.get_domain_store("a")
    lost_response = patch.object(domain_store, "run_maintenance_step", side_effect=OutcomeUnknownError)
    with lost_response, pytest.raises(OutcomeUnknownError):
        node.run_maintenance()
    with psycopg.connect(url) as unanswered:
        unanswered.execute("SELECT FROM leases FOR UPDATE; DELETE FROM blocks; DELETE FROM series_pages")
        threading.Timer(0.3, unanswered.commit).start()
        node.run_maintenance()
    assert job.deleted_count.done() and node.read_xs() == []


def test_a_sweep_made_before_a_freeze_follows_the_retention_of_when_it_is_appended(nodes, clock):
    stale, other = nodes
    with stale.store.registry.edit_domain("a") as edit:
        edit.put("", Retention(retention_days=1))
    stale.publish([1])
    clock.offset = 3 * DAY
    sweep = stale.store.registry.get_domain("a").build_sweep(clock() // DAY)
    with other.store.registry.edit_domain("a") as edit:
        edit.put("", Retention(retention_days=30))
    stale.append(JournalRecord(deletion=sweep))
    stale.run_maintenance()
    other.run_maintenance()
    assert stale.read_xs() == other.read_xs() == [1]
    assert other.store.get_domain_store("a").swept_day == sweep.today


def test_nodes_freeze_a_days_head_at_the_same_position(nodes, clock):
    lease_holder, follower = nodes
    follower.publish([1, 2])
    clock.offset = DAY
    follower.publish([3])
    lease_holder.run_maintenance()
    follower.run_maintenance()
    assert [node.store.get_domain_store("a").get_head_size()[0] for node in nodes] == [1, 1]
    assert lease_holder.read_xs() == follower.read_xs() == [1, 2, 3]


def test_a_finished_job_does_not_wait_behind_another_domains(nodes):
    lease_holder, follower = nodes
    unfinished = follower.append(JournalRecord(is_seal=True), "a")
    finished = follower.append(JournalRecord(deletion=Purge(ADDRESS, ADDRESS)), "b")
    lease_holder.catch_up()
    while lease_holder.store.get_domain_store("b").jobs:
        lease_holder.store.run_maintenance(lease_holder.store.get_domain_store("b"), True)
    follower.catch_up()
    follower.store.run_maintenance(follower.store.find_next_domain_to_maintain(), True)
    assert finished.deleted_count.done() and not unfinished.deleted_count.done()


def test_a_corrupt_record_is_not_skipped_silently(nodes, url, caplog):
    writer, reader = nodes
    before = reader.store.get_domain_store("a")
    writer.publish([1])
    writer.publish([2])
    corrupt_bit = "UPDATE journal SET data = set_byte(data, 9, get_byte(data, 9) # 1) WHERE previous_seq = 0"
    execute(url, corrupt_bit)
    reader.catch_up()
    # A new store is what makes the subscribers resume, and so learn of the gap.
    assert reader.store.get_domain_store("a") is not before
    assert "is corrupt" in caplog.text
    with pytest.raises(CorruptionError):
        reader.read_xs()
    execute(url, corrupt_bit)


def test_a_node_far_behind_the_checkpoint_does_not_fill_its_head_with_sealed_points(nodes):
    busy, stale = nodes
    irregular = np.random.default_rng(1).integers(0, 2**62, (25, 100_000))
    for xs in irregular:
        busy.publish(xs)
    busy.append(JournalRecord(is_seal=True))
    busy.run_maintenance()
    stale.catch_up()
    domain_store = stale.store.get_domain_store("a")
    assert (domain_store.get_head_size()[0], *domain_store.reader.count_points(np.array([ADDRESS]))) == (
        0,
        irregular.size,
    )


def test_a_node_that_leaves_releases_its_leases_immediately(nodes):
    leaving, other = nodes
    leaving.store.leave_cluster()
    other.store.refresh_state()
    assert other.store.get_lease("a")

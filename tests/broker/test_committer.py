"""The committer's promises to the code that appends records or listens to them."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from metric_broker.broker.write import committer
from metric_broker.broker.write.committer import PendingRecord
from metric_broker.model.batch import allocate_ops
from metric_broker.model.errors import UnavailableError
from metric_broker.store.database.sqlite import SqliteDatabase
from metric_broker.store.journal.record import JournalRecord
from tests.api.clocked_broker import ClockedBroker

pytestmark = pytest.mark.anyio
ADDRESS = 0x000C4B01


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def plant(tmp_path):
    with closing(SqliteDatabase(tmp_path / "broker.db")) as database:
        plant = ClockedBroker(database)
        async with plant.run():
            plant.broker.credentials.create_domain("other")
            await plant.broker.sync_domain("other")
            yield plant


def build_record(x, **fields):
    points = allocate_ops(1)
    points["address"], points["x"] = ADDRESS, x
    return JournalRecord(points, **fields)


async def test_a_record_is_acked_then_applied_and_then_passed_to_listeners(plant):
    calls = []

    def record_call(name):
        return lambda _: calls.append((name, plant.read_xs(ADDRESS)))

    plant.broker.add_listener(SimpleNamespace(on_record=record_call("listener")))
    pending = PendingRecord(plant.domain_store, build_record(1), record_call("ack"), on_applied=record_call("applied"))
    plant.broker.committer.enqueue("plant", lambda: pending)
    await plant.broker.committer.drain()
    assert calls == [("ack", []), ("listener", [1]), ("applied", [1])]


async def test_the_tables_that_a_record_writes_commit_or_roll_back_with_it(plant):
    def insert_row(transaction):
        transaction.query("INSERT INTO revoked_keys VALUES (1, 7, 'marker')")

    def fail_commit(_):
        raise UnavailableError("Injected failure")

    append = plant.broker.committer.append
    records = [build_record(1, before_append=insert_row), build_record(2, before_append=fail_commit)]
    results = await asyncio.gather(*(append("plant", record) for record in records), return_exceptions=True)
    assert [type(result) for result in results] == [UnavailableError] * 2
    assert (plant.read_xs(ADDRESS), plant.database.query("SELECT name FROM revoked_keys")) == ([], [])
    await append("plant", records[0])
    assert (plant.read_xs(ADDRESS), plant.database.query("SELECT name FROM revoked_keys")) == ([1], [("marker",)])


async def test_a_domain_with_a_backlog_delays_another_by_one_commit(plant, monkeypatch):
    monkeypatch.setattr(committer, "_RECORDS_PER_COMMIT", 2)
    names, append = [], plant.broker.committer.append
    plant.broker.add_listener(SimpleNamespace(on_record=lambda record: names.append(record.domain_store.domain.name)))
    await asyncio.gather(*(append("plant", build_record(x)) for x in range(10)), append("other", build_record(0)))
    assert names.index("other") == 2


async def test_a_throttled_domain_waits_and_others_do_not(plant, monkeypatch):
    maintenance, append = plant.broker.maintenance, plant.broker.committer.append
    with monkeypatch.context() as patch:
        patch.setattr(maintenance, "schedule_work", lambda: None)
        maintenance.throttled_domains = {"plant"}
        throttled = asyncio.create_task(append("plant", build_record(1)))
        for x in range(3):
            await append("other", build_record(x))
        assert not throttled.done()
    maintenance.schedule_work()
    await throttled
    assert plant.read_xs(ADDRESS) == [1]

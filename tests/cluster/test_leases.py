"""Which node loads and maintains a Domain: brokers in this process, whose periodic tasks the test runs."""

import asyncio
import time
from contextlib import AsyncExitStack, closing
from itertools import product
from unittest.mock import Mock

import pytest

from metric_broker.broker.broker import Broker
from metric_broker.broker.maintenance import deletion, scheduler, usage
from metric_broker.ingest.resolver import SourceResolver
from metric_broker.model.batch import allocate_ops
from metric_broker.model.errors import UnavailableError
from metric_broker.model.limits import MIB
from metric_broker.model.ops import OpType
from metric_broker.rules.management import put_rule
from metric_broker.rules.runner import RuleService
from metric_broker.store.cluster import membership
from metric_broker.store.cluster.shared_store import SharedStore
from metric_broker.store.database.postgres import PostgresDatabase
from tests.support.postgres import execute

pytestmark = pytest.mark.anyio


class Recorder:
    """A journal listener and a worker, which records what it is given."""

    def __init__(self, broker, domains_with_work):
        self.xs, self.reset_names, self.databases = [], [], {}
        self.xs_at_start = None
        self.find_domains = domains_with_work.copy
        broker.add_listener(self)
        broker.workers.add(self)

    def on_record(self, committed):
        self.xs += committed.points["x"].tolist()

    def on_reset(self, domain_name):
        self.reset_names.append(domain_name)

    async def run(self, domain_store, database):
        self.databases[domain_store.domain.name], self.xs_at_start = database, self.xs.copy()
        try:
            await asyncio.Event().wait()
        finally:
            del self.databases[domain_store.domain.name]


class Cluster:
    def __init__(self, url, brokers):
        self.url, self.brokers, self.domains_with_work, self.keys = url, brokers, set(), {}
        self.recorders = [Recorder(broker, self.domains_with_work) for broker in brokers]

    def create_domains(self, *names):
        self.keys |= {name: self.brokers[0].credentials.create_domain(name) for name in names}

    async def publish(self, node_index, domain_name, x):
        broker, ops = self.brokers[node_index], allocate_ops(1)
        ops["op_type"], ops["address"], ops["x"] = OpType.PUB, 0x000C4B01, x
        await broker.publish(await broker.authenticate(None, self.keys[domain_name]), ops)
        assert not ops["error"].any()

    def list_loaded(self):
        return [set(broker.store.domain_stores) for broker in self.brokers]

    def list_leased(self):
        return [set(filter(broker.store.get_lease, broker.store.domain_stores)) for broker in self.brokers]

    async def run_until(self, condition, brokers=None):
        async with asyncio.timeout(30):
            while True:
                for broker in brokers or self.brokers:
                    await broker.run_periodic_tasks()
                if condition():
                    return
                await asyncio.sleep(0.01)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def cluster(postgres):
    url = postgres.create_database()
    async with AsyncExitStack() as stack:
        databases = [stack.enter_context(closing(PostgresDatabase(url))) for _ in range(2)]
        brokers = [Broker(SharedStore(database, time.time_ns, MIB)) for database in databases]
        for broker in brokers:
            await stack.enter_async_context(broker.run())
        yield Cluster(url, brokers)
        assert not any(broker.crashed.done() for broker in brokers)


async def test_a_node_loads_and_maintains_only_the_domains_of_its_clients(cluster):
    cluster.create_domains("a", "b", "unused")
    await cluster.publish(0, "a", 1)
    await cluster.publish(1, "b", 2)
    await cluster.run_until(lambda: set(cluster.brokers[0].store.registry.domains) == {"a"})
    assert cluster.list_loaded() == cluster.list_leased() == [{"a"}, {"b"}]
    assert [recorder.xs for recorder in cluster.recorders] == [[1], [2]]


async def test_listeners_on_every_node_with_the_domain_get_all_records_in_one_order(cluster):
    cluster.create_domains("a")
    for broker in cluster.brokers:
        await broker.sync_domain("a")
    await asyncio.gather(*(cluster.publish(x % 2, "a", x) for x in range(20)))
    first, second = cluster.recorders
    async with asyncio.timeout(30):  # no periodic task runs, so only notifications deliver
        while len(first.xs) + len(second.xs) < 40:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    assert (first.xs, sorted(first.xs)) == (second.xs, list(range(20)))


async def test_an_idle_domain_is_sealed_and_unloaded_unless_a_connection_pins_it(cluster, monkeypatch):
    cluster.create_domains("idle", "pinned")
    for name in ("idle", "pinned"):
        await cluster.publish(0, name, 1)
    cluster.brokers[0].usage.pin("pinned")
    monkeypatch.setattr(usage, "_IDLE_SECONDS", 0)
    await cluster.run_until(lambda: len(execute(cluster.url, "SELECT 1 FROM leases WHERE node IS NULL")) == 1)
    assert (cluster.list_loaded(), cluster.recorders[0].reset_names) == ([{"pinned"}, set()], ["idle"])
    domain_store = cluster.brokers[1].store.get_domain_store("idle")
    assert domain_store.get_head_size()[0] == 0 and domain_store.journal.sealed.seq > 0


async def test_workers_run_once_for_each_domain_and_spread_over_the_nodes(cluster):
    names = {f"tenant-{number}" for number in range(8)}
    cluster.create_domains(*names)
    cluster.domains_with_work |= names
    first, second = (recorder.databases for recorder in cluster.recorders)
    await cluster.run_until(lambda: len(first) + len(second) == len(names) and {*first, *second} == names)
    assert first and second
    cluster.domains_with_work.clear()
    await cluster.run_until(lambda: not first and not second and cluster.list_loaded() == [set(), set()])


async def test_a_lease_moves_to_the_node_with_the_clients_and_fences_the_old_worker(cluster):
    cluster.create_domains("a")
    cluster.domains_with_work.add("a")
    first, second = (recorder.databases for recorder in cluster.recorders)
    await cluster.run_until(lambda: first, cluster.brokers[:1])
    old_database = first["a"]
    old_database.check_lease()
    await cluster.publish(1, "a", 1)
    await cluster.run_until(lambda: second and not first)
    assert cluster.list_loaded() == [set(), {"a"}]
    second["a"].check_lease()
    with pytest.raises(UnavailableError, match="taken over"):
        old_database.check_lease()


async def test_rules_do_not_keep_a_lease_from_the_node_with_the_clients(cluster):
    cluster.create_domains("a")
    first, second = cluster.brokers
    await put_rule(second, await second.authenticate(None, cluster.keys["a"]), "sum", {"expr": "sum(temp) > 1"})
    second.store.unload_domain(second.store.domain_stores["a"])
    second.store.refresh_state()
    RuleService(first, SourceResolver(first.store)).install()
    await cluster.run_until(lambda: execute(cluster.url, "SELECT 1 FROM rule_states"), [first])
    await cluster.publish(1, "a", 1)
    await cluster.run_until(lambda: cluster.list_leased() == [set(), {"a"}])


async def test_leases_spread_over_the_nodes_that_have_their_domains_loaded_and_then_stay(cluster, monkeypatch):
    cluster.create_domains("exclusive", *"abcd")
    cluster.domains_with_work |= set("abcd")
    for node_index, name in [(0, "exclusive"), *product((0, 1), "abcd")]:
        await cluster.publish(node_index, name, node_index)
    first, second = (recorder.databases for recorder in cluster.recorders)
    monkeypatch.setattr(membership, "_REBALANCE_INTERVAL_SECONDS", 0)
    await cluster.run_until(lambda: len(first) == 4)
    old_databases = first.copy()
    monkeypatch.setattr(membership, "_MIN_HOLD_SECONDS", 0)
    await cluster.run_until(lambda: len(first) == len(second) == 2)
    assert cluster.list_leased() == [{"exclusive", *first}, set("abcd") - first.keys()]
    for name, database in second.items():
        database.check_lease()
        with pytest.raises(UnavailableError, match="taken over"):
            old_databases[name].check_lease()
    leases = set(execute(cluster.url, "SELECT * FROM leases"))
    for broker in cluster.brokers * 2:
        await broker.run_periodic_tasks()
    assert set(execute(cluster.url, "SELECT * FROM leases")) == leases


async def test_a_worker_starts_with_the_records_of_which_its_node_was_not_notified(cluster):
    cluster.create_domains("a")
    await cluster.publish(0, "a", 1)
    execute(cluster.url, "UPDATE nodes SET loaded_domains = '{}'")
    await cluster.publish(1, "a", 2)
    cluster.domains_with_work.add("a")
    cluster.brokers[0].workers.find_domains()
    cluster.brokers[0].workers.update_tasks()
    recorder = cluster.recorders[0]
    await cluster.run_until(lambda: recorder.databases, cluster.brokers[1:])
    assert recorder.xs_at_start == [1, 2]


async def test_a_domain_whose_maintenance_fails_does_not_delay_that_of_another(cluster, monkeypatch):
    cluster.create_domains("failing", "intact")
    broker = cluster.brokers[0]
    for name in cluster.keys:
        await cluster.publish(0, name, 1)
    failing, intact = map(broker.store.get_domain_store, cluster.keys)
    run_step = Mock(side_effect=UnavailableError("The step has failed"))
    monkeypatch.setattr(failing, "run_maintenance_step", run_step)
    monkeypatch.setattr(scheduler, "_RETRY_SECONDS", 3600)
    failing.freeze_head()
    await cluster.run_until(lambda: run_step.called)
    intact.freeze_head()
    await cluster.run_until(lambda: not intact.jobs)
    assert run_step.call_count == 1


async def test_the_domains_of_a_failed_node_are_sealed_by_another(cluster):
    cluster.create_domains("a")
    await cluster.publish(0, "a", 1)
    execute(cluster.url, "UPDATE nodes SET renewed_at = '-infinity'")
    sealed_seq = "SELECT checkpoint_seq FROM domains"
    await cluster.run_until(lambda: execute(cluster.url, sealed_seq) != [(0,)], cluster.brokers[1:])


async def test_a_domain_that_no_node_has_loaded_gets_its_daily_sweep(cluster, monkeypatch):
    cluster.create_domains("a")
    ((today,),) = execute(cluster.url, "UPDATE domains SET swept_day = swept_day - 1 RETURNING swept_day + 1")
    monkeypatch.setattr(deletion, "_MISSED_SWEEP_DELAY", 0)
    await cluster.run_until(lambda: execute(cluster.url, "SELECT swept_day FROM domains")[0][0] >= today)
    await cluster.run_until(lambda: cluster.list_loaded() == [set(), set()])

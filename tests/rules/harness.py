"""A real broker in the test's process, whose clock the test controls and whose rules run only when it says so."""

import asyncio
from contextlib import AsyncExitStack

import numpy as np

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.broker.broker import Broker
from metric_broker.ingest.resolver import SourceResolver
from metric_broker.model.addresses import FULL_RANGE, Ranges
from metric_broker.model.batch import allocate_ops
from metric_broker.model.dtypes import parse_dtype
from metric_broker.model.numbers import MAX
from metric_broker.model.ops import OpType
from metric_broker.model.times import SECOND, parse_time
from metric_broker.query.context import QueryContext
from metric_broker.query.promql.parser import parse_expression
from metric_broker.query.promql.queries import run_instant_query, run_range_query
from metric_broker.rules.channels import add_channel
from metric_broker.rules.management import put_rule
from metric_broker.rules.runner import DomainRunner
from metric_broker.rules.views import RuleViewer
from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.metadata.documents import TagSettings
from metric_broker.store.store import Store
from tests.query.promql.memory_source import list_series

START = parse_time("2026-11-02T12:00:00Z")


class RuleHarness:
    def __init__(self, directory):
        self.now, self.run = START, (loop_runner := asyncio.Runner()).run
        self._loop_runner, self._database = loop_runner, DataDirectory(directory).open_database()
        self._key = Credentials(self._open_store().registry).create_domain("plant")
        self._unrecorded_deliveries = {}

    def _open_store(self):
        return Store(self._database, lambda: self.now, 1 << 24)

    def __enter__(self):
        self.run(self._start())
        return self

    def __exit__(self, *_):
        self.run(self._exit_stack.aclose())
        self._loop_runner.close()
        self._database.close()

    async def _start(self):
        self._exit_stack = AsyncExitStack()
        self.broker = Broker(self._open_store(), running_clock=lambda: self.now)
        await self._exit_stack.enter_async_context(self.broker.run())
        self.admin = await self.broker.authenticate("plant", self._key)
        self.domain_store, self._resolver = (
            self.broker.store.get_domain_store("plant"),
            SourceResolver(self.broker.store),
        )
        self.runner = DomainRunner(
            self.broker, self._resolver, self.domain_store, self._database, self._unrecorded_deliveries
        )
        self._exit_stack.push_async_callback(self.runner.close)
        self.broker.add_listener(self.runner)
        await self.runner.load_state()

    def restart(self, downtime=0):
        """As after kill -9: the rules store nothing when they stop."""
        self.run(self._exit_stack.aclose())
        self.now += downtime
        self.run(self._start())

    def add_channel(self, name, url):
        add_channel(self.broker.store.registry, "plant", name, url)

    def create_key(self, groups, flags="PSW"):
        claims = [{"groups": groups, "flags": flags}]
        secret = self.broker.credentials.create_key("plant", name="key", admin=False, claims=claims)[2]
        return self.run(self.broker.authenticate("plant", secret))

    def put_rule(self, name, principal=None, **fields):
        return self.run(put_rule(self.broker, principal or self.admin, name, fields))

    def allocate(self, metric, label_sets=({},), groups="0100-01FF"):
        tags = [TagSettings(source=f"{metric}{labels}", metric=metric, labels=labels) for labels in label_sets]
        return self._resolver.resolve(
            self.admin, Ranges.from_text(groups, "groups"), parse_dtype("cts_f64"), tags
        ).tolist()

    def publish(self, addresses, values, times=None):
        """Publish one message. By default the points lie a nanosecond apart, and end now."""
        ops = allocate_ops(len(values))
        ops["op_type"], ops["address"], ops["y"] = OpType.PUB, addresses, np.array(values, np.float64).view(np.int64)
        ops["x"] = self.now - np.arange(len(values))[::-1] if times is None else times
        self.run(self.broker.publish(self.admin, ops))
        assert not ops["error"].any()

    def advance(self, duration=0, step=10 * SECOND):
        """Let time pass, and after each `step` do all work that is due."""
        end = self.now + duration
        while True:
            self.now = min(self.now + step, end)
            self.run(self._run_due_work())
            if self.now == end:
                return

    async def _run_due_work(self):
        for lane in self.runner.lanes:
            while await self.runner.run_lane_step(lane):
                pass
        await asyncio.gather(*(sender.send_queued() for sender in self.runner.senders.values()))

    def create_viewer(self, principal=None):
        return RuleViewer(self.domain_store, principal.permissions.groups["S"] if principal else FULL_RANGE, self.now)

    def list_alerts(self, principal=None):
        statuses = self.create_viewer(principal).list_rules(with_alerts=True)
        return [alert for status in statuses for alert in status.alerts]

    def list_transitions(self, principal=None):
        """Return (state, value) pairs, oldest first."""
        entries = list(self.create_viewer(principal).scan_history(None, 0, MAX, MAX))
        return [(entry.transition.state, entry.transition.value) for entry in reversed(entries)]

    def query(self, expr, times=None):
        """Return a list of (labels, {milliseconds: value}), now or at `times` in nanoseconds."""
        context, node = QueryContext(self.domain_store, self.admin.permissions, self.now), parse_expression(expr)
        if times is None:
            return list_series(run_instant_query(context, node, self.now // 10**6))
        return list_series(run_range_query(context, node, np.array(times) // 10**6, times[-1] // 10**6))

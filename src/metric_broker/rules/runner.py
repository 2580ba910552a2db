"""Runs each Domain's rules and channels, on the node that holds the Domain's lease."""

import asyncio
from collections import defaultdict
from collections.abc import Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait

import msgspec

from metric_broker.broker.broker import Broker
from metric_broker.broker.write.listeners import CommittedRecord
from metric_broker.ingest.resolver import SourceResolver
from metric_broker.model.addresses import get_group, get_tag
from metric_broker.model.batch import Ops
from metric_broker.model.claims import Principal
from metric_broker.model.errors import BrokerError, UnavailableError
from metric_broker.model.numbers import MAX, MIN
from metric_broker.model.times import format_time
from metric_broker.query.axis import Bounds
from metric_broker.rules.channels import CHANNELS, load_http_client
from metric_broker.rules.definitions import RULES, Rule
from metric_broker.rules.delivery import ChannelSender, UnrecordedDeliveries
from metric_broker.rules.journal_feed import JournalFeed
from metric_broker.rules.lane import Lane, RuleEnvironment
from metric_broker.rules.periodic_alerts import PeriodicLane
from metric_broker.rules.recording import RecordingLane
from metric_broker.rules.rule_run import VALUES_PER_COMMIT, RuleRun
from metric_broker.rules.state import Alert, RuleState
from metric_broker.rules.threshold_alerts import ThresholdLane
from metric_broker.store.database.interface import Database
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.rule_tables import RuleChanges, RuleTables, find_domains_with_rules

_POLL_SECONDS = 0.2
"""How often all Domains are checked for due and changed rules. A lane is woken only for those, or for a record."""
_BATCHING_SECONDS = 0.08
"""The threshold lane's pause after a step, in which a busy Domain's records accumulate for the next."""
_MIN_PAUSE_SECONDS = 0.18
"""That of the other lanes. It ends before the next poll."""


class RuleService:
    """The broker's worker and journal listener for rules."""

    def __init__(self, broker: Broker, resolver: SourceResolver) -> None:
        self._broker, self._resolver = broker, resolver
        self._runners: dict[str, DomainRunner] = {}
        self._unrecorded_deliveries: UnrecordedDeliveries = {}
        self._poll_task: asyncio.Task[None] | None = None

    def install(self) -> None:
        self._broker.add_listener(self)
        self._broker.workers.add(self)

    def find_domains(self) -> list[str]:
        return find_domains_with_rules(self._broker.store.database)

    async def run(self, domain_store: DomainStore, fenced_database: Database) -> None:
        runner = DomainRunner(self._broker, self._resolver, domain_store, fenced_database, self._unrecorded_deliveries)
        self._runners[domain_store.domain.name] = runner
        if self._poll_task is None or self._poll_task.done():
            self._poll_task = self._broker.start_task(self._poll_runners())
        try:
            await runner.run()
        finally:
            del self._runners[domain_store.domain.name]

    async def _poll_runners(self) -> None:
        while self._runners:
            now = self._broker.store.clock()
            for runner in self._runners.values():
                runner.wake_due_lanes(now)
            await asyncio.sleep(_POLL_SECONDS)

    def on_record(self, committed: CommittedRecord) -> None:
        if runner := self._runners.get(committed.domain_store.domain.name):
            runner.on_record(committed)

    def on_reset(self, domain_name: str) -> None:
        """Nothing to discard: the broker cancels the runner of a `DomainStore` that it has replaced."""


class DomainRunner:
    """If anything cannot be stored, it stops, and the broker starts another from the stored state."""

    def __init__(
        self,
        broker: Broker,
        resolver: SourceResolver,
        domain_store: DomainStore,
        database: Database,
        unrecorded_deliveries: UnrecordedDeliveries,
    ) -> None:
        self._broker, self._domain, self._loop = broker, domain_store.domain, asyncio.get_running_loop()
        self._tables = RuleTables(database, self._domain.id)
        self._environment = RuleEnvironment(
            domain_store, broker.store.clock, broker.started_at, self._publish_points, self._purge_points
        )
        self._threshold_lane = ThresholdLane(self._environment)
        self._recording_lane = RecordingLane(self._environment, resolver)
        self._periodic_lane, self._slow_lane = PeriodicLane(self._environment), PeriodicLane(self._environment)
        self.lanes: list[Lane] = [self._threshold_lane, self._periodic_lane, self._slow_lane, self._recording_lane]
        self.senders: dict[str, ChannelSender] = {}
        self._executor = ThreadPoolExecutor(len(self.lanes), "rules")
        self._runs: dict[str, RuleRun] = {}
        self._applied_rules: Mapping[str, Rule] | None = None
        self._unrecorded_deliveries = unrecorded_deliveries
        self._feeds: dict[Lane, JournalFeed] = {
            self._threshold_lane: self._threshold_lane.feed,
            self._recording_lane: self._recording_lane.feed,
        }
        self._wake_events = {lane: asyncio.Event() for lane in self.lanes}
        self._idle_spans: dict[Lane, range] = {}
        """For each waiting lane, the times at which it has no due rule. A clock that is set back leaves it too."""
        self._tasks: asyncio.TaskGroup | None = None

    def on_record(self, committed: CommittedRecord) -> None:
        if committed.domain_store is self._environment.domain_store:
            for lane, feed in self._feeds.items():
                feed.append_record(committed.entry, committed.points)
                self._wake_events[lane].set()

    def wake_due_lanes(self, now: int) -> None:
        if self._idle_spans and RULES.list(self._domain) is not self._applied_rules:
            self._wake_all_lanes()
        for lane, idle_span in self._idle_spans.items():
            if now not in idle_span:
                self._wake_events[lane].set()

    def _wake_all_lanes(self) -> None:
        for event in self._wake_events.values():
            event.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                await self.load_state()
                for lane in self.lanes:
                    self._tasks.create_task(self._run_lane(lane))
        except* BrokerError as errors:
            raise errors.exceptions[0] from None
        finally:
            await self.close()

    async def close(self) -> None:
        """Return once no step is running, so that a successor reads what the last one stored."""
        self._environment.is_stopping = True
        await asyncio.to_thread(self._executor.shutdown)

    async def load_state(self) -> None:
        for name in await self._loop.run_in_executor(self._executor, self._read_state):
            self._wake_sender(name)

    def _read_state(self) -> list[str]:
        """Load the rules' states, and return the channels that have unsent notifications."""
        state_rows, alert_rows = self._tables.read_states_and_alerts()
        alerts: defaultdict[str, dict[int, Alert]] = defaultdict(dict)
        for name, alert_id, body in alert_rows:
            alerts[name][alert_id] = msgspec.json.decode(body, type=Alert)
        for name, body in state_rows:
            self._runs[name] = RuleRun(self._domain, name, msgspec.json.decode(body, type=RuleState), alerts[name])
        if self._domain.get_documents(CHANNELS):
            load_http_client()
        return list(self._tables.count_notifications())

    async def _run_lane(self, lane: Lane) -> None:
        wake_event = self._wake_events[lane]
        while True:
            wake_event.clear()
            if await self.run_lane_step(lane):
                continue
            self._idle_spans[lane] = self._find_idle_span(lane)
            await asyncio.sleep(_BATCHING_SECONDS if lane is self._threshold_lane else _MIN_PAUSE_SECONDS)
            await wake_event.wait()
            del self._idle_spans[lane]

    def _find_idle_span(self, lane: Lane) -> range:
        runs, feed = [run for run in self._runs.values() if self._get_lane(run) is lane], self._feeds.get(lane)
        if feed and any(run.principal and run.state.cursor != feed.end for run in runs):
            return range(0)
        if not runs:
            return range(MIN, MAX)
        return range(self._environment.clock(), min(run.due_at for run in runs))

    async def run_lane_step(self, lane: Lane) -> bool:
        """Run and store one step of `lane`, if one is due. Return whether another is due at once."""
        self._apply_definitions()
        runs = lane.select_runs([run for run in self._runs.values() if not run.is_busy and self._get_lane(run) is lane])
        if not runs:
            return False
        # While points cannot be stored, series only seem silent.
        if lane is not self._threshold_lane and self._broker.get_health_error():
            for run in runs:
                run.mark_downtime()
            return False
        for run in runs:
            run.is_busy = True
        if lane is not self._threshold_lane:
            await self._broker.catch_up_domain(self._domain.name)
        has_more, channels = await self._loop.run_in_executor(self._executor, self._execute_step, lane, runs)
        for run in runs:
            run.is_busy = False
            if run.is_finished:
                del self._runs[run.name]
            elif (next_lane := self._get_lane(run)) is not lane:
                self._wake_events[next_lane].set()
        for name in channels:
            self._wake_sender(name)
        return has_more

    def _execute_step(self, lane: Lane, runs: list[RuleRun]) -> tuple[bool, set[str]]:
        has_more = lane.run_step(runs)
        if changes := [change for run in runs if (change := run.take_changes())]:
            self._tables.write_changes(changes)
            for value_changes in _pack_value_changes(runs):
                self._tables.write_changes(value_changes)
        return has_more, {notification[0] for change in changes for notification in change.notifications}

    def _apply_definitions(self) -> None:
        if (rules := RULES.list(self._domain)) is self._applied_rules:
            return
        self._applied_rules = rules
        self._wake_all_lanes()
        for name in rules.keys() - self._runs.keys():
            self._runs[name] = RuleRun(self._domain, name, None, {})
        for name, run in self._runs.items():
            if run.rule is rules.get(name):
                continue
            if run.is_busy:
                self._applied_rules = None
            else:
                run.set_rule(rules.get(name))

    def _get_lane(self, run: RuleRun) -> Lane:
        if run.rule and run.rule.kind == "record":
            return self._recording_lane
        if run.rule and run.rule.is_checked_per_point:
            return self._threshold_lane
        return self._slow_lane if run.is_slow else self._periodic_lane

    def _wake_sender(self, name: str) -> None:
        if name not in self.senders:
            self.senders[name] = ChannelSender(
                self._domain, name, self._tables, self._environment.clock, self._unrecorded_deliveries
            )
            if self._tasks:
                self._tasks.create_task(self.senders[name].run())
        self.senders[name].wake()

    def _publish_points(self, principal: Principal, ops: Ops) -> None:
        self._run_on_loop(self._broker.publish(principal, ops))
        if ops["error"].any():
            raise UnavailableError("The points of a recording rule could not be stored")

    def _purge_points(self, principal: Principal, address: int, first_x: int, last_x: int) -> None:
        bounds = Bounds.parse(format_time(first_x), format_time(last_x + 1))
        self._run_on_loop(self._broker.deletion.purge(principal, get_group(address), get_tag(address), bounds))

    def _run_on_loop(self, coroutine: Coroutine[None, None, object]) -> None:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        while not wait([future], _POLL_SECONDS).done:
            if self._environment.is_stopping:
                raise UnavailableError("The rules are stopping")
        future.result()


def _pack_value_changes(runs: list[RuleRun]) -> Iterator[list[RuleChanges]]:
    """Yield the changes of one commit at a time, so that rules with few alerts share one."""
    changes, value_count = list[RuleChanges](), 0
    for run in runs:
        for change in run.take_value_changes():
            changes.append(change)
            if (value_count := value_count + len(change.alerts)) >= VALUES_PER_COMMIT:
                yield changes
                changes, value_count = [], 0
    if changes:
        yield changes

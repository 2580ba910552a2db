"""Alerts that compare a selector with a number, and are checked on every committed point."""

import math
import operator
import time
from typing import NamedTuple

import numpy as np

from metric_broker.kernels.decorators import Floats, Ints
from metric_broker.kernels.hash_table import find_distinct
from metric_broker.model.addresses import FULL_RANGE, Ranges, Selection
from metric_broker.model.dtypes import get_y_kind
from metric_broker.model.numbers import MAX
from metric_broker.model.times import DAY
from metric_broker.query.operators.buckets import convert_to_floats
from metric_broker.query.promql.aggregations import format_value
from metric_broker.query.promql.binary import COMPARISONS
from metric_broker.query.promql.budget import SampleBudget
from metric_broker.query.promql.scans import SeriesScanner
from metric_broker.query.promql.source import SelectedSeries
from metric_broker.query.promql.vector import Mask
from metric_broker.rules.definitions import Threshold
from metric_broker.rules.journal_feed import JournalFeed, RecordBatch
from metric_broker.rules.lane import RuleEnvironment
from metric_broker.rules.periodic_alerts import build_alert_ids
from metric_broker.rules.rule_run import RETRY_INTERVAL, RuleRun, compute_alert_id
from metric_broker.rules.threshold_index import ThresholdIndex, Watch
from metric_broker.store.journal.journal import JournalPosition
from metric_broker.store.metadata.label_view import Matcher

_OPERATORS = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}
_READ_SECONDS_PER_STEP = 0.03
_REPEATED_REBUILD_SECONDS = 2
_PAUSE_PER_REBUILD_SECOND = 4
"""While Tags keep changing, rebuilding the index takes at most a fifth of the time."""


class _LatestPoints(NamedTuple):
    selected: SelectedSeries
    x: Ints
    y: Floats
    is_current: Mask


class ThresholdLane:
    def __init__(self, environment: RuleEnvironment) -> None:
        self._environment = environment
        self.feed = JournalFeed(environment.domain_store.journal)
        self._index: ThresholdIndex | None = None
        self._index_key: object = None
        self._plans: list[object] = []
        """What the index depends on of the rules of this step."""
        self._domain_version, self._built_at, self._paused_until = -1, -math.inf, 0.0
        self._checked: set[tuple[str, int]] = set()
        """The rules and addresses for which a point was checked in this step."""

    def select_runs(self, runs: list[RuleRun]) -> list[RuleRun]:
        if not runs:
            self.feed.discard_records()
            self._index = self._index_key = None
        now, end = self._environment.clock(), self.feed.end
        is_due = any(run.state.cursor != end or run.is_due(now) for run in runs)
        return runs if is_due and time.monotonic() >= self._paused_until else []

    def run_step(self, runs: list[RuleRun]) -> bool:
        environment = self._environment
        now, version = environment.clock(), environment.domain_store.domain.version
        for run in runs:
            if version != self._domain_version or not run.due_at:
                run.prepare(now)
            run.set_time(now)
        self._domain_version = version
        # The latest points are read before the journal and applied after it, so that they cannot overtake it.
        latest_points, has_more = self._read_due_rules(runs, now)
        self._checked.clear()
        self._plans = [(run.plan, run.state.scope) for run in runs if run.principal]
        self._check_journal(runs)
        for run, points in latest_points:
            with run.catch_errors():
                self._reconcile_alerts(run, points)
                run.set_error(None)
        return has_more

    def _read_due_rules(self, runs: list[RuleRun], now: int) -> tuple[list[tuple[RuleRun, _LatestPoints]], bool]:
        deadline = time.monotonic() + _READ_SECONDS_PER_STEP
        results: list[tuple[RuleRun, _LatestPoints]] = []
        for run in sorted((run for run in runs if run.is_due(now)), key=lambda run: run.due_at):
            if time.monotonic() > deadline:
                return results, True
            if (plan := run.prepare(now)) and plan.threshold:
                run.record_evaluation(now, self._environment.started_at)
                with run.catch_errors():
                    if self._update_matched_tags(run, plan.threshold) or run.alerts:
                        results.append((run, self._read_latest_points(run, plan.threshold)))
            run.due_at = min(run.due_at if plan else MAX, now + RETRY_INTERVAL)
            run.release_held_notices()
        return results, False

    def _update_matched_tags(self, run: RuleRun, threshold: Threshold) -> bool:
        """Return whether the rule is new, or selects other series than before, whose points it has never checked."""
        previous, key = run.matched_tags, run.selection_key
        if previous and previous[0] == key:
            return False
        run.matched_tags = key, self._environment.create_source(run).match_tags(threshold.selector.matchers)
        return previous is None or not np.array_equal(previous[1], run.matched_tags[1])

    def _read_latest_points(self, run: RuleRun, threshold: Threshold) -> _LatestPoints:
        source = self._environment.create_source(run)
        selected, now = source.select_series(threshold.selector.matchers), source.context.now
        scanner = SeriesScanner(source.context, SampleBudget(source.context.check_cancelled))
        # A device's clock may be ahead, and its points are checked when they arrive.
        x, y, has_point = scanner.find_last_samples(selected.addresses, np.array([now + DAY]), MAX)
        return _LatestPoints(selected, x[:, 0], y[:, 0], has_point[:, 0] & (now - x[:, 0] < selected.lookbacks))

    def _reconcile_alerts(self, run: RuleRun, points: _LatestPoints) -> None:
        """Follow the latest points: a series may have gone stale, changed its labels, or been hot before the rule."""
        assert run.plan and run.plan.threshold
        _, comparison, limit = run.plan.threshold
        rows = (points.is_current & COMPARISONS[comparison](points.y, limit)).nonzero()[0]
        alerts = build_alert_ids(run, points.selected.labels.take(rows)) if len(rows) else {}
        addresses = points.selected.addresses
        reporting = set(addresses[points.is_current].tolist()) if run.is_awaiting_reports() else None
        for alert_id in run.list_active_ids():
            address = run.alerts[alert_id].address
            is_held = reporting is not None and address not in reporting
            if alert_id not in alerts and not is_held and (run.name, address) not in self._checked:
                run.clear_alert(alert_id)
        for (alert_id, labels), row in zip(alerts.items(), rows.tolist(), strict=True):
            address = addresses.item(row)
            if (run.name, address) not in self._checked:
                run.activate_alert(alert_id, labels, format_value(points.y.item(row)), address).last_x = points.x.item(
                    row
                )
            elif alert_id != (old_id := run.alert_ids_by_address.get(address, alert_id)):
                run.clear_alert(old_id, immediately=True)
        if active_ids := run.list_active_ids():
            run.mark_changed(*active_ids)
            if self._index:
                self._index.mark_alerts(run)

    def _check_journal(self, runs: list[RuleRun]) -> None:
        cursors = [run.state.cursor or (run.rule.saved_position if run.rule else self.feed.end) for run in runs]
        for run, cursor in zip(runs, cursors, strict=True):
            run.state.cursor = cursor
        end = JournalPosition(*min(cursors))
        for batch in self.feed.read_batches(end):
            end = max(end, batch.end)
            if len(batch.points):
                self._check_batch(runs, batch)
        for run, cursor in zip(runs, cursors, strict=True):
            if cursor < end:
                run.state.cursor = end

    def _check_batch(self, runs: list[RuleRun], batch: RecordBatch) -> None:
        addresses = batch.points["address"].astype(np.int64)
        index, slots = self._locate_points(runs, addresses)
        values = convert_to_floats(batch.points["y"], get_y_kind(addresses))
        if not len(candidates := index.find_candidates(slots, values)):
            return
        x, seqs = batch.points["x"][candidates], batch.points["seq"][candidates]
        ages = batch.get_commit_times(seqs) - x
        points = list(
            zip(
                *(column.tolist() for column in (addresses[candidates], x, values[candidates], seqs, ages)), strict=True
            )
        )
        alerting_addresses = set()
        for point_index, watch, row in index.expand_candidates(slots[candidates]):
            address, point_x, value, seq, age = points[point_index]
            # Neither backfill nor a point from the far future says anything about the present.
            is_live = -DAY <= age < watch.selected.lookbacks.item(row)
            for run, threshold in watch.checks:
                if is_live and run.state.cursor and seq > run.state.cursor[0]:
                    is_met = _OPERATORS[threshold.operator](value, threshold.value)
                    if is_met or address in run.alert_ids_by_address:
                        with run.catch_errors():
                            self._check_point(run, watch.selected, row, point_x, value, is_met)
                if address in run.alert_ids_by_address:
                    alerting_addresses.add(address)
        index.update_alert_flags(slots[candidates], alerting_addresses)

    def _check_point(
        self, run: RuleRun, selected: SelectedSeries, row: int, x: int, value: float, is_met: bool
    ) -> None:
        address = selected.addresses.item(row)
        self._checked.add((run.name, address))
        if (alert_id := run.alert_ids_by_address.get(address)) is None:
            labels = run.build_alert_labels(selected.labels.take(np.array([row])).list_label_sets()[0])
            alert_id = compute_alert_id(labels)
        elif x < run.alerts[alert_id].last_x:
            return
        else:
            labels = run.alerts[alert_id].labels
        if is_met:
            run.activate_alert(alert_id, labels, format_value(value), address).last_x = x
        else:
            run.clear_alert(alert_id, format_value(value))

    def _locate_points(self, runs: list[RuleRun], addresses: Ints) -> tuple[ThresholdIndex, Ints]:
        """Return an index that is up to date, and the slot of each address in it."""
        domain_store = self._environment.domain_store
        key = domain_store.domain.tags_version, self._plans
        slots = self._index.find_slots(addresses) if self._index and key == self._index_key else None
        if self._index is None or slots is None:
            start_cpu, is_repeated = time.thread_time(), time.monotonic() < self._built_at + _REPEATED_REBUILD_SECONDS
            known_addresses = find_distinct(
                np.append(domain_store.reader.list_series(Selection(FULL_RANGE))["address"], addresses)
            )
            self._index, self._index_key = (
                ThresholdIndex(self._build_watches(runs, known_addresses), known_addresses),
                key,
            )
            self._built_at = time.monotonic()
            self._paused_until = (
                self._built_at + is_repeated * (time.thread_time() - start_cpu) * _PAUSE_PER_REBUILD_SECOND
            )
            slots = self._index.find_slots(addresses)
            assert slots is not None
        return self._index, slots

    def _build_watches(self, runs: list[RuleRun], known_addresses: Ints) -> list[Watch]:
        watches: dict[tuple[tuple[Matcher, ...], Ranges], Watch] = {}
        for run in runs:
            if run.principal and run.plan and (threshold := run.plan.threshold):
                key = threshold.selector.matchers, run.principal.permissions.groups["S"]
                with run.catch_errors():
                    if key not in watches:
                        source = self._environment.create_source(run)
                        addresses = source.match_tags(key[0])
                        addresses = addresses[
                            known_addresses.take(known_addresses.searchsorted(addresses), mode="clip") == addresses
                        ]
                        watches[key] = Watch(SelectedSeries(source.dictionary, addresses, key[0]), [])
                    watches[key].checks.append((run, threshold))
        return list(watches.values())

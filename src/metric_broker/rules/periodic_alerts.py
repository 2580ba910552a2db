"""Alerts that are evaluated at an interval: expressions, and silence."""

import time
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.kernels.hash_table import find_distinct
from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, CorruptionError, LimitError
from metric_broker.model.numbers import MAX
from metric_broker.model.times import SECOND
from metric_broker.query.promql import syntax
from metric_broker.query.promql.aggregations import format_value
from metric_broker.query.promql.binary import COMPARISONS
from metric_broker.query.promql.budget import EvaluationError, SampleBudget
from metric_broker.query.promql.evaluator import Evaluator
from metric_broker.query.promql.label_table import LabelTable, format_label_set
from metric_broker.query.promql.queries import get_current_time_ms
from metric_broker.query.promql.range_functions import MILLISECOND
from metric_broker.query.promql.scans import SeriesScanner
from metric_broker.query.promql.source import SeriesSource
from metric_broker.rules.definitions import RulePlan
from metric_broker.rules.lane import RuleEnvironment
from metric_broker.rules.rule_run import RETRY_INTERVAL, RuleRun, compute_alert_id
from metric_broker.store.metadata.label_view import Matcher, is_generic_selector

_STEP_SECONDS = 0.25
_SLOW_SECONDS = 1
_MAX_RULES_PER_STEP = 200
_SHORT_DOWNTIME_FRACTION = 0.1


class PeriodicLane:
    def __init__(self, environment: RuleEnvironment) -> None:
        self._environment = environment

    def select_runs(self, runs: list[RuleRun]) -> list[RuleRun]:
        now = self._environment.clock()
        return sorted((run for run in runs if run.is_due(now)), key=lambda run: run.due_at)[:_MAX_RULES_PER_STEP]

    def run_step(self, runs: list[RuleRun]) -> bool:
        step_start, now = time.monotonic(), self._environment.clock()
        for run in runs:
            run.prepare(now)
        quiet_runs, has_more = self._find_quiet_rules(runs), len(runs) == _MAX_RULES_PER_STEP
        for index, run in enumerate(runs):
            if not (run.principal and run.plan):
                run.due_at = now + RETRY_INTERVAL
            elif run in quiet_runs:
                run.record_evaluation(now, self._environment.started_at)
                run.state.cursor = None
            elif index and time.monotonic() - step_start > _STEP_SECONDS:
                has_more = True
            else:
                self._evaluate_rule(run, run.plan)
            run.release_held_notices()
        return has_more

    def _evaluate_rule(self, run: RuleRun, plan: RulePlan) -> None:
        start = time.monotonic()
        run.record_evaluation(self._environment.clock(), self._environment.started_at)
        run.state.cursor = None
        with run.catch_errors():
            evaluate = _evaluate_silence if plan.silent_for else _evaluate_expression
            evaluate(run, plan, self._environment.create_source(run))
            run.set_error(None)
        run.is_slow = time.monotonic() - start > _SLOW_SECONDS

    def _find_quiet_rules(self, runs: list[RuleRun]) -> set[RuleRun]:
        """Return the comparisons of a selector with a number that have no alert, and no series that would cause one.

        That is the usual state of most rules, and one read of all their series costs far less than one for each rule.
        """
        candidates = []
        # Any error is left for the rule's own evaluation to report.
        with suppress(BadRequestError, LimitError, CorruptionError):
            for run in runs:
                if run.principal and run.plan and (threshold := run.plan.threshold) and not run.alerts:
                    candidates.append((run, threshold, self._match_tags(run, threshold.selector.matchers)))
            if len(candidates) > 1:
                addresses = find_distinct(np.concatenate([addresses for _, _, addresses in candidates]))
                context = self._environment.create_source(candidates[0][0]).context
                scanner = SeriesScanner(context, SampleBudget(context.check_cancelled))
                ends = np.array([get_current_time_ms(context) * MILLISECOND])
                _, values, has_point = scanner.find_last_samples(addresses, ends, MAX)
                return {
                    run
                    for run, (_, operator, limit), own_addresses in candidates
                    for rows in [addresses.searchsorted(own_addresses)]
                    if not (COMPARISONS[operator](values[rows], limit) & has_point[rows]).any()
                }
        return set()

    def _match_tags(self, run: RuleRun, matchers: tuple[Matcher, ...]) -> Ints:
        # Without a plain metric name, a series can also start to match through its first point.
        is_reusable = run.plan and not run.plan.selects_many_metrics and not is_generic_selector(matchers)
        key = run.selection_key
        if not (is_reusable and run.matched_tags and run.matched_tags[0] == key):
            run.matched_tags = key, self._environment.create_source(run).match_tags(matchers)
        return run.matched_tags[1]


def build_alert_ids(run: RuleRun, table: LabelTable) -> dict[int, dict[str, str]]:
    """Return the labels of each row's alert by its id, in the order of the rows."""
    if table.row_count > limits.ALERTS_PER_RULE:
        raise LimitError(
            f"The rule has {table.row_count:,} alerts; the limit is {limits.ALERTS_PER_RULE:,}: "
            "aggregate, or select fewer series"
        )
    alerts = {}
    for labels in map(run.build_alert_labels, table.list_label_sets()):
        if (alert_id := compute_alert_id(labels)) in alerts:
            raise EvaluationError(f"Two series give the same alert labels: {format_label_set(labels)}")
        alerts[alert_id] = labels
    return alerts


def _update_alerts(run: RuleRun, results: Iterable[tuple[int, dict[str, str], float]], held_ids: set[int]) -> None:
    """Activate the alerts of `results`, and clear all others but `held_ids`."""
    cleared_ids = set(run.list_active_ids()) - held_ids
    for alert_id, labels, value in results:
        cleared_ids.discard(alert_id)
        text = format_value(value)
        if alert_id in run.alerts and run.alerts[alert_id].value != text:
            run.mark_changed(alert_id)
        run.activate_alert(alert_id, labels, text)
    for alert_id in sorted(cleared_ids):
        run.clear_alert(alert_id)


def _evaluate_expression(run: RuleRun, plan: RulePlan, source: SeriesSource) -> None:
    time_ms, node = get_current_time_ms(source.context), plan.node
    evaluator, times = Evaluator(source, time_ms, time_ms), np.array([time_ms])
    vector = evaluator.evaluate_steps(node, times)
    alerts = build_alert_ids(run, vector.labels)
    held_ids = set(run.list_active_ids()) - alerts.keys() if run.is_awaiting_reports() else set()
    if held_ids and isinstance(node, syntax.Binary) and node.operator in COMPARISONS:
        # A series that has reported since the downtime, and fails the comparison, has recovered.
        operand = node.right if syntax.infer_type(node.left) == "scalar" else node.left
        label_sets = evaluator.evaluate_steps(operand, times).labels.list_label_sets()
        held_ids -= {compute_alert_id(run.build_alert_labels(labels)) for labels in label_sets}
    _update_alerts(run, zip(alerts, alerts.values(), vector.values[:, 0].tolist(), strict=True), held_ids)


def _evaluate_silence(run: RuleRun, plan: RulePlan, source: SeriesSource) -> None:
    assert isinstance(plan.node, syntax.Selector)
    now, selected = source.context.now, source.select_series(plan.node.matchers)
    scanner = SeriesScanner(source.context, SampleBudget(source.context.check_cancelled))
    x_matrix, _, is_present = scanner.find_last_samples(selected.addresses, np.array([now]), MAX)
    last_x, has_point = x_matrix[:, 0], is_present[:, 0]
    cutoff = _compute_silence_cutoff(now, plan.silent_for, run.state.downtimes)
    # Downtime postpones a new alert, but does not end one that is active.
    rows = (has_point & (last_x <= (now - plan.silent_for if run.alerts else cutoff))).nonzero()[0]
    alerts = build_alert_ids(run, selected.labels.take(rows))
    active_ids = set(run.list_active_ids())
    results = [
        (alert_id, labels, (now - x) // SECOND)
        for (alert_id, labels), x in zip(alerts.items(), last_x[rows].tolist(), strict=True)
        if x <= cutoff or (alert_id in active_ids and x < run.alerts[alert_id].active_at)
    ]
    _update_alerts(run, results, set())


def _compute_silence_cutoff(now: int, silent_for: int, downtimes: list[tuple[int, int]]) -> int:
    """Return the x at or before which a series' last point must lie for it to be silent.

    A short downtime is only subtracted. After a longer one, which may have swallowed a report, counting starts again.
    """
    cutoff = now - silent_for
    for start, end in reversed(downtimes):
        if cutoff < end <= now:
            if end - start > silent_for * _SHORT_DOWNTIME_FRACTION:
                return -1
            cutoff -= max(end - start, 0)
    return cutoff

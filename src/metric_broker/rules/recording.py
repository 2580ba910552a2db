"""Recording rules: computes due steps, and computes again those that a late, replaced or purged point affects."""

import hashlib
import time
from functools import cached_property

import msgspec
import numpy as np

from metric_broker.ingest.resolver import UNRESOLVED, SourceResolver
from metric_broker.kernels.decorators import Ints
from metric_broker.kernels.hash_table import find_distinct
from metric_broker.model import limits
from metric_broker.model.addresses import get_group
from metric_broker.model.batch import allocate_ops
from metric_broker.model.dtypes import parse_dtype
from metric_broker.model.errors import BadRequestError
from metric_broker.model.line_sources import METRIC_LABEL
from metric_broker.model.numbers import MAX
from metric_broker.model.ops import OpType
from metric_broker.query.promql import syntax
from metric_broker.query.promql.budget import SampleBudget
from metric_broker.query.promql.evaluator import Evaluator
from metric_broker.query.promql.label_table import format_label_set
from metric_broker.query.promql.range_functions import MILLISECOND, convert_to_ns
from metric_broker.query.promql.scans import SeriesScanner
from metric_broker.query.promql.source import DEFAULT_LOOKBACK, SelectedSeries, SeriesSource
from metric_broker.query.promql.vector import Vector, count_by_group
from metric_broker.rules.definitions import RulePlan
from metric_broker.rules.dependencies import Dependency, list_dependencies
from metric_broker.rules.journal_feed import JournalFeed, RecordBatch
from metric_broker.rules.lane import RuleEnvironment
from metric_broker.rules.rule_run import RETRY_INTERVAL, RuleRun
from metric_broker.rules.unfiltered import remove_filters
from metric_broker.store.blocks.retention_horizons import NO_HORIZON, read_horizons
from metric_broker.store.journal.journal import JournalPosition
from metric_broker.store.metadata.documents import TagSettings
from metric_broker.store.metadata.label_view import BUILTIN_LABELS, Matcher, is_generic_selector
from metric_broker.store.metadata.tag_table import TagTable

_OUTPUT_DTYPE = parse_dtype("cts_f64")
_STEP_SECONDS = 0.25
_MAX_CELLS_PER_SLICE = 500_000
_MAX_STEPS_PER_SLICE = 100_000
_MAX_POINTS_PER_SLICE = 30_000_000
_POINTS_PER_RECORD = 20_000
_MAX_PENDING_SPANS = 1000


class _BatchSummary:
    """What all rules need of a batch. Each rule's output is a late point to all others, which must skip it cheaply."""

    def __init__(self, batch: RecordBatch, tags: TagTable) -> None:
        self._points, self._tags = batch.points, tags
        self.min_x, self.purges = int(batch.points["x"].min(initial=MAX)), batch.list_purges()

    @cached_property
    def _metrics(self) -> set[str | None]:
        return set(self._tags.get_distinct("metric", self._points["address"].astype(np.int64))[0])

    def may_match(self, matchers: tuple[Matcher, ...]) -> bool:
        """Return False if the selector names a metric that no point of the batch has."""
        return is_generic_selector(matchers) or all(
            value in self._metrics
            for label, value, is_regex, is_negated in matchers
            if label == METRIC_LABEL and not (is_regex or is_negated)
        )


class RecordingLane:
    def __init__(self, environment: RuleEnvironment, resolver: SourceResolver) -> None:
        self._environment, self._resolver = environment, resolver
        self.feed = JournalFeed(environment.domain_store.journal)
        self._plans: list[RulePlan] = []

    def select_runs(self, runs: list[RuleRun]) -> list[RuleRun]:
        if not runs:
            self.feed.discard_records()
        now = self._environment.clock()
        is_due = any(run.is_due(now) or (run.principal and run.state.cursor != self.feed.end) for run in runs)
        return runs if is_due else []

    def run_step(self, runs: list[RuleRun]) -> bool:
        now = self._environment.clock()
        for run in runs:
            if run.is_due(now):
                self._prepare_rule(run, now)
        self._plans = [run.plan for run in runs if run.plan]
        self._mark_affected_steps([run for run in runs if run.principal])
        # Until a purge or sweep has run, reads show points that are about to go.
        if self._environment.domain_store.get_pending_deletions():
            return False
        deadline = time.monotonic() + _STEP_SECONDS
        for run in sorted((run for run in runs if run.is_due(now)), key=lambda run: run.due_at):
            if time.monotonic() > deadline:
                break
            run.due_at = now + RETRY_INTERVAL
            if run.principal and run.plan:
                with run.catch_errors():
                    self._record_next_steps(run, run.plan, now)
                    run.set_error(None)
            run.release_held_notices()
        return any(run.is_due(now) for run in runs)

    def _prepare_rule(self, run: RuleRun, now: int) -> None:
        if not (plan := run.prepare(now)):
            return
        rule, state, every_ms = plan.rule, run.state, plan.every // MILLISECOND
        signature = msgspec.json.encode([rule.expr, every_ms, rule.metric, rule.groups, rule.labels, rule.from_])
        if state.output_signature != (digest := _compute_digest(signature)):
            state.output_signature, state.pending_steps, state.cursor = digest, [], self.feed.end
            state.first_step_ms = state.next_step_ms = -(-plan.start // plan.every) * every_ms
            run.mark_changed()

    # Finding the steps that have changed

    def _mark_affected_steps(self, runs: list[RuleRun]) -> None:
        after = min((run.state.cursor for run in runs if run.state.cursor), default=self.feed.end)
        for batch in self.feed.read_batches(JournalPosition(*after)):
            summary = _BatchSummary(batch, self._environment.domain_store.domain.tags)
            for run in runs:
                if run.plan and run.state.cursor and run.state.cursor < batch.end:
                    with run.catch_errors():
                        self._mark_batch(run, run.plan, batch, summary)
                        run.state.cursor = batch.end
            # A rule that has failed must not skip this batch. It reads it from the journal in the next step.
            runs = [run for run in runs if run.state.cursor and run.state.cursor >= batch.end]

    def _mark_batch(self, run: RuleRun, plan: RulePlan, batch: RecordBatch, summary: _BatchSummary) -> None:
        assert run.state.cursor
        cursor_seq, last_step_ms = run.state.cursor[0], run.state.next_step_ms - plan.every // MILLISECOND
        if batch.follows_gap and run.state.cursor < (batch.entries[0].start_position if batch.entries else batch.end):
            _add_pending_steps(run, plan, np.array([run.state.first_step_ms]), np.array([last_step_ms]))
        purges = [purge for seq, purge in summary.purges if seq > cursor_seq]
        for dependency in list_dependencies(plan.node):
            max_x = int(convert_to_ns(np.array([last_step_ms - dependency.min_age_ms]))[0])
            if summary.min_x <= max_x and summary.may_match(dependency.matchers):
                is_late = (batch.points["x"] <= max_x) & (batch.points["seq"] > cursor_seq)
                addresses, x = batch.points["address"][is_late].astype(np.int64), batch.points["x"][is_late]
                selected = self._environment.create_source(run).select_among(
                    dependency.matchers, find_distinct(addresses)
                )
                x = np.sort(x[np.isin(addresses, selected.addresses)])
                _mark_spans(run, plan, dependency, selected, x, x)
            for purge in purges:
                addresses = np.arange(purge.first_address, purge.last_address + 1)
                selected = self._environment.create_source(run).select_among(dependency.matchers, addresses)
                _mark_spans(
                    run, plan, dependency, selected, np.array([max(purge.first_x, 0)]), np.array([purge.last_x])
                )

    # Computing steps

    def _record_next_steps(self, run: RuleRun, plan: RulePlan, now: int) -> None:
        state, every_ms = run.state, plan.every // MILLISECOND
        if (last_due_ms := now // plan.every * every_ms) >= (first_due_ms := state.next_step_ms):
            state.next_step_ms = last_due_ms + every_ms
            _add_pending_steps(run, plan, np.array([first_due_ms]), np.array([last_due_ms]))
        elif first_due_ms > max(last_due_ms + every_ms, state.first_step_ms):
            # The clock was set back, so the later steps were computed before their time.
            state.next_step_ms = max(last_due_ms + every_ms, state.first_step_ms)
            spans = state.pending_steps
            state.pending_steps = [(first, min(last, last_due_ms)) for first, last in spans if first <= last_due_ms]
        if state.pending_steps:
            source = self._environment.create_source(run)
            dependencies = [
                (dependency, source.select_series(dependency.matchers)) for dependency in list_dependencies(plan.node)
            ]
            first_ms, last_ms = state.pending_steps[0]
            times = _plan_slice(source, dependencies, range(first_ms, last_ms + 1, every_ms))
            vector = Evaluator(source, first_ms, last_ms).evaluate_steps(plan.node, times)
            is_new = first_ms >= first_due_ms > state.first_step_ms  # New steps have nothing stored.
            if not is_new and not self._has_shared_output(plan):
                self._delete_lost_results(run, plan, source, dependencies, vector, times)
            self._write_results(run, plan, source, dependencies, vector, times)
            remainder = [(int(times[-1]) + every_ms, last_ms)] if times[-1] < last_ms else []
            state.pending_steps = remainder + state.pending_steps[1:]
            run.mark_changed()
        if state.evaluated_at is None:
            run.mark_changed()
        state.evaluated_at = now
        run.due_at = now if state.pending_steps else min(run.due_at, state.next_step_ms * MILLISECOND)

    def _has_shared_output(self, plan: RulePlan) -> bool:
        """Return whether another rule writes the same series under another filter, so that its steps must stay."""
        return any(
            other is not plan
            and (other.rule.metric, other.rule.labels) == (plan.rule.metric, plan.rule.labels)
            and repr(remove_filters(other.node)) == repr(remove_filters(plan.node))  # as text, so that NaN equals NaN
            for other in self._plans
        )

    def _delete_lost_results(
        self,
        run: RuleRun,
        plan: RulePlan,
        source: SeriesSource,
        dependencies: list[tuple[Dependency, SelectedSeries]],
        vector: Vector,
        times: Ints,
    ) -> None:
        """Delete the stored value of each step whose inputs have points, but which has no finite result in `vector`."""
        assert run.principal
        unfiltered, is_finite = vector, np.isfinite(vector.values)
        if (node := remove_filters(plan.node)) != plan.node:
            unfiltered = Evaluator(source, times.item(0), times.item(-1)).evaluate_steps(node, times)
        elif (is_finite | ~vector.is_present).all():
            return
        combined = Vector.concatenate([vector.filter_samples(is_finite), unfiltered])
        sources = [tag.source or "" for tag in _describe_outputs(plan, combined)]
        row_addresses = self._resolver.find(source.context.domain, plan.output_groups, _OUTPUT_DTYPE, sources)
        addresses, address_indexes = np.unique(row_addresses, return_inverse=True)
        results = slice(combined.labels.row_count - unfiltered.labels.row_count)
        has_input = count_by_group(combined.is_present, address_indexes, len(addresses)) > 0
        has_result = count_by_group(combined.is_present[results], address_indexes[results], len(addresses)) > 0
        is_lost = has_input & ~has_result & (times >= _find_first_complete_step(source, dependencies))
        if not len(rows := (is_lost.any(axis=1) & (addresses != UNRESOLVED)).nonzero()[0]):
            return
        x, scanner = convert_to_ns(times), SeriesScanner(source.context, SampleBudget(source.context.check_cancelled))
        _, _, is_stored = scanner.find_last_samples(addresses[rows], x, 1)
        for address, stored_mask, lost_mask in zip(addresses[rows].tolist(), is_stored, is_lost[rows], strict=True):
            # One purge for each run of stored values that are lost.
            bounds = np.diff(lost_mask[stored_mask], prepend=False, append=False).nonzero()[0].reshape(-1, 2)
            for first_x, last_x in x[stored_mask][bounds - (0, 1)].tolist():
                self._environment.purge(run.principal, address, first_x, last_x)

    def _write_results(
        self,
        run: RuleRun,
        plan: RulePlan,
        source: SeriesSource,
        dependencies: list[tuple[Dependency, SelectedSeries]],
        vector: Vector,
        times: Ints,
    ) -> None:
        assert run.principal
        vector = vector.filter_samples(np.isfinite(vector.values))
        if not vector.labels.row_count:
            return
        run.principal.permissions.require("W", plan.output_groups)
        tags = _describe_outputs(plan, vector)
        addresses = self._resolver.resolve(run.principal, plan.output_groups, _OUTPUT_DTYPE, tags, all_or_none=True)
        if len(find_distinct(addresses)) < len(addresses):
            raise BadRequestError(
                "Two series of the result have the same labels once the rule's metric and labels are set"
            )
        if any(np.isin(addresses, selected.addresses).any() for _, selected in dependencies):
            raise BadRequestError("The rule feeds itself: expr selects a series that the rule writes")
        order, x = addresses.argsort(), convert_to_ns(times)
        addresses, vector = addresses[order], vector.take(order)
        scanner = SeriesScanner(source.context, SampleBudget(source.context.check_cancelled))
        _, stored_values, is_stored = scanner.find_last_samples(addresses, x, 1)
        is_final = times < _find_first_complete_step(source, dependencies)
        rows, steps = (vector.is_present & ~(is_stored & (is_final | (stored_values == vector.values)))).nonzero()
        ops = allocate_ops(len(rows))
        ops["op_type"], ops["address"], ops["x"] = OpType.PUB, addresses[rows], x[steps]
        ops["y"] = vector.values[rows, steps].view(np.int64)
        for start in range(0, len(ops), _POINTS_PER_RECORD):
            self._environment.publish(run.principal, ops[start : start + _POINTS_PER_RECORD])


def _compute_digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _get_max_age_ms(dependency: Dependency, selected: SelectedSeries) -> int:
    lookback = int(selected.lookbacks.max(initial=0)) if dependency.uses_lookback else 0
    return dependency.max_age_ms - (-lookback // MILLISECOND)


def _mark_spans(
    run: RuleRun, plan: RulePlan, dependency: Dependency, selected: SelectedSeries, first_x: Ints, last_x: Ints
) -> None:
    """Mark the steps that read any point of `selected` from `first_x` to `last_x`."""
    if len(selected.addresses):
        # A step at or after x, rounded up, sees the point.
        first_ms, last_ms = -(-first_x // MILLISECOND), -(-last_x // MILLISECOND)
        _add_pending_steps(
            run, plan, first_ms + dependency.min_age_ms, last_ms + _get_max_age_ms(dependency, selected) - 1
        )


def _add_pending_steps(run: RuleRun, plan: RulePlan, first_ms: Ints, last_ms: Ints) -> None:
    """Merge the steps of these spans that have been due into the rule's pending ones."""
    state, every_ms = run.state, plan.every // MILLISECOND
    firsts = np.maximum(-(-first_ms // every_ms) * every_ms, state.first_step_ms)
    lasts = np.minimum(last_ms // every_ms * every_ms, state.next_step_ms - every_ms)
    if not (is_span := firsts <= lasts).any():
        return
    spans = np.vstack(
        (np.reshape(state.pending_steps, (-1, 2)).astype(np.int64), np.column_stack((firsts, lasts))[is_span])
    )
    spans = spans[spans[:, 0].argsort(kind="stable")]
    firsts, lasts = spans[:, 0], np.maximum.accumulate(spans[:, 1])
    gaps = firsts[1:] - lasts[:-1]
    # With too many spans, the shortest gaps between them are computed too.
    max_joined_gap = np.sort(gaps)[-_MAX_PENDING_SPANS] if len(gaps) >= _MAX_PENDING_SPANS else 0
    is_break = gaps > max(every_ms, max_joined_gap)
    firsts, lasts = firsts[np.append(True, is_break)], lasts[np.append(is_break, True)]
    state.pending_steps = list(zip(firsts.tolist(), lasts.tolist(), strict=True))
    if not state.last_error:
        run.due_at = min(run.due_at, state.evaluated_at or 0)


def _plan_slice(source: SeriesSource, dependencies: list[tuple[Dependency, SelectedSeries]], steps: range) -> Ints:
    """Return the first of `steps`, as many as one evaluation should take."""
    series_count = sum(len(selected.addresses) for _, selected in dependencies)
    steps = steps[: min(max(_MAX_CELLS_PER_SLICE // max(series_count, 1), 1), _MAX_STEPS_PER_SLICE)]
    reader = source.context.domain_store.reader
    while len(steps) > 1:
        first_x, last_x = convert_to_ns(np.array([steps[0], steps[-1]])).tolist()
        point_count = sum(
            reader.estimate_point_count(selected.addresses, first_x, last_x) for _, selected in dependencies
        )
        if point_count <= _MAX_POINTS_PER_SLICE:
            break
        steps = steps[: len(steps) // 2]
    return np.array(steps)


def _find_first_complete_step(source: SeriesSource, dependencies: list[tuple[Dependency, SelectedSeries]]) -> int:
    """Return the first time in milliseconds whose windows retention has not cut into."""
    horizons, first_step_ms = read_horizons(source.context.domain_store.database, source.context.domain.id), 0
    for dependency, selected in dependencies:
        # Retention may have deleted a series whole, so the Tags that have no points count too.
        addresses = np.append(selected.addresses, source.match_tags(dependency.matchers))
        if (horizon := int(horizons[get_group(addresses)].max(initial=NO_HORIZON))) != NO_HORIZON:
            first_step_ms = max(first_step_ms, -(-horizon // MILLISECOND) + _get_max_age_ms(dependency, selected))
    return first_step_ms


def _describe_outputs(plan: RulePlan, vector: Vector) -> list[TagSettings]:
    """Return the Tag of each row. An input's built-in labels are renamed, or its selectors would match the output."""
    is_generic = any(is_generic_selector(selector.matchers) for selector in syntax.list_selectors(plan.node))
    renamed = {name: f"source_{name}" for name in (BUILTIN_LABELS if is_generic else ("address",))}
    # With the default lookback, an hourly result would show for five minutes of each hour.
    max_gap, tags = plan.rule.every if plan.every > DEFAULT_LOOKBACK else None, []
    for series_labels in vector.labels.list_label_sets():
        labels = {renamed.get(name, name): value for name, value in series_labels.items() if name != METRIC_LABEL}
        labels |= plan.rule.labels
        source = format_label_set(labels | {METRIC_LABEL: plan.rule.metric or ""})
        if len(source) > limits.NAME_CHARACTERS:
            digest = _compute_digest(source.encode())
            source = source[: limits.NAME_CHARACTERS - len(digest)] + digest
        tags.append(TagSettings(source=source, metric=plan.rule.metric, labels=labels, max_gap=max_gap))
    return tags

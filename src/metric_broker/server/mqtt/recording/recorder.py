"""Turns the messages of one Domain into points. A payload with a cached template costs no Python call."""

from functools import cache, partial
from itertools import compress, repeat
from operator import is_

import numpy as np

from metric_broker.broker.owned_documents import resolve_principal
from metric_broker.ingest.resolver import SourceResolver
from metric_broker.kernels.buffers import pad_bytes
from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges
from metric_broker.model.batch import Ops, allocate_ops
from metric_broker.model.claims import Principal
from metric_broker.model.errors import BrokerError, ForbiddenError
from metric_broker.model.times import SECOND, Clock
from metric_broker.model.topics import FilterTrie
from metric_broker.server.mqtt.memo import Memo
from metric_broker.server.mqtt.recording.mapping import MAPPINGS, CompiledMapping, Mapping, MappingStats
from metric_broker.server.mqtt.recording.payloads import parse_device_time
from metric_broker.server.mqtt.recording.planner import (
    ActiveMapping,
    Planner,
    RecordingError,
    Target,
    TopicPlans,
    UnplannedMessage,
)
from metric_broker.server.mqtt.recording.plans import ARRIVAL_X, DEVICE_TIME, STEP, STEP_BYTES, Steps, expand_plans
from metric_broker.server.mqtt.state.messages import MessageBatch
from metric_broker.store.journal.sequencer import compute_server_time
from metric_broker.store.metadata.domain import Domain, ReleaseWatcher
from metric_broker.wire.mqtt.payloads import read_timestamp, split_payloads

_MAX_CACHED_BYTES = 128 * limits.MIB
_CACHED_TOPIC_BYTES = 600
_UNMAPPED = TopicPlans([])


def authorize_mapping(domain: Domain, compiled: CompiledMapping, now: int) -> tuple[Principal, Ranges, tuple[str, ...]]:
    """Return who the mapping runs as, and what is left of its Groups and topics. Raises `BrokerError` if it stops."""
    principal = resolve_principal(domain, compiled.document.owner, now)
    permissions = principal.permissions
    groups = compiled.groups & permissions.groups["P"] & permissions.groups["W"]
    filters = permissions.topics["S"].intersect_subscription(compiled.filter)
    if not groups or not filters:
        lost_claim = "S on its topics" if groups else "P or W on its Groups"
        raise ForbiddenError(f"The key that saved it (id {principal.key_id}) has lost {lost_claim}")
    return principal, groups, filters


class Recording:
    """The points of one batch of messages."""

    def __init__(
        self,
        batch: MessageBatch,
        topic_plans: list[TopicPlans],
        mappings: list[ActiveMapping],
        arrival_time: int,
        resolver: SourceResolver,
    ) -> None:
        self._payloads, self._mappings, self._resolver = batch.payloads, mappings, resolver
        self.arrival_time, ends = arrival_time, batch.rows["payload_end"].astype(np.int64)
        self._values = split_payloads(pad_bytes(batch.payloads), np.concatenate(([0], ends[:-1])), ends)
        templates = self._values.templates
        self._plans = list(map(dict.get, topic_plans, templates, strict=True))
        self.errors: list[RecordingError] = []
        self.unplanned: dict[int, UnplannedMessage] = {}
        if None in self._plans:
            for index in list(compress(range(len(templates)), map(is_, self._plans, repeat(None)))):
                self._plans[index] = b""
                if (plans := topic_plans[index]) is not _UNMAPPED:
                    payload = batch.get_payload(index)
                    self.unplanned[index] = UnplannedMessage(batch.topics[index], payload, templates[index], plans)
        self._step_counts = np.zeros(2 * len(mappings), np.int64)

    def add_plans(self, plans: list[bytes], errors: list[RecordingError]) -> None:
        for index, plan in zip(self.unplanned, plans, strict=True):
            self._plans[index] = plan
        self.unplanned, self.errors = {}, errors

    def build_points(self) -> Ops:
        plans: list[bytes] = self._plans  # type: ignore[assignment]
        steps, sizes = np.frombuffer(b"".join(plans), STEP), np.fromiter(map(len, plans), np.int64, len(plans))
        points, values, times = allocate_ops(len(steps)), self._values, self._parse_device_times(steps, sizes)
        numbers, offsets = values.numbers.view(np.int64), values.number_offsets
        return points[
            : expand_plans(steps, sizes, numbers, offsets, times, self.arrival_time, points, self._step_counts)
        ]

    def _parse_device_times(self, steps: Steps, plan_sizes: Ints) -> Ints:
        rows = (steps["kind"] == DEVICE_TIME).nonzero()[0]
        if not len(rows):
            return np.empty(0, np.int64)
        values, placeholders = self._values, steps["y"][rows]
        messages = plan_sizes.cumsum().searchsorted(rows * STEP_BYTES, "right")
        indexes = values.number_offsets[messages] + np.where(placeholders < 0, ~placeholders, placeholders)
        columns = steps["mapping"][rows], placeholders < 0, values.numbers[indexes], values.value_starts[indexes]
        # Many devices report the same second.
        parse_time, times = cache(partial(parse_device_time, arrival_time=self.arrival_time)), []
        for mapping_index, is_text, number, start in zip(*(column.tolist() for column in columns), strict=True):
            mapping, value = self._mappings[mapping_index], read_timestamp(self._payloads, start) if is_text else number
            times.append(parse_time(value, mapping.compiled.timezone) or ARRIVAL_X)
            mapping.stats.time_fallback_count += times[-1] == ARRIVAL_X
        return np.array(times, np.int64)

    def update_stats(self) -> None:
        """Call once the points are committed."""
        counts = self._step_counts.reshape(-1, 2)
        for index in set(counts.nonzero()[0].tolist()):
            stats, (point_count, skipped_count) = self._mappings[index].stats, counts[index].tolist()
            stats.point_count += point_count
            stats.skipped_text_count += skipped_count
            self._resolver.skipped_text_count += skipped_count
        for mapping, topic, error in self.errors:
            stats = mapping.stats
            stats.error_count, stats.last_error = stats.error_count + 1, f"{topic}: {error}"
            stats.last_error_at = self.arrival_time


class Recorder:
    """One batch at a time: `start` on the event loop, then `plan` in a thread if the recording has `unplanned`."""

    def __init__(self, domain: Domain, resolver: SourceResolver, clock: Clock) -> None:
        self._domain, self._resolver, self._clock = domain, resolver, clock
        self.stats: dict[tuple[str, int], MappingStats] = {}
        """By name and revision."""
        self._mappings: list[ActiveMapping] = []
        self._trie = FilterTrie[list[ActiveMapping]]()
        self._plans_by_topic = Memo(self._build_topic_plans)
        self._cached_bytes = 0
        self._release_watcher = ReleaseWatcher(domain)
        self._checked_version, self._checked_at, self._last_time = -1, 0, 0
        self._signature: list[object] = []

    def start(self, batch: MessageBatch) -> Recording | None:
        """Return None if no mapping matches any of the messages."""
        now = self._clock()
        if self._domain.version != self._checked_version or abs(now - self._checked_at) >= SECOND:
            self._refresh_mappings(now)
        if not self._mappings:
            return None
        if self._release_watcher.poll() or self._cached_bytes > _MAX_CACHED_BYTES:
            self._clear_cache()
        topic_plans = list(map(self._plans_by_topic.__getitem__, batch.topics))
        if all(map(is_, topic_plans, repeat(_UNMAPPED))):
            return None
        arrival_time = compute_server_time(now, self._last_time)
        self._last_time = arrival_time + len(topic_plans)
        return Recording(batch, topic_plans, self._mappings, arrival_time, self._resolver)

    def plan(self, recording: Recording) -> None:
        planner = Planner(self._resolver, self._domain, recording.arrival_time)
        recording.add_plans(planner.plan_messages(list(recording.unplanned.values())), planner.errors)
        self._cached_bytes += planner.cached_bytes

    def _clear_cache(self) -> None:
        self._plans_by_topic.clear()
        self._cached_bytes = 0
        for mapping in self._mappings:
            mapping.series_count = None

    def _build_topic_plans(self, topic: str) -> TopicPlans:
        self._cached_bytes += _CACHED_TOPIC_BYTES + len(topic)
        mappings = dict.fromkeys(mapping for matches in self._trie.find_matches(topic) for mapping in matches)
        targets = [Target(mapping, mapping.compiled.extract_labels(topic)) for mapping in mappings]
        return TopicPlans(targets) if targets else _UNMAPPED

    def _refresh_mappings(self, now: int) -> None:
        self._checked_version, self._checked_at = self._domain.version, now
        documents = MAPPINGS.list(self._domain)
        signature: list[object] = [(name, self._describe_owner(mapping, now)) for name, mapping in documents.items()]
        if signature == self._signature:
            return
        self._signature, self._mappings, self._trie = signature, [], FilterTrie()
        versions = [(name, document.revision) for name, document in documents.items()]
        self.stats = {version: self.stats.get(version) or MappingStats() for version in versions}
        mappings_by_filter: dict[str, list[ActiveMapping]] = {}
        for version, document in zip(versions, documents.values(), strict=True):
            try:
                compiled = CompiledMapping(document)
                principal, groups, filters = authorize_mapping(self._domain, compiled, now)
            except BrokerError:
                continue  # GET /mqtt/mappings shows the cause
            mapping = ActiveMapping(len(self._mappings), compiled, self.stats[version], principal, groups)
            self._mappings.append(mapping)
            for topic_filter in filters:
                self._trie.insert(topic_filter, mappings_by_filter.setdefault(topic_filter, []))
                mappings_by_filter[topic_filter].append(mapping)
        self._clear_cache()

    def _describe_owner(self, mapping: Mapping, now: int) -> object:
        """Return a value that changes whenever the mapping or the result of `authorize_mapping` does."""
        key = self._domain.keys.get(mapping.owner.key_id)
        return mapping.revision, key and (key.admin, key.claims, key.expires_at is not None and key.expires_at <= now)

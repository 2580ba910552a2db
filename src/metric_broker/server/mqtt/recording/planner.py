"""Finds the points of messages whose template is not cached. It may block on the database, so it runs in a thread."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from metric_broker.ingest.resolver import UNRESOLVED, SourceResolver
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges, get_group
from metric_broker.model.claims import Principal
from metric_broker.model.dtypes import parse_dtype
from metric_broker.model.errors import BadRequestError, BrokerError, LimitError, quote_value
from metric_broker.model.text_states import TEXT_STATE_DTYPE, get_text_error
from metric_broker.server.mqtt.recording import plans
from metric_broker.server.mqtt.recording.mapping import CompiledMapping, MappingStats
from metric_broker.server.mqtt.recording.payloads import (
    Leaf,
    convert_leaf,
    decode_payload,
    iterate_leaves,
    parse_device_time,
)
from metric_broker.store.metadata.documents import TagSettings, validate_tag
from metric_broker.store.metadata.domain import Domain
from metric_broker.wire.mqtt.payloads import NUMBER_PLACEHOLDER, has_placeholders, replace_placeholders

_MAX_TEMPLATES_PER_TOPIC = 8
_CACHED_SERIES_BYTES = 300
_DTYPES = {float: parse_dtype("cts_f64"), bool: parse_dtype("cts_d8"), str: parse_dtype(TEXT_STATE_DTYPE)}

type _FieldKey = tuple[str, type | str]
"""The path, and `float`, `bool` or the text itself."""


@dataclass(slots=True, eq=False)
class ActiveMapping:
    index: int
    compiled: CompiledMapping
    stats: MappingStats
    principal: Principal
    groups: Ranges
    """Those of the mapping on which its key still has P and W."""
    series_count: int | None = None


@dataclass(slots=True, eq=False)
class Target:
    """One mapping on one topic."""

    mapping: ActiveMapping
    labels: dict[str, str]
    resolved: dict[_FieldKey, tuple[int, int]] = field(default_factory=dict)
    """The address of each field, and for a text its state code."""


class TopicPlans(dict[bytes, bytes]):
    """For one topic, the plan of each template."""

    __slots__ = ("targets",)

    def __init__(self, targets: list[Target]) -> None:
        self.targets = targets


class UnplannedMessage(NamedTuple):
    topic: str
    payload: bytes
    template: bytes
    plans: TopicPlans


class RecordingError(NamedTuple):
    mapping: ActiveMapping
    topic: str
    error: BrokerError


@dataclass(slots=True)
class _ParsedMessage:
    message: UnplannedMessage
    has_numbered_leaves: bool = False
    """Whether the template was parsed, so that each integer stands for a placeholder."""
    is_cacheable: bool = False
    readings: list[tuple[Target, _FieldKey, Leaf, int]] = field(default_factory=list)
    """Each with its value, which is a placeholder if it is an int, and its x."""
    time_placeholders: dict[Target, int] = field(default_factory=dict)
    skip_steps: list[bytes] = field(default_factory=list)


class Planner:
    """Serves one batch."""

    def __init__(self, resolver: SourceResolver, domain: Domain, arrival_time: int) -> None:
        self._resolver, self._domain, self._arrival_time = resolver, domain, arrival_time
        self._missing = defaultdict[tuple[ActiveMapping, type], dict[tuple[Target, _FieldKey], None]](dict)
        self._failures: dict[tuple[Target, _FieldKey], BrokerError] = {}
        self.errors: list[RecordingError] = []
        self.cached_bytes = 0

    def plan_messages(self, messages: list[UnplannedMessage]) -> list[bytes]:
        """Return the plan of each message. Raises `BrokerError` only if the database fails."""
        parsed_messages = [self._parse_message(message) for message in messages]
        for (mapping, kind), fields in self._missing.items():
            self._resolve_fields(mapping, kind, list(fields))
        return [self._build_plan(parsed) for parsed in parsed_messages]

    def _parse_message(self, message: UnplannedMessage) -> _ParsedMessage:
        parsed, template, targets = _ParsedMessage(message), message.template, message.plans.targets
        if template and len(message.plans) < _MAX_TEMPLATES_PER_TOPIC:
            parsed.has_numbered_leaves = template.lstrip().startswith(b"{") or template.strip() == NUMBER_PLACEHOLDER
            parsed.is_cacheable = parsed.has_numbered_leaves or not has_placeholders(template)
        try:
            try:
                value = decode_payload(
                    replace_placeholders(template) if parsed.has_numbered_leaves else message.payload
                )
            except BadRequestError:
                # A key may be a timestamp, and an error's offset must refer to the payload.
                parsed.has_numbered_leaves = parsed.is_cacheable = False
                value = decode_payload(message.payload)
        except BadRequestError as error:
            self.errors += [RecordingError(target.mapping, message.topic, error) for target in targets]
            return parsed
        for target in targets:
            try:
                self._read_fields(parsed, target, value)
            except BrokerError as error:
                parsed.is_cacheable = False
                self.errors.append(RecordingError(target.mapping, message.topic, error))
        return parsed

    def _read_fields(self, parsed: _ParsedMessage, target: Target, value: object) -> None:
        mapping, time_leaf, fields = target.mapping, None, list[tuple[_FieldKey, Leaf]]()
        compiled, time_field = mapping.compiled, mapping.compiled.document.time_field
        for path, leaf in iterate_leaves(value):
            if path == time_field:
                time_leaf = leaf
            if not compiled.matches_field(path):
                continue
            if len(fields) == limits.MQTT_FIELDS_PER_MESSAGE:
                raise LimitError(f"Too many fields: mqtt_fields_per_message={limits.MQTT_FIELDS_PER_MESSAGE}")
            if parsed.has_numbered_leaves and type(leaf) is int:
                if leaf >= 0:
                    fields.append(((path, float), leaf))
                else:
                    self._skip_text(parsed, mapping, path, "a text is a timestamp")
            elif (converted := convert_leaf(leaf)) is not None:
                # A number in quotes is part of the template, which therefore won't repeat.
                parsed.is_cacheable &= not isinstance(converted, float)
                fields.append(((path, converted if isinstance(converted, str) else type(converted)), converted))
        x = self._read_time(parsed, target, time_leaf) if time_field and fields else plans.ARRIVAL_X
        for key, field_value in fields:
            if key not in target.resolved:
                if isinstance(field_value, str) and (reason := get_text_error(field_value)):
                    parsed.is_cacheable = False  # such a text is unlikely to repeat
                    self._skip_text(parsed, mapping, key[0], reason)
                    continue
                self._missing[mapping, key[1] if isinstance(key[1], type) else str][target, key] = None
            parsed.readings.append((target, key, field_value, x))

    def _read_time(self, parsed: _ParsedMessage, target: Target, leaf: Leaf | None) -> int:
        if parsed.has_numbered_leaves and type(leaf) is int:
            parsed.time_placeholders[target] = leaf
            return plans.DEVICE_X
        parsed.is_cacheable = False
        time = parse_device_time(leaf, target.mapping.compiled.timezone, self._arrival_time)
        target.mapping.stats.time_fallback_count += time is None
        return time or plans.ARRIVAL_X

    def _skip_text(self, parsed: _ParsedMessage, mapping: ActiveMapping, path: str, reason: str) -> None:
        parsed.skip_steps.append(plans.pack_step(plans.SKIPPED_TEXT, mapping.index, 0, 0, 0, 0))
        # One log line for the field, not one for each of a fleet's devices.
        field_source = mapping.compiled.build_tag({}, path).source or ""
        self._resolver.log_skipped_text(self._domain.name, field_source[: limits.NAME_CHARACTERS], reason)

    def _resolve_fields(self, mapping: ActiveMapping, kind: type, fields: list[tuple[Target, _FieldKey]]) -> None:
        tags: dict[tuple[Target, _FieldKey], TagSettings] = {}
        for target, key in fields:
            tag = mapping.compiled.build_tag(target.labels, key[0])
            try:
                validate_tag(tag)
                if "\0" in key[0]:
                    raise BadRequestError(f"The field {quote_value(key[0])} must not contain U+0000")
                tags[target, key] = tag
            except BadRequestError as error:
                self._failures[target, key] = error
        dtype, sources, resolver = _DTYPES[kind], list(tags.values()), self._resolver
        if mapping.series_count is None:
            mapping.series_count = _count_series(self._domain, mapping)
        known = resolver.find(self._domain, mapping.groups, dtype, [tag.source or "" for tag in sources])
        max_new_tags = max(limits.MQTT_SERIES_PER_MAPPING - mapping.series_count, 0)
        addresses = resolver.resolve(mapping.principal, mapping.groups, dtype, sources, max_new_tags)
        mapping.series_count += len(np.unique(addresses[(known == UNRESOLVED) & (addresses != UNRESOLVED)]))
        if mapping.series_count >= limits.MQTT_SERIES_PER_MAPPING:
            no_tag = LimitError(f"Series limit reached: mqtt_series_per_mapping={limits.MQTT_SERIES_PER_MAPPING}")
        else:
            no_tag = LimitError(f"No {dtype.name} Tag is left in groups (a Group has 256): give a wider range")
        codes = [0] * len(tags)
        if kind is str:
            codes = resolver.encode_texts(mapping.principal, addresses, [str(key[1]) for _, key in tags]).tolist()
        for (target, key), address, code in zip(tags, addresses.tolist(), codes, strict=True):
            if address == UNRESOLVED:
                self._failures[target, key] = no_tag
            elif code != UNRESOLVED:
                target.resolved[key] = address, code
                self.cached_bytes += _CACHED_SERIES_BYTES + len(key[0])

    def _build_plan(self, parsed: _ParsedMessage) -> bytes:
        steps, errors = [], dict[ActiveMapping, BrokerError]()
        for target, key, value, x in parsed.readings:
            mapping = target.mapping
            if target in parsed.time_placeholders:
                placeholder = parsed.time_placeholders.pop(target)
                steps.append(plans.pack_step(plans.DEVICE_TIME, mapping.index, 0, 0, placeholder, 0))
            if key not in target.resolved:
                if error := self._failures.get((target, key)):
                    errors.setdefault(mapping, error)
                else:
                    parsed.is_cacheable = False
                    self._skip_text(parsed, mapping, key[0], f"its Tag has {limits.TEXT_STATES_PER_TAG} texts already")
                continue
            address, state_code = target.resolved[key]
            kind = plans.NUMBER_POINT if type(value) is int else plans.CONSTANT_POINT
            pack = plans.pack_float_step if isinstance(value, float) else plans.pack_step
            y = state_code if isinstance(value, str) else value
            steps.append(pack(kind, mapping.index, mapping.principal.key_id, address, y, x))
        message, plan = parsed.message, b"".join(steps + parsed.skip_steps)
        self.errors += [RecordingError(mapping, message.topic, error) for mapping, error in errors.items()]
        is_new = message.template not in message.plans and len(message.plans) < _MAX_TEMPLATES_PER_TOPIC
        if parsed.is_cacheable and not errors and is_new:
            message.plans[message.template] = plan
            self.cached_bytes += len(message.template) + len(plan) + _CACHED_SERIES_BYTES
        return plan


def _count_series(domain: Domain, mapping: ActiveMapping) -> int:
    """Return the number of Tags in the mapping's Groups whose metric it could have named."""
    prefix, tags = mapping.compiled.document.metric, domain.tags
    codes = tags.strings.filter_by_prefix(tags.list_label_values("__name__"), f"{prefix}_".encode())
    own_metrics = [prefix, *tags.strings.decode(codes)]
    return int(mapping.groups.mask(get_group(tags.find_by_field("metric", own_metrics))).sum())

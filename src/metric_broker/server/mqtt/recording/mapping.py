"""A mapping as it is stored, and in the form that matches messages."""

import fnmatch
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from metric_broker.broker.owned_documents import OwnedCollection, OwnedDocument
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges
from metric_broker.model.claims import Permissions
from metric_broker.model.errors import BadRequestError, ForbiddenError, LimitError, quote_value
from metric_broker.model.topics import validate_filter
from metric_broker.store.metadata.documents import DocumentKind, TagSettings
from metric_broker.store.metadata.patterns import compile_regex

_TOPIC_LABEL = "topic"
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_GLOB_TOKEN = re.compile(r"\[!?+\]?+[^\]]*+\]|[^*\[]+|.", re.DOTALL)


class Mapping(OwnedDocument, frozen=True, kw_only=True):
    topic: str
    groups: list[Any]
    metric: str
    fields: list[str] | None = None
    time_field: str | None = None
    timezone: str = "UTC"


MAPPINGS = OwnedCollection(DocumentKind("mapping", Mapping), limits.MQTT_MAPPINGS)


@dataclass(slots=True)
class MappingStats:
    """Since this process started, or the mapping was last saved."""

    point_count: int = 0
    error_count: int = 0
    time_fallback_count: int = 0
    skipped_text_count: int = 0
    last_error: str | None = None
    last_error_at: int | None = None


def _translate_glob(pattern: str) -> str:
    """Translate token by token, as `fnmatch` would otherwise write atomic groups, which RE2 lacks."""
    return "".join(fnmatch.translate(token).removesuffix(r"\z") for token in _GLOB_TOKEN.findall(pattern))


class CompiledMapping:
    def __init__(self, mapping: Mapping) -> None:
        """Raises `BadRequestError` or `LimitError` if `mapping` is invalid."""
        self.document = mapping
        self.groups = Ranges.from_json(mapping.groups, "groups")
        levels = mapping.topic.split("/")
        matches = [_PLACEHOLDER.fullmatch(level) for level in levels]
        self._label_names = {index: match[1] for index, match in enumerate(matches) if match}
        self._has_topic_label = "+" in levels or "#" in levels
        self.filter = "/".join("+" if match else level for level, match in zip(levels, matches, strict=True))
        try:
            self.timezone = ZoneInfo(mapping.timezone)
        except ZoneInfoNotFoundError, ValueError, OSError:
            message = f"timezone ({quote_value(mapping.timezone)}) must be an IANA name, such as Europe/Berlin"
            raise BadRequestError(message) from None
        self._validate()

    def _validate(self) -> None:
        validate_filter(self.filter, "topic")
        topic = quote_value(self.document.topic)
        if "{" in self.filter or "}" in self.filter:
            raise BadRequestError(f"topic ({topic}): {{name}} must be a whole level")
        if self.filter.startswith("$share/"):
            raise BadRequestError(f"topic ({topic}) must not start with $share/: each message is recorded once anyway")
        names = [*self._label_names.values(), "__name__", *([_TOPIC_LABEL] if self._has_topic_label else [])]
        if len(set(names)) < len(names):
            raise BadRequestError(
                f"topic ({topic}) must use each {{name}} once, and neither {{__name__}} nor, with + or #, {{topic}}"
            )
        if not self.groups:
            raise BadRequestError("groups must hold at least one Group")

    @cached_property
    def _field_pattern(self) -> Any:
        """Compiled on first use, which is never on the event loop.

        It is RE2, because `re` takes milliseconds to compile each wide character class.
        """
        return compile_regex("|".join(map(_translate_glob, self.document.fields or ["*"])))

    def validate_fields(self) -> None:
        """Raise `BadRequestError` or `LimitError` if the patterns do not compile. It may take milliseconds."""
        try:
            self.matches_field("")
        except (BadRequestError, LimitError) as error:
            raise type(error)(f"fields: {error}") from None

    def require_claims(self, permissions: Permissions) -> None:
        permissions.require("P", self.groups)
        permissions.require("W", self.groups)
        if not permissions.topics["S"].covers_filter(self.filter):
            raise ForbiddenError(f"Missing S claim on topics {quote_value(self.filter)}")

    def extract_labels(self, topic: str) -> dict[str, str]:
        levels = topic.split("/")
        labels = {name: levels[index] for index, name in self._label_names.items() if levels[index]}
        return dict(sorted((labels | {_TOPIC_LABEL: topic} if self._has_topic_label else labels).items()))

    def matches_field(self, path: str) -> bool:
        if path == self.document.time_field:
            return False
        return not self.document.fields or bool(self._field_pattern.fullmatch(path.encode(errors="surrogatepass")))

    def build_tag(self, labels: dict[str, str], path: str) -> TagSettings:
        """The source is the series' selector, so a mapping that is saved again or renamed continues its series."""
        metric = f"{self.document.metric}_{path}" if path else self.document.metric
        pairs = ",".join(f"{name}={msgspec.json.encode(value).decode()}" for name, value in labels.items())
        return TagSettings(source=f"{metric}{{{pairs}}}" if pairs else metric, metric=metric, labels=labels)

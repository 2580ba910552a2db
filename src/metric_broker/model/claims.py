"""What a credential may do, as flags on ranges of Groups and on MQTT topics."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from metric_broker.model.addresses import FULL_RANGE, Ranges
from metric_broker.model.errors import BadRequestError, ForbiddenError, quote_value
from metric_broker.model.topics import TopicSet, validate_filter

FLAGS = "PSW"
TOPIC_FLAGS = "PS"
SANDBOX_DOMAIN = "playground"


@dataclass(frozen=True, slots=True)
class Claim:
    groups: Ranges
    flags: str = ""
    audit_flags: str = ""
    topics: tuple[str, ...] = ()
    """MQTT filters, on which only P and S have a meaning."""

    @classmethod
    def from_json(cls, claim: Mapping[str, Any]) -> Self:
        for field in ("flags", "audit_flags"):
            if not set(flags := claim.get(field, "")) <= set(FLAGS):
                raise BadRequestError(f"claims.{field} ({quote_value(flags)}) may hold only the letters P, S and W")
        topics = tuple(claim.get("topics") or ())
        for topic_filter in topics:
            validate_filter(topic_filter, "claims.topics")
        if not topics and not claim.get("groups"):
            raise BadRequestError("claims: each claim needs groups, topics or both")
        groups = Ranges.from_json(claim["groups"], "claims.groups") if claim.get("groups") else Ranges(())
        return cls(groups, claim.get("flags", ""), claim.get("audit_flags", ""), topics)

    def to_json(self) -> dict[str, Any]:
        claim = {"groups": self.groups.to_json(), "flags": self.flags, "audit_flags": self.audit_flags}
        return claim | {"topics": list(self.topics)} if self.topics else claim


ALL_CLAIMS = (Claim(FULL_RANGE, FLAGS, FLAGS, ("#",)),)


class Permissions:
    """The union of claims: for each flag, the Groups and the topics on which it is held."""

    def __init__(self, claims: Iterable[Claim]) -> None:
        self.claims = claims = tuple(claims)
        self.groups = {flag: _merge_ranges(c.groups for c in claims if flag in c.flags) for flag in FLAGS}
        self.audit_groups = {flag: _merge_ranges(c.groups for c in claims if flag in c.audit_flags) for flag in FLAGS}
        self.topics = {
            flag: TopicSet(topic for claim in claims if flag in claim.flags for topic in claim.topics)
            for flag in TOPIC_FLAGS
        }

    @classmethod
    def from_json(cls, claims: Iterable[Mapping[str, Any]]) -> Self:
        return cls(map(Claim.from_json, claims))

    def require(self, flag: str, groups: int | Ranges) -> None:
        if isinstance(groups, int) and groups in self.groups[flag]:
            return
        required = Ranges(((groups, groups),)) if isinstance(groups, int) else groups
        if missing := required - self.groups[flag]:
            raise ForbiddenError(describe_missing_claim(flag, missing.spans[0][0]))

    def covers(self, other: Permissions) -> bool:
        return all(self.topics[flag].covers(other.topics[flag]) for flag in TOPIC_FLAGS) and not any(
            other.groups[flag] - self.groups[flag] or other.audit_groups[flag] - self.audit_groups[flag]
            for flag in FLAGS
        )

    def restrict_to(self, outer: Permissions) -> Permissions:
        """Return the part of these permissions that `outer` covers."""
        if outer.covers(self):
            return self
        claims = [Claim(self.groups[flag] & outer.groups[flag], flags=flag) for flag in FLAGS]
        claims += [Claim(self.audit_groups[flag] & outer.audit_groups[flag], audit_flags=flag) for flag in FLAGS]
        for flag in TOPIC_FLAGS:
            claims.append(Claim(Ranges(()), flag, topics=(self.topics[flag] & outer.topics[flag]).filters))
        return Permissions(claim for claim in claims if claim.groups or claim.topics)

    @cached_property
    def packed_edges(self) -> bytes:
        """For the kernel that validates ops: the lengths of `Ranges.list_edges` of P and of S, then both, as i64."""
        publish, subscribe = self.groups["P"].list_edges(), self.groups["S"].list_edges()
        return array("q", [len(publish), len(subscribe), *publish, *subscribe]).tobytes()


def _merge_ranges(ranges: Iterable[Ranges]) -> Ranges:
    return Ranges.from_spans(span for part in ranges for span in part.spans)


def describe_missing_claim(flag: str, group: int) -> str:
    return f"Missing {flag} claim on Group {group:04X}"


@dataclass(frozen=True, slots=True, eq=False)
class Principal:
    """An authenticated credential, with the permissions that it had at that moment."""

    domain: str
    key_id: int
    name: str
    admin: bool
    is_token: bool
    permissions: Permissions

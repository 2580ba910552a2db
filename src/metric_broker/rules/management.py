"""Creates and changes rules."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from metric_broker.broker.broker import Broker
from metric_broker.model import limits
from metric_broker.model.claims import Principal
from metric_broker.model.errors import BadRequestError, ConflictError, ForbiddenError, LimitError, quote_value
from metric_broker.model.times import parse_time
from metric_broker.rules.channels import CHANNELS
from metric_broker.rules.definitions import RULES, Rule, RulePlan, build_plan, list_foreign_fields
from metric_broker.rules.dependencies import reads_own_output
from metric_broker.rules.views import resolve_scope
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.metadata.domain import Domain

type Precondition = Callable[[Rule | None], None]
"""Gets the stored rule in the transaction, and raises to abort the change."""

_save_locks: WeakKeyDictionary[DomainStore, asyncio.Lock] = WeakKeyDictionary()
"""Validation may take seconds, so each Domain gets at most one of the shared threads for it."""


async def put_rule(
    broker: Broker,
    principal: Principal,
    name: str,
    changes: dict[str, Any],
    precondition: Precondition = lambda _: None,
) -> Rule:
    """Set the attributes in `changes`, reset those that are None, and keep the others.

    A change of `muted_until` alone keeps the claims that the rule runs with. Any other gives it those of `principal`.
    """
    await RULES.authorize_change(broker, principal, name)
    domain_store = broker.store.get_domain_store(principal.domain)
    async with _save_locks.setdefault(domain_store, asyncio.Lock()):
        return await _save_rule(broker, domain_store, principal, name, changes, precondition)


async def _save_rule(
    broker: Broker,
    domain_store: DomainStore,
    principal: Principal,
    name: str,
    changes: dict[str, Any],
    precondition: Precondition,
) -> Rule:
    rules = RULES.list(domain_store.domain)
    old = rules.get(name)
    # An admin may have saved it since with wider claims, and then not even the key that made it may read its fields.
    is_hidden = bool(
        old and resolve_scope(domain_store.domain, old, broker.store.clock())[0] - principal.permissions.groups["S"]
    )
    if is_hidden and "expr" not in changes:
        raise ForbiddenError(
            f"The rule {quote_value(name)} reads Groups on which this credential lacks S: "
            "replace it with a complete rule, or delete it"
        )
    if old and changes.keys() == {"muted_until"}:
        if changes["muted_until"] is not None:
            parse_time(changes["muted_until"], "muted_until")

        def mute_rule(stored: Rule) -> Rule:
            precondition(stored)
            return replace(stored, **changes)

        return await RULES.update(broker, principal, name, mute_rule)
    rule = old if old and not is_hidden else Rule()
    if (kind := changes.get("kind") or rule.kind) != rule.kind:
        rule = replace(rule, **dict.fromkeys(list_foreign_fields(kind)))
    rule = replace(
        rule, **{field: getattr(Rule(), field) if value is None else value for field, value in changes.items()}
    )
    rule = replace(rule, saved_at=broker.store.clock(), saved_position=tuple(domain_store.journal.end))
    plan = await asyncio.to_thread(build_plan, rule)
    rule = replace(rule, is_checked_per_point=plan.threshold is not None and not plan.for_duration)

    if rule.kind == "record":
        # Outside the transaction, whose write lock delays the commits of every Domain.
        async with RULES.log_errors_to_audit(broker, principal, name):
            await asyncio.to_thread(_check_recording, principal, name, plan, rules)

    def check_rule(domain: Domain, stored: Rule | None) -> None:
        precondition(stored)
        if (stored and stored.revision) != (old and old.revision):
            raise ConflictError(f"The rule {quote_value(name)} was changed by another request: send this one again")
        if rule.kind == "record" and not _list_recording_revisions(RULES.list(domain)) <= _list_recording_revisions(
            rules
        ):
            raise ConflictError("A recording rule was changed by another request: send this one again")
        _check_channels(domain, rule)

    return await RULES.save(broker, principal, name, rule, check_rule)


def _list_recording_revisions(rules: Mapping[str, Rule]) -> set[int]:
    return {rule.revision for rule in rules.values() if rule.kind == "record"}


def _check_recording(principal: Principal, name: str, plan: RulePlan, rules: Mapping[str, Rule]) -> None:
    rule = plan.rule
    for flag in "PW":
        principal.permissions.require(flag, plan.output_groups)
    if (step_count := (rule.saved_at - plan.start) // plan.every) > limits.RULE_BACKFILL_STEPS:
        raise LimitError(
            f"from ({rule.from_}) lies {step_count:,} steps back; the limit is {limits.RULE_BACKFILL_STEPS:,}"
        )
    if reads_own_output(name, rule, principal.permissions.groups["S"], rules):
        raise BadRequestError(
            f"The rule feeds itself: expr can select its own output, metric {quote_value(rule.metric)}, "
            "directly or through another recording rule. Select another metric, or match a group outside of groups"
        )


def _check_channels(domain: Domain, rule: Rule) -> None:
    channels = domain.get_documents(CHANNELS)
    for name in rule.notify:
        if name not in channels:
            raise BadRequestError(
                f"notify names the unknown channel {quote_value(name)}; the Domain has "
                f"{', '.join(map(quote_value, channels)) or 'none'}. Add one with `metric-broker channel add`"
            )

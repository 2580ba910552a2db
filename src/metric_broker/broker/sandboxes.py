"""The Playground's sandboxes: Groups of a reserved Domain, each assigned to one visitor for a day.

A sandbox is an expiring key whose id is its Group, so it survives a restart and every node knows it. That key has no
secret: the visitor gets one token, and a token cannot create others.
"""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metric_broker.broker.auth.authenticator import MAX_CLOCK_SKEW
from metric_broker.broker.broker import Broker
from metric_broker.model import limits
from metric_broker.model.addresses import MAX_GROUP, Ranges, get_group
from metric_broker.model.batch import Ops
from metric_broker.model.claims import ALL_CLAIMS, SANDBOX_DOMAIN, Claim, Permissions, Principal
from metric_broker.model.errors import ConflictError, LimitError, UnavailableError
from metric_broker.model.op_errors import OpError
from metric_broker.model.ops import OpType
from metric_broker.model.times import SECOND, format_time
from metric_broker.query.axis import Bounds
from metric_broker.store.credentials import delete_key_tokens, has_keys
from metric_broker.store.database.interface import Database
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.journal import record
from metric_broker.store.journal.journal import Journal, JournalPosition
from metric_broker.store.metadata.documents import Key, Retention

_GROUPS = range(1, limits.SANDBOXES + 1)
_SYSTEM_PRINCIPAL = Principal(SANDBOX_DOMAIN, 0, "system", False, False, Permissions(ALL_CLAIMS))
# By then every node has closed the last visitor's connections, which would otherwise receive the next visitor's points.
_WIPE_DELAY = 10 * SECOND


class Sandbox(NamedTuple):
    group: int
    expires_at: int
    remaining_points: int


@dataclass(slots=True)
class _Quota:
    """What one sandbox may still use on this node. Subscriptions end with the process, so a restart resets theirs."""

    opened_at: int
    point_count: int = limits.SANDBOX_POINTS
    subscription_count: int = limits.SANDBOX_SUBSCRIPTIONS


class SandboxManager:
    def __init__(self, broker: Broker) -> None:
        """Call before anything is published. It reads the Domain's journal."""
        self._broker, self._registry, self._clock = broker, broker.store.registry, broker.store.clock
        self._quotas: dict[int, _Quota] = {}
        if self.find_domains():
            used_counts = _count_points_since_purge(broker.store.get_domain_store(SANDBOX_DOMAIN).journal)
            for group, key in self.get_active_keys().items():
                # If the journal no longer reaches back to a sandbox's opening, its quota counts as used up.
                remaining = limits.SANDBOX_POINTS - used_counts.get(group, limits.SANDBOX_POINTS)
                self._quotas[group] = _Quota(key.created_at, max(remaining, 0))
        broker.admission_checks[SANDBOX_DOMAIN] = self._enforce_quotas
        broker.workers.add(self)

    def get_active_keys(self) -> dict[int, Key]:
        """Return, by Group, the keys of the sandboxes that have not been wiped yet."""
        domain = self._registry.domains.get(SANDBOX_DOMAIN)
        return dict(domain.keys) if domain else {}

    def describe(self, group: int) -> Sandbox:
        return Sandbox(group, _get_expiry(self.get_active_keys()[group]), self._get_quota(group).point_count)

    # Opening

    async def open(self, requested_group: int | None) -> tuple[Sandbox, str]:
        """Return an empty sandbox, in `requested_group` if that is free, and its token."""
        if error := self._broker.get_health_error():
            raise UnavailableError(error)
        await asyncio.to_thread(self._create_domain)
        await self._broker.sync_domain(SANDBOX_DOMAIN)
        group = await asyncio.to_thread(self._reserve_group, requested_group)
        # No replay crosses a purge, and after a restart the sandbox's points are counted from this one.
        await self._purge_group(group)
        owner = Principal(SANDBOX_DOMAIN, group, "sandbox", False, False, Permissions([_build_claim(group)]))
        token, _ = await asyncio.to_thread(self._broker.credentials.create_token, owner, limits.SANDBOX_SECONDS, None)
        return self.describe(group), token

    def _reserve_group(self, requested_group: int | None) -> int:
        with self._registry.edit_domain(SANDBOX_DOMAIN) as edit:
            free_groups = [group for group in _GROUPS if group not in edit.domain.keys]
            if not free_groups:
                free_at = min(map(_get_expiry, edit.domain.keys.values())) + _WIPE_DELAY
                raise LimitError(
                    f"All {limits.SANDBOXES} sandboxes are in use. "
                    f"The next is free at {format_time(free_at - free_at % SECOND)}"
                )
            group, now = requested_group if requested_group in free_groups else free_groups[0], self._clock()
            random_hash, expires_at = secrets.token_hex(32), now + limits.SANDBOX_SECONDS * SECOND
            edit.put(group, Key(random_hash, "sandbox", False, [_build_claim(group).to_json()], now, expires_at))
        return group

    def _create_domain(self) -> None:
        if SANDBOX_DOMAIN not in self._registry.domains:
            with suppress(ConflictError), self._registry.edit_domain(SANDBOX_DOMAIN, create=True) as edit:
                # The sweep then deletes the audit entries of acked points, but never an open sandbox's points.
                edit.put("", Retention(retention_days=1))

    async def _purge_group(self, group: int) -> None:
        await self._broker.deletion.purge(_SYSTEM_PRINCIPAL, group, None, Bounds())

    # Quotas

    def _enforce_quotas(self, ops: Ops) -> bool:
        """Every valid pub counts, whether it adds a point or replaces one: both take space in the journal."""
        is_valid = ops["error"] == 0
        is_pub, is_sub = ops["op_type"] == OpType.PUB, np.isin(ops["op_type"], (OpType.SUB, OpType.SUB_GROUP))
        for group in np.unique(ops["key"][is_valid]).tolist():
            quota, is_in_sandbox = self._get_quota(group), is_valid & (ops["key"] == group)
            quota.point_count -= _admit_messages(ops, is_in_sandbox & is_pub, quota.point_count)
            quota.subscription_count -= _admit_messages(ops, is_in_sandbox & is_sub, quota.subscription_count)
        return bool((ops["error"] == OpError.QUOTA).any())

    def _get_quota(self, group: int) -> _Quota:
        key = self.get_active_keys().get(group)
        if key is None or self._clock() >= _get_expiry(key):
            return _Quota(0, 0, 0)
        if group not in self._quotas or self._quotas[group].opened_at != key.created_at:
            self._quotas[group] = _Quota(key.created_at)
        return self._quotas[group]

    # Wiping, as a `DomainWorker`

    def find_domains(self) -> list[str]:
        return [SANDBOX_DOMAIN] if has_keys(self._registry.database, SANDBOX_DOMAIN) else []

    async def run(self, _domain_store: DomainStore, _fenced_database: Database) -> None:
        """Wipe the expired sandboxes."""
        if any(map(self._is_wipe_due, self.get_active_keys())):
            # A node that was frozen may not know that the Group has been assigned again.
            await asyncio.to_thread(self._registry.load_domain, SANDBOX_DOMAIN)
        for group in self.get_active_keys():
            if self._is_wipe_due(group):
                await self._purge_group(group)
                await asyncio.to_thread(self._release_group, group)

    def _is_wipe_due(self, group: int) -> bool:
        key, now = self.get_active_keys().get(group), self._clock()
        return key is not None and not key.created_at - MAX_CLOCK_SKEW <= now < _get_expiry(key) + _WIPE_DELAY

    def _release_group(self, group: int) -> None:
        with self._registry.edit_domain(SANDBOX_DOMAIN) as edit:
            if self._is_wipe_due(group):  # unless another node has released it
                edit.delete(group, Key)
                delete_key_tokens(edit.transaction, edit.domain.id, group)


def _build_claim(group: int) -> Claim:
    return Claim(Ranges(((group, group),)), "PS")


def _get_expiry(key: Key) -> int:
    return key.expires_at or 0


def _admit_messages(ops: Ops, is_selected: NDArray[np.bool_], capacity: int) -> int:
    """Admit the selected ops of as many complete messages as fit, as a REST call is all or none. Return their count."""
    rows = np.flatnonzero(is_selected)
    messages = ops["message"][rows]
    admitted_count = len(rows) if len(rows) <= capacity else int(messages.searchsorted(messages[capacity]))
    ops["error"][rows[admitted_count:]] = OpError.QUOTA
    return admitted_count


def _count_points_since_purge(journal: Journal) -> dict[int, int]:
    """Return, for each Group with a purge in the journal, how many points were published after its last purge."""
    purge_seqs = {group: seq for seq, group in journal.list_purges_after(0) if group is not None}
    start_seqs, counts = np.zeros((2, MAX_GROUP + 1), np.int64)
    start_seqs[list(purge_seqs)] = list(purge_seqs.values())
    for entries in journal.read_batches(JournalPosition(0, 0), journal.end):
        points = record.read_points([entry.data for entry in entries if entry.is_intact]).points
        groups = get_group(points["address"])
        np.add.at(counts, groups[points["seq"] > start_seqs[groups]], 1)
    return {group: int(counts[group]) for group in purge_seqs}

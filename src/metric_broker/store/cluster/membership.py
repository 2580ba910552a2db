"""This node's row in `nodes`, and the maintenance leases that it holds, one for each Domain.

A lease is valid while its node's heartbeat is recent by the database's clock, so the nodes' clocks do not matter. The
row also lists the Domains that the node has loaded, which decides whom a commit notifies.
"""

import secrets
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from metric_broker.model.errors import BrokerError
from metric_broker.store.database.postgres import PooledDatabase
from metric_broker.store.database.postgres_url import APPLICATION_NAME

LEASE_SECONDS = 5
IS_LIVE = f"renewed_at > clock_timestamp() - interval '{LEASE_SECONDS} s'"
_ADOPTIONS_PER_CALL = 4
"""Small, so that the Domains of a failed node spread over all others."""
_MIN_HOLD_SECONDS = 60
"""A lease is not transferred sooner after it was acquired, because each transfer restarts rules and forwards."""
_REBALANCE_INTERVAL_SECONDS = 10

# Each of these statements commits by itself, so that a node cannot freeze while it holds a lock.
_HEARTBEAT = """
INSERT INTO nodes VALUES (?, clock_timestamp(), CAST(? AS BIGINT[]))
ON CONFLICT (id) DO UPDATE SET renewed_at = excluded.renewed_at, loaded_domains = excluded.loaded_domains"""
_CREATE_LEASES = "INSERT INTO leases SELECT unnest(CAST(? AS BIGINT[])), NULL, 0 ON CONFLICT DO NOTHING"
# A locked row has a holder that is alive or about to be terminated, so it is skipped.
_ACQUIRE_LEASES = f"""
UPDATE leases SET node = ?, epoch = epoch + 1 WHERE domain IN (
    SELECT domain FROM leases WHERE domain = ANY(CAST(? AS BIGINT[]))
    AND NOT EXISTS (SELECT FROM nodes WHERE id = node AND {IS_LIVE}) FOR UPDATE SKIP LOCKED
)"""
_RELEASE_LEASES = """
UPDATE leases SET node = NULL WHERE domain IN (
    SELECT domain FROM leases WHERE node = ? AND domain = ANY(CAST(? AS BIGINT[])) FOR UPDATE SKIP LOCKED
)"""
_LIST_LEASES = f"""
SELECT domain, epoch, domain IN (SELECT unnest(loaded_domains) FROM nodes WHERE id <> ? AND {IS_LIVE})
FROM leases WHERE node = ?"""
# The target has at least two leases fewer, so each transfer reduces the imbalance and none is reversed.
_TRANSFER_LEASE = f"""
WITH lease_counts AS (SELECT node, count(*) AS lease_count FROM leases GROUP BY node), target AS (
    SELECT id, loaded_id FROM nodes LEFT JOIN lease_counts ON node = id, unnest(loaded_domains) AS loaded_id
    WHERE {IS_LIVE} AND coalesce(lease_count, 0) + 2 <= (SELECT lease_count FROM lease_counts WHERE node = ?)
    AND loaded_id IN (SELECT unnest(CAST(? AS BIGINT[]))) ORDER BY coalesce(lease_count, 0), random() LIMIT 1
)
UPDATE leases SET node = (SELECT id FROM target), epoch = epoch + 1 WHERE domain IN (
    SELECT domain FROM leases WHERE node = ? AND domain = (SELECT loaded_id FROM target) FOR UPDATE SKIP LOCKED
) RETURNING domain"""
# A lease that names a node which is not live was not released, so its Domain may have unfinished jobs.
_FIND_ORPHANS = f"""
SELECT name FROM domains LEFT JOIN leases ON domain = id
WHERE (node IS NOT NULL AND node NOT IN (SELECT id FROM nodes WHERE {IS_LIVE})
    OR name = ANY(CAST(? AS TEXT[])) OR swept_day <> CAST(? AS BIGINT))
AND id NOT IN (SELECT unnest(loaded_domains) FROM nodes WHERE {IS_LIVE})
ORDER BY random() LIMIT {_ADOPTIONS_PER_CALL}"""
# A frozen node keeps its locks. `idle_in_transaction_session_timeout` would miss one that froze inside a statement.
_TERMINATE_FROZEN_SESSIONS = f"""
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = '{APPLICATION_NAME}' AND datname = current_database() AND usename = current_user
AND backend_xid IS NOT NULL AND wait_event_type = 'Client' AND state_change < now() - interval '{LEASE_SECONDS} s'"""
_DELETE_DEAD_NODES = "DELETE FROM nodes WHERE renewed_at < clock_timestamp() - interval '1 hour'"


class Membership:
    """Thread-safe. `is_valid` and `get_epoch` do not block."""

    def __init__(self, database: PooledDatabase) -> None:
        self._database = database
        self.node_id = secrets.token_hex(8)
        self.domain_ids: set[int] = set()
        """The Domains that this node has loaded or is loading. It wants the lease of each."""
        self.shared_domain_ids: set[int] = set()
        """The leased Domains that another live node has loaded too."""
        self._epochs: dict[int, int] = {}
        self._acquired_at: dict[int, float] = {}
        self._valid_until = self._rebalanced_at = 0.0
        self._lock = threading.Lock()
        self._has_left = False
        database.query(_DELETE_DEAD_NODES)

    def is_valid(self) -> bool:
        """Return whether the last heartbeat is recent enough for other nodes to respect this one's leases."""
        return time.monotonic() < self._valid_until

    def get_epoch(self, domain_id: int) -> int | None:
        """Return the epoch of this node's lease on the Domain, or None if it does not hold it."""
        return self._epochs.get(domain_id) if self.is_valid() and domain_id in self.domain_ids else None

    def renew(self) -> dict[int, bool]:
        """Send a heartbeat, acquire the free leases of `domain_ids`, and release all others.

        Return, for each Domain whose lease has changed hands, whether this node now holds it.
        """
        with self._lock:
            if self._has_left:
                return {}
            started_at, domain_ids = time.monotonic(), self.domain_ids.copy()
            self._database.query(_HEARTBEAT, self.node_id, list(domain_ids))
            if missing_ids := list(domain_ids - self._epochs.keys()):
                self._database.query(_CREATE_LEASES, missing_ids)
                self._database.query(_ACQUIRE_LEASES, self.node_id, missing_ids)
            leases = self._database.query(_LIST_LEASES, self.node_id, self.node_id)
            previous_ids = set(self._epochs)
            self._epochs = {domain_id: epoch for domain_id, epoch, _ in leases if domain_id in domain_ids}
            self._acquired_at = {domain_id: self._acquired_at.get(domain_id, started_at) for domain_id in self._epochs}
            self.shared_domain_ids = {domain_id for domain_id, _, is_shared in leases if is_shared}
            self._valid_until = started_at + LEASE_SECONDS
            if unused_ids := [domain_id for domain_id, _, _ in leases if domain_id not in domain_ids]:
                self._database.query(_RELEASE_LEASES, self.node_id, unused_ids)
            return {domain_id: domain_id in self._epochs for domain_id in previous_ids ^ self._epochs.keys()}

    def transfer_lease(self, domain_ids: Iterable[int]) -> None:
        """Give the lease of one of `domain_ids` to a node that has that Domain loaded too, and holds fewer leases.

        Writes under the old lease fail at once. Both nodes see the transfer at their next `renew`.
        """
        now, acquired_at = time.monotonic(), self._acquired_at
        if now - self._rebalanced_at < _REBALANCE_INTERVAL_SECONDS:
            return
        movable_ids = [
            domain_id
            for domain_id in self.shared_domain_ids.intersection(domain_ids)
            if now - acquired_at.get(domain_id, now) >= _MIN_HOLD_SECONDS
        ]
        if not (movable_ids and self._database.query(_TRANSFER_LEASE, self.node_id, movable_ids, self.node_id)):
            self._rebalanced_at = now

    def terminate_frozen_sessions(self) -> None:
        self._database.query(_TERMINATE_FROZEN_SESSIONS)

    def find_orphans(self, required_names: Collection[str], sweep_day: int | None) -> list[str]:
        """Return the names of a few Domains that need maintenance, and that no live node has loaded."""
        return [name for (name,) in self._database.query(_FIND_ORPHANS, list(required_names), sweep_day)]

    def leave(self) -> None:
        """End all leases now instead of after `LEASE_SECONDS`."""
        self._has_left, self._valid_until = True, 0
        with suppress(BrokerError):  # they then expire by themselves
            self._database.query("DELETE FROM nodes WHERE id = ?", self.node_id)

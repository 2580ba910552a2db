"""A store that several nodes share through PostgreSQL. The Domain is the unit of loading and of maintenance.

A node appends under its Domain's row lock, after reading what other nodes have appended, so all nodes with the Domain
loaded apply the same records in the same order and freeze their heads at the same positions. The node with the
Domain's lease executes the resulting jobs, and the others drop their frozen heads once it has.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from metric_broker.model.errors import BrokerError, NotFoundError, OutcomeUnknownError, UnavailableError
from metric_broker.model.limits import MIB
from metric_broker.model.times import Clock
from metric_broker.store.cluster import remote_journal
from metric_broker.store.cluster.fencing import FencedDatabase, FencingToken
from metric_broker.store.cluster.membership import LEASE_SECONDS, Membership
from metric_broker.store.cluster.remote_journal import DomainState
from metric_broker.store.database.interface import Transaction
from metric_broker.store.database.postgres import PostgresDatabase
from metric_broker.store.deletions import Sweep
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.jobs import SealJob
from metric_broker.store.journal.journal import JournalEntry
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.store import IdleAction, RemoteChanges, Store

log = logging.getLogger(__name__)

_MAX_LAG_BYTES = 32 * MIB
"""Behind the checkpoint. Catching up from further back would fill the head with points that are already sealed."""


@dataclass(slots=True)
class _Replica:
    """This node's knowledge of one loaded `DomainStore`."""

    incarnation: str
    """Of the database from which the store was loaded."""
    state: DomainState
    """The latest that was read from that incarnation."""
    job_database: FencedDatabase
    """The store's own database. Its token is set for each maintenance step."""
    lease_database: FencedDatabase | None = None
    """For workers. Its token never changes."""
    trusted_token: FencingToken | None = None
    """The lease under which the store's index was loaded. Under any other, another node may have changed it."""
    takeover_state: DomainState | None = None
    """Read when `trusted_token` was set, so it shows all jobs of earlier lease holders."""


class SharedStore(Store):
    loads_lazily = True

    def __init__(self, database: PostgresDatabase, clock: Clock, replay_window_bytes: int) -> None:
        self._postgres, self._membership = database, Membership(database)
        self._replicas = WeakKeyDictionary[DomainStore, _Replica]()
        self._on_change: Callable[[str], None] = lambda _: None
        self._domain_names: dict[int, str] = {}
        self._renewing_since: float | None = None
        self._renewal_error: BrokerError | None = None
        super().__init__(database, clock, replay_window_bytes)

    # Loading and unloading

    def _load_domain_store(self, domain_name: str) -> DomainStore:
        domain_store = self._read_domain_store(domain_name)
        self._membership.domain_ids.add(domain_store.domain.id)
        try:
            self._renew_membership()  # from now on this node is notified, and has the lease if that was free
        except BrokerError:
            self._membership.domain_ids.discard(domain_store.domain.id)
            raise
        return domain_store

    def _read_domain_store(self, domain_name: str) -> DomainStore:
        while True:
            # Read first, so that a restore during the load causes another one.
            incarnation = remote_journal.read_incarnation(self.database)
            domain, database = self.registry.read_domain(domain_name), FencedDatabase(self._postgres.pool)
            domain.load_tags()
            domain_store = DomainStore(database, domain, self.clock, self.replay_window_bytes)
            state = remote_journal.read_states(self.database, [domain.id]).get(domain.id)
            # Another node may have sealed and trimmed records before this one had read them.
            start = domain_store.journal.sealed
            if state and (
                state.checkpoint == start or remote_journal.has_records_from(self.database, domain.id, start)
            ):
                self._replicas[domain_store] = _Replica(incarnation, state, database)
                self._domain_names[domain.id] = domain_name
                return domain_store

    def adopt_domains(self, required_names: Collection[str], sweep_day: int | None) -> None:
        for name in self._membership.find_orphans(required_names, sweep_day):
            self.get_domain_store(name)

    def plan_idle_action(self, domain_store: DomainStore, *, is_required: bool) -> IdleAction:
        domain = domain_store.domain
        if domain_store.get_pending_deletions():  # a request may be waiting for the result
            return IdleAction.KEEP
        if not self.get_lease(domain.name):
            # While the database is unavailable no lease is valid, and none could be released.
            return IdleAction.UNLOAD if self._membership.is_valid() else IdleAction.KEEP
        if domain_store.has_maintenance_work():
            return IdleAction.KEEP
        if domain.id in self._membership.shared_domain_ids:  # that node takes over
            return IdleAction.UNLOAD
        if is_required:
            return IdleAction.KEEP
        return IdleAction.SEAL if domain_store.active_record_count else IdleAction.UNLOAD

    def unload_domain(self, domain_store: DomainStore) -> None:
        self._membership.domain_ids.discard(domain_store.domain.id)
        super().unload_domain(domain_store)

    # Membership

    def get_lease(self, domain_name: str) -> FencedDatabase | None:
        domain_store = self.domain_stores.get(domain_name)
        epoch = self._membership.get_epoch(domain_store.domain.id) if domain_store else None
        if domain_store is None or epoch is None:
            return None
        replica = self._replicas[domain_store]
        token = FencingToken(domain_store.domain.id, self._membership.node_id, epoch, replica.incarnation)
        if replica.lease_database is None or replica.lease_database.token != token:
            replica.lease_database = FencedDatabase(self._postgres.pool, token)
        return replica.lease_database

    def refresh_state(self) -> None:
        for name in self.domain_stores:  # for changes of keys and settings, and in case a notification was lost
            self._on_change(name)
        self._renewing_since = time.monotonic()
        try:
            self._membership.terminate_frozen_sessions()
            # A transfer would discard the progress of a seal or a compaction.
            self._membership.transfer_lease(
                store.domain.id for store in self.domain_stores.values() if not store.has_maintenance_work()
            )
            self._renew_membership()
            self._renewal_error = None
        except BrokerError as error:
            self._renewal_error = error
            raise
        finally:
            self._renewing_since = None
        with self._lock:  # an authentication or an edit may have loaded them
            for name in list(self.registry.domains):
                if name not in self.domain_stores:
                    self.registry.domains.pop(name, None)
        self._refresh_loaded_domains()

    def _renew_membership(self) -> None:
        for domain_id, is_held in self._membership.renew().items():
            state = "now does" if is_held else "no longer does"
            log.info("Domain %s: this node %s maintenance", self._domain_names[domain_id], state)

    def get_health_error(self) -> str | None:
        if (since := self._renewing_since) is not None and time.monotonic() - since > LEASE_SECONDS:
            return f"The database has not responded for over {LEASE_SECONDS} s"
        return str(self._renewal_error) if self._renewal_error else None

    def leave_cluster(self) -> None:
        self._membership.leave()

    # The journal

    @property
    def has_other_nodes(self) -> bool:
        return True

    def is_up_to_date(self, domain_name: str) -> bool:
        return False

    def watch_remote_changes(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        self._postgres.listen(remote_journal.CHANNEL_PREFIX + self._membership.node_id, on_change)

    def fetch_remote_changes(self, domain_names: Iterable[str]) -> None:
        loaded = self.domain_stores
        if domain_stores := [loaded[name] for name in domain_names if name in loaded]:
            self._read_remote_changes(self.database, domain_stores)

    def _read_remote_changes(
        self, source: Transaction, domain_stores: list[DomainStore]
    ) -> dict[DomainStore, JournalEntry]:
        """Add to `remote_changes`, reloading where necessary, and return each store's newest unapplied entry."""
        states, last_entries = remote_journal.read_states(source, [store.domain.id for store in domain_stores]), {}
        for domain_store in domain_stores:
            replica, state = self._replicas[domain_store], states.get(domain_store.domain.id)
            if state is None or state.incarnation != replica.incarnation:
                self._reload_domain_store(source, domain_store, "the database was restarted, restored or promoted")
            elif (entries := _read_missed_entries(source, domain_store, state)) is None:
                self._reload_domain_store(source, domain_store, "this node has missed records of the journal")
            else:
                domain_store.domain.catch_up(source, state.version)
                has_finished_jobs = state.finished_position > replica.state.finished_position
                replica.state = state
                if entries or has_finished_jobs:
                    self.remote_changes.append(RemoteChanges(domain_store, entries, has_finished_jobs))
                if entries:
                    last_entries[domain_store] = entries[-1]
        return last_entries

    def _reload_domain_store(self, source: Transaction, stale: DomainStore, reason: str) -> None:
        name = stale.domain.name
        try:
            fresh = self._read_domain_store(name)
        except NotFoundError:
            # The store stays until its connections have closed, which they do now that it has no keys.
            if self.registry.domains.pop(name, None):
                log.warning("Domain %s no longer exists in the database", name)
            self._membership.domain_ids.discard(stale.domain.id)
            stale.abandon_jobs()
            return
        log.warning("Domain %s was reloaded, because %s", name, reason)
        self._membership.domain_ids.discard(stale.domain.id)
        self._membership.domain_ids.add(fresh.domain.id)
        self._register_domain_store(fresh)
        stale.abandon_jobs()
        entries = None
        try:
            # If no record was lost, these keep the subscribers' streams complete.
            state = self._replicas[fresh].state._replace(end=fresh.journal.end)
            entries = _read_missed_entries(source, stale, state) if fresh.domain.id == stale.domain.id else None
        finally:
            self.remote_changes.append(RemoteChanges(stale, entries or [], is_replaced=True))

    def append_records(
        self, records: Sequence[tuple[DomainStore, JournalRecord]]
    ) -> list[tuple[DomainStore, JournalEntry]]:
        names = {domain_store.domain.name for domain_store, _ in records}
        domain_stores = [self.get_domain_store(name) for name in names]
        domain_ids = {domain_store.domain.id for domain_store in domain_stores}
        try:
            with self.database.write() as transaction:
                remote_journal.notify_nodes(transaction, self._membership.node_id, domain_ids, lock_domains=True)
                last_entries = self._read_remote_changes(transaction, domain_stores)
                records = [(self._get_locked_store(store.domain, domain_ids), record) for store, record in records]
                for domain_store, record in records:
                    _refresh_sweep(domain_store.domain, record)
                appended = self._insert_records(transaction, records, last_entries)
        except OutcomeUnknownError as error:
            entries = [(domain_store.domain.id, entry) for domain_store, entry in appended]
            if not remote_journal.resolve_unknown_commit(self.database, entries, error):
                raise UnavailableError("The database became unavailable before the commit") from None
        return appended

    def _get_locked_store(self, domain: Domain, locked_ids: set[int]) -> DomainStore:
        domain_store = self.domain_stores[domain.name]
        if domain.name not in self.registry.domains or domain_store.domain.id not in locked_ids:
            raise UnavailableError("The database was restored, and one of the commit's Domains is gone")
        return domain_store

    # Maintenance

    def try_freeze_head(self, domain_store: DomainStore) -> bool:
        return False

    def list_remotely_finished_deletions(self, domain_name: str) -> list[SealJob]:
        domain_store = self.domain_stores[domain_name]
        finished_position = self._replicas[domain_store].state.finished_position
        return [job for job in domain_store.get_pending_deletions() if job.end.position <= finished_position]

    def _has_runnable_work(self, domain_store: DomainStore) -> bool:
        is_current = self.registry.domains.get(domain_store.domain.name) is domain_store.domain
        if not (is_current and domain_store.has_maintenance_work()):
            return False
        if self.get_lease(domain_store.domain.name):
            return True
        # Without jobs, the work is a compaction, which `run_maintenance` leaves to the lease's holder.
        oldest_job = _get_oldest_job(domain_store)
        return oldest_job is None or oldest_job.end.position <= self._replicas[domain_store].state.finished_position

    def run_maintenance(self, domain_store: DomainStore, keep_replay_window: bool) -> None:
        """Run one step, or adopt the results of the node that holds the lease."""
        replica, domain = self._replicas[domain_store], domain_store.domain
        lease = self.get_lease(domain.name) if self.domain_stores.get(domain.name) is domain_store else None
        replica.job_database.token = token = lease.token if lease else None
        if token is None:
            replica.trusted_token = None
            domain_store.follow_maintenance(replica.state.checkpoint)
            return
        # Cleared first: after a failure, a step may have been committed without the index showing it.
        trusted_token, replica.trusted_token = replica.trusted_token, None
        if trusted_token != token or replica.takeover_state is None:
            # A commit whose response was lost may still be in flight, and must have ended before anything is read.
            replica.job_database.check_lease()
            replica.takeover_state = remote_journal.read_states(self.database, [domain.id])[domain.id]
            domain_store.reload_storage()
        oldest_job = _get_oldest_job(domain_store)
        if oldest_job and oldest_job.end.position <= replica.takeover_state.finished_position:
            domain_store.follow_maintenance(replica.takeover_state.checkpoint, has_lease=True)
        else:
            self._run_leased_step(domain_store, keep_replay_window)
        replica.trusted_token = token

    def _run_leased_step(self, domain_store: DomainStore, keep_replay_window: bool) -> None:
        oldest_job = _get_oldest_job(domain_store)
        try:
            domain_store.run_maintenance_step(keep_replay_window)
        except Exception as error:
            # Only writes are fenced, so a node that lost the lease may have read blocks that changed meanwhile.
            if not isinstance(error, BrokerError):
                self._replicas[domain_store].job_database.check_lease()
            raise
        if oldest_job and oldest_job.deleted_count.done():
            remote_journal.notify_nodes(self.database, self._membership.node_id, [domain_store.domain.id])


def _get_oldest_job(domain_store: DomainStore) -> SealJob | None:
    return next(iter(list(domain_store.jobs)), None)  # other threads modify the deque


def _read_missed_entries(
    source: Transaction, domain_store: DomainStore, state: DomainState
) -> list[JournalEntry] | None:
    if state.checkpoint.position - domain_store.journal.end.position > _MAX_LAG_BYTES:
        return None
    return remote_journal.read_missed_entries(source, domain_store.journal, state.end)


def _refresh_sweep(domain: Domain, record: JournalRecord) -> None:
    """Settings change only under the Domain's lock. A node that froze may have built the sweep from older ones."""
    if isinstance(sweep := record.deletion, Sweep):
        current = domain.build_sweep(sweep.today)
        record.deletion = replace(sweep, defaults=current.defaults, groups=current.groups)

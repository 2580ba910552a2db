"""All Domains together: they share one database, one group commit and one memory budget."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from metric_broker.model.times import Clock
from metric_broker.store.database.interface import Database, Transaction, insert_rows
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.jobs import SealJob
from metric_broker.store.journal.journal import JournalEntry
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.metadata.registry import Registry


class RemoteChanges(NamedTuple):
    """Records that other nodes have appended to a Domain."""

    domain_store: DomainStore
    entries: list[JournalEntry]
    has_finished_jobs: bool = False
    """Whether maintenance has finished any of the Domain's jobs since the last changes."""
    is_replaced: bool = False
    """Whether a reloaded store has replaced `domain_store`."""


class IdleAction(Enum):
    """What to do with a loaded Domain that has no client on this node."""

    KEEP = auto()
    SEAL = auto()
    UNLOAD = auto()


class Store:
    """The store of a single process. `SharedStore` overrides the methods that concern other nodes."""

    loads_lazily = False

    def __init__(self, database: Database, clock: Clock, replay_window_bytes: int) -> None:
        self.database, self.clock, self.replay_window_bytes = database, clock, replay_window_bytes
        self.registry = Registry(database, clock, is_lazy=self.loads_lazily)
        self.domain_stores: dict[str, DomainStore] = {}
        self.remote_changes: deque[RemoteChanges] = deque()
        """Filled by `append_records` and `fetch_remote_changes`. Apply them before anything that those return."""
        self._lock = threading.Lock()
        self._load_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        for name in list(self.registry.domains):
            self.get_domain_store(name)

    # Loading and unloading

    def get_domain_store(self, domain_name: str) -> DomainStore:
        """Load the Domain if necessary, which blocks."""
        if domain_store := self.domain_stores.get(domain_name):
            return domain_store
        with self._lock:
            load_lock = self._load_locks[domain_name]
        with load_lock:
            if (domain_store := self.domain_stores.get(domain_name)) is None:
                self._register_domain_store(domain_store := self._load_domain_store(domain_name))
            return domain_store

    def _register_domain_store(self, domain_store: DomainStore) -> None:
        name = domain_store.domain.name
        with self._lock:
            self.registry.domains[name] = domain_store.domain
            # Copy on write, so that other threads can iterate over the dict.
            self.domain_stores = {**self.domain_stores, name: domain_store}

    def _load_domain_store(self, domain_name: str) -> DomainStore:
        domain = self.registry.load_domain(domain_name)
        domain.load_tags()
        return DomainStore(self.database, domain, self.clock, self.replay_window_bytes)

    def adopt_domains(self, required_names: Collection[str], sweep_day: int | None) -> None:
        """Load Domains that no node maintains: those of `required_names`, and those not yet swept on `sweep_day`."""
        for name in list(self.registry.domains):
            self.get_domain_store(name)

    def plan_idle_action(self, domain_store: DomainStore, *, is_required: bool) -> IdleAction:
        """`is_required` says whether some node must keep the Domain loaded."""
        return IdleAction.KEEP

    def unload_domain(self, domain_store: DomainStore) -> None:
        with self._lock:
            self.domain_stores = {
                name: other for name, other in self.domain_stores.items() if other is not domain_store
            }
            self.registry.domains.pop(domain_store.domain.name, None)
        domain_store.abandon_jobs()

    # The journal

    def append_records(
        self, records: Sequence[tuple[DomainStore, JournalRecord]]
    ) -> list[tuple[DomainStore, JournalEntry]]:
        """Stamp the records and commit them together. They are durable on return; for errors, see `Database`.

        Each entry must be applied to the store that is returned with it before the next call.
        """
        with self.database.write() as transaction:
            return self._insert_records(transaction, records, {})

    @staticmethod
    def _insert_records(
        transaction: Transaction,
        records: Sequence[tuple[DomainStore, JournalRecord]],
        last_entries: dict[DomainStore, JournalEntry],
    ) -> list[tuple[DomainStore, JournalEntry]]:
        """`last_entries` holds each store's newest entry, where that has not been applied yet."""
        appended = []
        for domain_store, record in records:
            if record.before_append:
                record.before_append(transaction)
            entry = domain_store.journal.build_entry(record, last_entries.get(domain_store))
            last_entries[domain_store] = entry
            appended.append((domain_store, entry))
        insert_rows(transaction, "journal", [(domain_store.domain.id, *entry) for domain_store, entry in appended])
        return appended

    # Other nodes

    @property
    def has_other_nodes(self) -> bool:
        return False

    def get_lease(self, domain_name: str) -> Database | None:
        """If this node maintains the Domain, return a database whose writes fail once it no longer does."""
        return self.database

    def is_up_to_date(self, domain_name: str) -> bool:
        """Return whether the Domain is loaded, and known to lack no committed record."""
        return domain_name in self.domain_stores

    def watch_remote_changes(self, on_change: Callable[[str], None]) -> None:
        """Have another thread call `on_change` with a Domain's name whenever another node may have changed it."""

    def fetch_remote_changes(self, domain_names: Iterable[str]) -> None:
        """Read the records that other nodes have appended into `remote_changes`."""

    def list_remotely_finished_deletions(self, domain_name: str) -> list[SealJob]:
        """Return the jobs that another node has executed, and whose result this node has yet to load."""
        return []

    def try_freeze_head(self, domain_store: DomainStore) -> bool:
        """Return False if the head must be frozen by a seal record instead, so that all nodes do so at one position."""
        domain_store.freeze_head()
        return True

    def refresh_state(self) -> None:
        """Call every second, to load what other processes have changed."""
        self.registry.refresh()
        self._refresh_loaded_domains()

    def _refresh_loaded_domains(self) -> None:
        for domain_store in self.domain_stores.values():
            domain_store.domain.compact_tags()
            if domain_store.corrupt_ranges.stored:  # another process may have accepted them
                domain_store.corrupt_ranges.reload()

    def get_health_error(self) -> str | None:
        """Return why this node cannot take part in its cluster, if so."""
        return None

    def leave_cluster(self) -> None:
        """Call last."""

    # Maintenance

    def find_next_domain_to_maintain(self, candidates: Iterable[DomainStore] | None = None) -> DomainStore | None:
        """Return the store with work that has waited longest for a step, of `candidates` or of all."""
        candidates = self.domain_stores.values() if candidates is None else candidates
        waiting = [store for store in candidates if self._has_runnable_work(store)]
        return min(waiting, key=lambda store: store.last_maintenance_turn, default=None)

    def _has_runnable_work(self, domain_store: DomainStore) -> bool:
        return domain_store.has_maintenance_work()

    def run_maintenance(self, domain_store: DomainStore, keep_replay_window: bool) -> None:
        """Run one step of the store's maintenance."""
        domain_store.run_maintenance_step(keep_replay_window)

    def interrupt_maintenance(self) -> None:
        """Make maintenance stop after its current step, so that the process can end. The next start continues it."""
        for domain_store in self.domain_stores.values():
            domain_store.interrupt_maintenance()

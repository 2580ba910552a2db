"""The real core on a real SQLite file, without threads, and with a fault that the test chooses for each commit."""

import asyncio
from contextlib import contextmanager
from enum import Enum, auto

import numpy as np

from metric_broker.broker.broker import Broker
from metric_broker.broker.delivery.subscriber import Subscriber
from metric_broker.model.addresses import make_address
from metric_broker.model.batch import allocate_ops
from metric_broker.model.errors import UnavailableError
from metric_broker.model.ops import OpType
from metric_broker.store.audit import audit_log
from metric_broker.store.journal import journal
from metric_broker.store.store import Store
from tests.store.small_sizes import patch_sizes

_SMALL_SIZES = {
    audit_log: {"_ENTRIES_PER_SLICE": 40, "_ROWS_PER_READ": 3},
    journal: {"_BATCH_RECORDS": 4, "_BATCH_BYTES": 600, "_TRIM_BYTES": 600},
}


def patch_all_sizes():
    return patch_sizes(_SMALL_SIZES)


class SimulatedCrashError(Exception):
    pass


class CommitFault(Enum):
    """SQLite shows a commit whose fsync failed only after a restart, so to the core that is a crash after it."""

    NONE = auto()
    FAILURE = auto()
    CRASH_BEFORE = auto()
    CRASH_AFTER = auto()

    @property
    def is_committed(self):
        return self not in (CommitFault.FAILURE, CommitFault.CRASH_BEFORE)


class FaultyDatabase:
    """Calls `choose_fault` for each commit, and `between_commits` on both sides of it."""

    def __init__(self, database, choose_fault, between_commits):
        self._database, self._choose_fault, self._between_commits = database, choose_fault, between_commits
        self.query, self.read, self.reclaim_space = database.query, database.read, database.reclaim_space
        self.is_remote, self.faults = False, []
        self.is_down = False

    @contextmanager
    def write(self):
        if self.is_down:
            raise SimulatedCrashError
        self._between_commits()
        with self._database.write() as transaction:
            yield transaction
            self.faults.append(fault := self._choose_fault())
            if fault == CommitFault.FAILURE:
                raise UnavailableError("The disk failed")
            self._raise_crash_if(fault == CommitFault.CRASH_BEFORE)
        self._raise_crash_if(fault == CommitFault.CRASH_AFTER)
        self._between_commits()

    def _raise_crash_if(self, condition):
        if condition:
            self.is_down = True
            raise SimulatedCrashError


class InlineLoop(asyncio.SelectorEventLoop):
    """Runs executor calls synchronously, so that a seed always gives the same run."""

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class SimulatedProcess:
    """One run of the broker. Its committer runs whenever the test waits, and the test calls maintenance."""

    def __init__(self, database, clock, window_bytes):
        self.store = Store(database, clock, window_bytes)
        self.loop = InlineLoop()
        self.broker = self.loop.run_until_complete(self._create_broker())
        self._committer = self.loop.create_task(self.broker.committer.run())
        self._tasks = [self._committer]

    async def _create_broker(self):
        return Broker(self.store, running_clock=self.store.clock)

    def start_task(self, coroutine):
        self._tasks.append(self.loop.create_task(coroutine))
        return self._tasks[-1]

    def run_until_idle(self):
        """Run the event loop until no callback is ready."""
        while self.loop._ready:
            self.loop.stop()  # before `run_forever`, this makes it run one iteration
            self.loop.run_forever()
        for future in (self._committer, self.broker.crashed):
            if future.done():
                future.result()

    def stop(self):
        tasks = [*self._tasks, *asyncio.all_tasks(self.loop)]
        for task in tasks:
            task.cancel()
        self.loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        self.loop.close()


class ResumingConnection:
    """A connection, as the core sees one, that sends one `sub-group` with `since` and keeps what it is sent."""

    sender_of_message = np.zeros(1, np.int64)
    is_backlogged = False

    def __init__(self, principal, group, since):
        self.principal, self.subscriber, self.senders = principal, Subscriber(self), [self]
        self.ops = allocate_ops(1)
        self.ops[["op_type", "address", "has_since", "x"]] = (OpType.SUB_GROUP, make_address(group, 0), True, since)
        self.received, self.notices = [], []

    def encoder(self, points, kind, messages, rows, bounds):
        return [points[rows][["seq", "address", "x", "y"]].tolist()]

    def write(self, measurements):
        self.received += measurements

    def notify(self, op, seq, **_):
        self.notices.append((op, seq))

    def send_replies(self):
        assert not self.ops["error"].any()

    def send_seqs(self):
        pass

    async def wait_drained(self):
        pass

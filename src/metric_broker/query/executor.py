"""Runs queries in worker threads, and shares the threads and admission slots between Domains and keys."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from metric_broker.model import limits
from metric_broker.model.errors import UnavailableError
from metric_broker.query.cancellation import CancellationToken

_SHARED_THREADS = 4
_MAX_THREADS_PER_DOMAIN = 8
_QUEUE_POLL_SECONDS = 0.25


class _Waiter(NamedTuple):
    domain: str
    key_id: int
    started: asyncio.Future[None]


class QueryExecutor:
    """Schedules queries. Call its methods on the event loop.

    Any query may use the shared threads. While those are busy, a Domain or key with no running query still gets a
    thread of its own, so it never waits for another's long queries; the operating system divides the CPU.
    """

    def __init__(self) -> None:
        # Threads are created on demand, so this is only an upper bound.
        self._pool = ThreadPoolExecutor(limits.QUERIES_AT_ONCE + _SHARED_THREADS, "query")
        self._slots_by_domain: Counter[str] = Counter()
        self._threads_by_domain: Counter[str] = Counter()
        self._threads_by_key: Counter[tuple[str, int]] = Counter()
        self._waiters: list[_Waiter] = []

    async def run[Result](
        self, domain: str, key_id: int, token: CancellationToken, work: Callable[[], Result]
    ) -> Result:
        """Admit a query and return the result of `work`, which runs in a thread and should check `token`.

        Raises:
            UnavailableError: if all slots are taken and `domain` holds its fair share of them.
        """
        slot_count = self._slots_by_domain[domain]
        fair_share = limits.QUERIES_AT_ONCE / (len(self._slots_by_domain) + (not slot_count))
        if self._slots_by_domain.total() >= limits.QUERIES_AT_ONCE and slot_count >= fair_share:
            raise UnavailableError(
                f"Query limit reached: this Domain has {slot_count} queries in progress, and the server allows "
                f"queries_at_once={limits.QUERIES_AT_ONCE}. Retry in a moment"
            )
        with self.hold_slot(domain):
            return await self.run_admitted(domain, key_id, token, work)

    @contextmanager
    def hold_slot(self, domain: str) -> Iterator[None]:
        """Count a query that has been admitted, such as a download, against the slots of `domain`."""
        self._slots_by_domain[domain] += 1
        try:
            yield
        finally:
            _decrement(self._slots_by_domain, domain)

    async def run_admitted[Result](
        self, domain: str, key_id: int, token: CancellationToken, work: Callable[[], Result]
    ) -> Result:
        """Like `run`, for a query that holds a slot. Cancelling the calling task cancels `token`."""
        await self._acquire_thread(domain, key_id, token)

        def check_and_run() -> Result:
            token.check()
            return work()

        def on_done(future: asyncio.Future[Result]) -> None:
            self._release_thread(domain, key_id)
            future.exception()  # marks it as retrieved, in case the calling task was cancelled

        future = asyncio.get_running_loop().run_in_executor(self._pool, check_and_run)
        future.add_done_callback(on_done)
        try:
            # Unlike `await future`, this leaves the thread counted until `work` has returned.
            await asyncio.wait([future])
        except asyncio.CancelledError:
            token.cancel()
            raise
        return future.result()

    async def _acquire_thread(self, domain: str, key_id: int, token: CancellationToken) -> None:
        waiter = _Waiter(domain, key_id, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._start_waiters()
        try:
            while not waiter.started.done():
                # Polled, so that a queued query frees its slot soon after a disconnect or its deadline.
                token.check()
                await asyncio.wait([waiter.started], timeout=_QUEUE_POLL_SECONDS)
        except BaseException:
            if waiter.started.done():
                self._release_thread(domain, key_id)
            else:
                self._waiters.remove(waiter)
            raise

    def _release_thread(self, domain: str, key_id: int) -> None:
        _decrement(self._threads_by_domain, domain)
        _decrement(self._threads_by_key, (domain, key_id))
        self._start_waiters()

    def _start_waiters(self) -> None:
        """Start the waiters whose Domain, then key, has the fewest threads; among equals, the oldest."""
        while eligible := [waiter for waiter in self._waiters if self._can_start(waiter)]:
            waiter = min(eligible, key=self._count_threads)
            self._waiters.remove(waiter)
            self._threads_by_domain[waiter.domain] += 1
            self._threads_by_key[waiter.domain, waiter.key_id] += 1
            waiter.started.set_result(None)

    def _count_threads(self, waiter: _Waiter) -> tuple[int, int]:
        return self._threads_by_domain[waiter.domain], self._threads_by_key[waiter.domain, waiter.key_id]

    def _can_start(self, waiter: _Waiter) -> bool:
        domain_thread_count, key_thread_count = self._count_threads(waiter)
        is_first_of_key = not key_thread_count and domain_thread_count < _MAX_THREADS_PER_DOMAIN
        return is_first_of_key or self._threads_by_domain.total() < _SHARED_THREADS


def _decrement[Owner](counts: Counter[Owner], owner: Owner) -> None:
    counts[owner] -= 1
    if not counts[owner]:
        del counts[owner]

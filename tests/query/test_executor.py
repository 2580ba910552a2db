"""Fair scheduling, admission, cancellation and deadlines."""

import asyncio
import threading

import pytest

from metric_broker.model import limits
from metric_broker.model.errors import LimitError, UnavailableError
from metric_broker.query.cancellation import CancellationToken, QueryCancelledError
from metric_broker.query.executor import QueryExecutor


class BlockingQuery:
    """A query that runs until it is released or cancelled."""

    def __init__(self, executor, domain, key_id=1):
        self.started, self.released, self.ended = threading.Event(), threading.Event(), threading.Event()
        self.is_disconnected = False
        self._token = CancellationToken(lambda: self.is_disconnected)
        self.task = asyncio.create_task(executor.run(domain, key_id, self._token, self._run_until_released))

    def _run_until_released(self):
        self.started.set()
        try:
            while not self.released.wait(0.01):
                self._token.check()
        finally:
            self.ended.set()


async def wait_for_event(event):
    assert await asyncio.to_thread(event.wait, 30)


async def start_queries(executor, domain, count):
    queries = [BlockingQuery(executor, domain) for _ in range(count)]
    await wait_for_event(queries[0].started)
    return queries


async def finish_queries(queries):
    for query in queries:
        query.released.set()
    await asyncio.gather(*(query.task for query in queries))


def run_trivial_query(executor, domain, key_id=1):
    return asyncio.wait_for(executor.run(domain, key_id, CancellationToken(), lambda: "done"), 30)


def test_a_domain_that_fills_every_thread_and_slot_blocks_no_other():
    async def run_scenario():
        executor = QueryExecutor()
        queries = await start_queries(executor, "busy", limits.QUERIES_AT_ONCE)
        with pytest.raises(UnavailableError, match="queries_at_once=128"):
            await run_trivial_query(executor, "busy")
        assert await run_trivial_query(executor, "other") == "done"
        assert sum(query.started.is_set() for query in queries) <= 4
        await finish_queries(queries)
        assert await run_trivial_query(executor, "busy") == "done"

    asyncio.run(run_scenario())


def test_a_key_that_fills_every_thread_blocks_no_other_key():
    async def run_scenario():
        executor = QueryExecutor()
        queries = await start_queries(executor, "busy", 10)
        assert await run_trivial_query(executor, "busy", key_id=2) == "done"
        await finish_queries(queries)

    asyncio.run(run_scenario())


def test_freed_threads_go_to_the_domain_that_has_the_fewest():
    async def run_scenario():
        executor = QueryExecutor()
        earlier, later = await start_queries(executor, "earlier", 8), await start_queries(executor, "later", 2)
        await finish_queries(earlier[:2])
        await wait_for_event(later[1].started)
        assert not earlier[4].started.is_set()
        await finish_queries(earlier + later)

    asyncio.run(run_scenario())


@pytest.mark.parametrize("index", [0, 4], ids=["running", "queued"])
def test_a_disconnect_ends_a_query(index):
    async def run_scenario():
        queries = await start_queries(QueryExecutor(), "default", 5)
        abandoned = queries.pop(index)
        abandoned.is_disconnected = True
        with pytest.raises(QueryCancelledError):
            await abandoned.task
        assert abandoned.started.is_set() == (index == 0)
        await finish_queries(queries)

    asyncio.run(run_scenario())


def test_cancelling_the_task_stops_the_thread():
    async def run_scenario():
        [query] = await start_queries(QueryExecutor(), "default", 1)
        query.task.cancel()
        await wait_for_event(query.ended)

    asyncio.run(run_scenario())


def test_running_and_queued_queries_end_at_their_deadline(monkeypatch):
    async def run_scenario():
        executor = QueryExecutor()
        for query in [BlockingQuery(executor, "default") for _ in range(5)]:
            with pytest.raises(LimitError, match=r"query_seconds=0\.1"):
                await query.task

    monkeypatch.setattr(limits, "QUERY_SECONDS", 0.1)
    asyncio.run(run_scenario())

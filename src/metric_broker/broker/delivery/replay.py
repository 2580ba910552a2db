"""Serves a subscriber from the journal, at the pace of its socket, until it has caught up with live delivery."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from metric_broker.broker.delivery.fanout import Fanout
from metric_broker.broker.delivery.subscriber import ResumeRequest, Subscriber, SubscriptionSet, get_subscription_group
from metric_broker.kernels.decorators import Ints
from metric_broker.model.batch import Ops, compute_frame_numbers, count_up_to
from metric_broker.model.errors import CorruptionError
from metric_broker.model.limits import OPS_PER_MESSAGE
from metric_broker.model.ops import SINCE_LATEST, MeasKind, ServerOp
from metric_broker.store.journal.journal import Journal

log = logging.getLogger(__name__)

_POINTS_PER_WRITE = 2 * OPS_PER_MESSAGE
_CACHED_COMMITS = 256
_CACHED_POINTS = 200_000
_CACHED_BATCHES = 4


class ReplayCache:
    """The latest commits, and the latest batches read from the journal. It is filled only while a replay runs.

    Under steady load a new commit arrives during every journal read, so a replay would never reach the end. It takes
    the last commits from here instead, without yielding. Clients that were disconnected together share the batches.
    """

    def __init__(self) -> None:
        self._commits: deque[tuple[int, Ops]] = deque()
        self._point_count = 0
        self._batches: deque[tuple[int, Ops, int]] = deque(maxlen=_CACHED_BATCHES)

    def add_commit(self, previous_seq: int, points: Ops) -> None:
        self._commits.append((previous_seq, points))
        self._point_count += len(points)
        while len(self._commits) > 1 and (len(self._commits) > _CACHED_COMMITS or self._point_count > _CACHED_POINTS):
            self._point_count -= len(self._commits.popleft()[1])

    def find_commits_after(self, seq: int) -> list[Ops] | None:
        """Return None unless all commits after `seq` are cached."""
        if not self._commits or self._commits[0][0] > seq:
            return None
        return [points for _, points in self._commits if len(points) and points[-1]["seq"] > seq]

    def add_batch(self, after_seq: int, points: Ops, end_seq: int) -> None:
        self._batches.append((after_seq, points, end_seq))

    def find_batch_after(self, seq: int) -> tuple[Ops, int] | None:
        return next(((points, end_seq) for after, points, end_seq in self._batches if after <= seq < end_seq), None)

    def clear(self) -> None:
        self._commits.clear()
        self._batches.clear()
        self._point_count = 0


class Replay:
    def __init__(
        self,
        subscriber: Subscriber,
        delivered_seq: int,
        journal: Journal,
        fanout: Fanout,
        cache: ReplayCache,
        read_slots: asyncio.Semaphore,
    ) -> None:
        self._subscriber, self._sink, self._journal = subscriber, subscriber.sink, journal
        self._fanout, self._cache, self._read_slots = fanout, cache, read_slots
        self._delivered_seq = delivered_seq

    async def run(self) -> None:
        """Return in the same event loop step in which the subscriber has caught up, so that no commit intervenes."""
        subscriber = self._subscriber
        while subscriber.resume_requests:
            request = subscriber.resume_requests[0]
            await self._serve_request(request)
            self._delivered_seq = self._get_end_seq()
            subscriber.resume_requests.popleft()
            subscriber.initial_point_count -= 0 if request.initial_points is None else len(request.initial_points)
            for subscription_key in request.subscription_keys:
                self._fanout.adjust_watch_count(subscription_key, -1)
        self._fanout.discard_ended(subscriber)

    def _get_end_seq(self) -> int:
        """Return where the current request's stream stops: at the next request, or else at the latest commit."""
        requests = self._subscriber.resume_requests
        return requests[1].start_seq if len(requests) > 1 else self._journal.end.seq

    async def _serve_request(self, request: ResumeRequest) -> None:
        subscriptions, start_seq = self._subscriber.subscriptions, request.start_seq
        is_complete = await self._stream_points(subscriptions, self._delivered_seq, lambda: start_seq, is_replay=False)
        if is_complete and request.since < SINCE_LATEST:
            if await self._can_resume(request):
                backlog = SubscriptionSet(dict.fromkeys(request.subscription_keys, request.since))
                is_complete = await self._stream_points(backlog, request.since, lambda: start_seq, is_replay=True)
                if is_complete:
                    is_complete = await self._stream_points(subscriptions, start_seq, self._get_end_seq, is_replay=True)
                await self._send_closing_op(request, is_complete, self._get_end_seq)
                return
            is_complete = False
        if request.since == SINCE_LATEST and request.initial_points is None:
            is_complete = False
        if is_complete and request.initial_points is not None:
            await self._send_initial_points(request.initial_points)
        # The closing op marks where the subscriptions began. What follows it is delayed live delivery.
        await self._send_closing_op(request, is_complete, lambda: start_seq)
        if not await self._stream_points(subscriptions, start_seq, self._get_end_seq, is_replay=False):
            self._sink.evict("The connection fell behind the replay window")

    async def _can_resume(self, request: ResumeRequest) -> bool:
        if request.since >= request.start_seq:
            return request.since == request.start_seq
        if self._find_last_purge(request.subscription_keys, request.since):
            return False
        return await asyncio.to_thread(self._journal.can_resume_from, request.since)

    async def _send_closing_op(self, request: ResumeRequest, is_complete: bool, get_cursor: Callable[[], int]) -> None:
        self._subscriber.idle_seconds = 0
        if is_complete:
            self._sink.notify(ServerOp.REPLAY_DONE, seq=get_cursor())
            return
        window_start = await asyncio.to_thread(self._journal.find_window_start)
        oldest_seq = min(max(window_start.seq, self._find_last_purge(request.subscription_keys, 0)), get_cursor())
        self._sink.notify(ServerOp.REPLAY_LOST, oldest_seq=oldest_seq, seq=get_cursor())

    def _find_last_purge(self, subscription_keys: Iterable[int], after_seq: int) -> int:
        """Return the seq of the latest purge after `after_seq` in the Groups of `subscription_keys`, or 0."""
        purges = self._journal.list_purges_after(after_seq)
        groups = {None, *map(get_subscription_group, subscription_keys)} if purges else ()
        return max((seq for seq, group in purges if group in groups), default=0)

    async def _stream_points(
        self, subscriptions: SubscriptionSet, after_seq: int, get_end_seq: Callable[[], int], *, is_replay: bool
    ) -> bool:
        """Send the matching points between two seqs. Return False if trimming, corruption or a purge prevents it.

        Without `is_replay` this is delayed live delivery, which keeps its message boundaries and ignores purges.
        """
        while after_seq < get_end_seq():
            await self._sink.wait_drained()
            commits, reached_seq = self._cache.find_commits_after(after_seq), self._journal.end.seq
            if commits is None:
                commits, reached_seq = await self._read_journal(after_seq)
            if commits is None or (is_replay and self._find_last_purge(subscriptions.iterate_keys(), after_seq)):
                return False
            after_seq = self._send_points(subscriptions, commits, after_seq, min(reached_seq, get_end_seq()), is_replay)
            del commits  # a slow reader must not hold a whole batch while it waits
        return True

    async def _read_journal(self, after_seq: int) -> tuple[list[Ops] | None, int]:
        async with self._read_slots:
            batch = self._cache.find_batch_after(after_seq) or await self._read_batch(after_seq)
        return ([batch[0]], batch[1]) if batch else (None, after_seq)

    async def _read_batch(self, after_seq: int) -> tuple[Ops, int] | None:
        try:
            batch = await asyncio.to_thread(self._journal.read_points_after, after_seq, self._journal.end)
        except CorruptionError as error:
            log.error("A replay ended early: %s", error)
            return None
        if batch:
            self._cache.add_batch(after_seq, *batch)
        return batch

    def _send_points(
        self, subscriptions: SubscriptionSet, commits: list[Ops], after_seq: int, end_seq: int, is_replay: bool
    ) -> int:
        """Return the seq reached, which is less than `end_seq` if the send buffer has filled."""
        commits = [points[count_up_to(points, after_seq) : count_up_to(points, end_seq)] for points in commits]
        commits = [points for points in commits if len(points)]
        if not commits:
            return end_seq
        points = np.concatenate(commits) if len(commits) > 1 else commits[0]
        # Message numbers restart in each commit.
        frames = compute_frame_numbers(points) | np.arange(len(commits)).repeat(list(map(len, commits))) << 48
        index = self._fanout.build_index(points)
        rows = index.collect_rows(tuple(index.find_spans(subscriptions)))
        frames = np.arange(len(rows)) // OPS_PER_MESSAGE if is_replay else frames[rows]
        start = 0
        while start < len(rows):
            if self._sink.is_backlogged and start:
                return int(points[rows[start - 1]]["seq"])
            stop = frames.searchsorted(frames[min(start + _POINTS_PER_WRITE, len(rows)) - 1], "right")
            self._write_points(points.take(rows[start:stop]), MeasKind.CHANGE, frames[start:stop])
            start = int(stop)
        return end_seq

    async def _send_initial_points(self, points: Ops) -> None:
        for start in range(0, len(points), _POINTS_PER_WRITE):
            await self._sink.wait_drained()
            batch = points[start : start + _POINTS_PER_WRITE]
            self._write_points(batch, MeasKind.INITIAL, np.zeros(len(batch), np.int64))

    def _write_points(self, points: Ops, kind: MeasKind, frames: Ints) -> None:
        rows, bounds = np.arange(len(points)), np.array([0, len(points)])
        self._sink.write(self._sink.encoder(points, kind, frames, rows, bounds)[0])

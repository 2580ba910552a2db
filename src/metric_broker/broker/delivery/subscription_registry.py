"""The subscribers of one Domain: applies their subscription ops, and routes them to live fan-out or to a replay."""

import asyncio

import numpy as np

from metric_broker.broker.delivery.fanout import Fanout
from metric_broker.broker.delivery.latest import read_initial_points
from metric_broker.broker.delivery.replay import Replay, ReplayCache
from metric_broker.broker.delivery.subscriber import ResumeRequest, Subscriber, build_subscription_key
from metric_broker.broker.futures import StartTask
from metric_broker.broker.write.batch import Batch
from metric_broker.broker.write.point_order import PointOrder
from metric_broker.broker.write.validation import find_subscription_rows
from metric_broker.model.batch import Ops
from metric_broker.model.errors import BrokerError
from metric_broker.model.ops import SINCE_LATEST, OpType, ServerOp
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.journal.journal import JournalEntry

_HEAD_AFTER_IDLE_SECONDS = 15
_MAX_INITIAL_POINTS = 350_000
"""16 MiB. A subscriber with more unsent initial points is evicted when it requests `latest` again."""


class SubscriptionRegistry:
    def __init__(self, domain_store: DomainStore, read_slots: asyncio.Semaphore, start_task: StartTask) -> None:
        self._domain_store = domain_store
        self._fanout, self._replay_cache = Fanout(), ReplayCache()
        self._read_slots, self._start_task = read_slots, start_task
        self._replays: dict[Subscriber, asyncio.Task[None]] = {}
        self._subscribers_with_cursor: set[Subscriber] = set()

    def deliver(self, entry: JournalEntry, points: Ops) -> None:
        if self._replays and entry.seq > entry.previous_seq:
            self._replay_cache.add_commit(entry.previous_seq, points)
        self._fanout.deliver(points)

    def reset(self, domain_store: DomainStore | None) -> None:
        """Switch to a reloaded store, or to none, and evict each subscriber whose stream could have a gap."""
        subscribers = set(self._replays)
        if domain_store is None or domain_store.journal.end != self._domain_store.journal.end:
            subscribers |= self._fanout.list_subscribers() | self._subscribers_with_cursor
        for subscriber in subscribers:
            subscriber.sink.evict("This node has reloaded the Domain")
            self.remove_subscriber(subscriber)
        self._replay_cache.clear()
        self._domain_store = domain_store or self._domain_store

    def apply_subscription_ops(self, batch: Batch, order: PointOrder) -> None:
        """Call after the batch's points have received their seqs, and before they are applied."""
        rows, points = find_subscription_rows(batch.ops), order.points
        ops, applied_seq = batch.ops.take(rows), self._domain_store.journal.end.seq
        seqs = np.append(applied_seq, points["seq"])[order.count_points_before(rows)]
        requests_by_message: dict[int, ResumeRequest] = {}
        latest_requests: list[tuple[Subscriber, ResumeRequest]] = []
        columns = (ops[name].tolist() for name in ("message", "op_type", "address", "has_since", "x"))
        for message, op_type, address, has_since, since, seq in zip(*columns, seqs.tolist(), strict=True):
            if (subscriber := batch.senders[batch.sender_of_message[message]].subscriber) is None:
                continue
            subscription_key, request = build_subscription_key(op_type, address), requests_by_message.get(message)
            if op_type in (OpType.UNSUB, OpType.UNSUB_GROUP):
                self._fanout.unsubscribe(subscriber, subscription_key, seq)
                if request and subscription_key in request.subscription_keys:
                    request.subscription_keys.remove(subscription_key)
                    self._fanout.adjust_watch_count(subscription_key, -1)
                continue
            self._fanout.subscribe(subscriber, subscription_key, seq)
            if not has_since:
                continue
            if request is None:
                request = requests_by_message[message] = ResumeRequest(since % 2**64, seq, set())
                self._enqueue_resume(subscriber, request, applied_seq)
                if request.since == SINCE_LATEST:
                    latest_requests.append((subscriber, request))
            if subscription_key not in request.subscription_keys:
                request.subscription_keys.add(subscription_key)
                self._fanout.adjust_watch_count(subscription_key, 1)
        for subscriber, request in latest_requests:
            self._capture_initial_points(subscriber, request, points)
        if not len(points):
            self._fanout.deliver(points)

    def _enqueue_resume(self, subscriber: Subscriber, request: ResumeRequest, delivered_seq: int) -> None:
        subscriber.sink.send_seqs()
        self._subscribers_with_cursor.add(subscriber)
        subscriber.resume_requests.append(request)
        if subscriber not in self._replays:
            if not self._replays:
                self._replay_cache.clear()
            journal = self._domain_store.journal
            replay = Replay(subscriber, delivered_seq, journal, self._fanout, self._replay_cache, self._read_slots)
            self._replays[subscriber] = self._start_task(self._run_replay(subscriber, replay))

    async def _run_replay(self, subscriber: Subscriber, replay: Replay) -> None:
        try:
            await replay.run()
        except BrokerError:  # no record is lost, so this is no `replay_lost`
            subscriber.sink.evict("The database is unavailable")
        finally:
            self._replays.pop(subscriber, None)
            if not self._replays:
                self._replay_cache.clear()

    def _capture_initial_points(self, subscriber: Subscriber, request: ResumeRequest, unapplied_points: Ops) -> None:
        if subscriber.initial_point_count > _MAX_INITIAL_POINTS:
            subscriber.sink.evict(f"Over {_MAX_INITIAL_POINTS} latest points were waiting unread")
            return
        try:
            request.initial_points = read_initial_points(self._domain_store, request, unapplied_points)
        except BrokerError:
            subscriber.sink.evict("The database is unavailable")
        if request.initial_points is not None:
            subscriber.initial_point_count += len(request.initial_points)

    def remove_subscriber(self, subscriber: Subscriber) -> None:
        if replay := self._replays.pop(subscriber, None):
            replay.cancel()
        for request in subscriber.resume_requests:
            for subscription_key in request.subscription_keys:
                self._fanout.adjust_watch_count(subscription_key, -1)
        subscriber.resume_requests.clear()
        self._fanout.remove(subscriber)
        self._subscribers_with_cursor.discard(subscriber)

    def send_idle_heads(self) -> None:
        """Call every second. It advances idle cursors, which other Groups' traffic would push out of the window."""
        for subscriber in list(self._subscribers_with_cursor):
            subscriber.idle_seconds += 1
            if subscriber.idle_seconds > _HEAD_AFTER_IDLE_SECONDS and not subscriber.resume_requests:
                subscriber.idle_seconds = 0
                subscriber.sink.notify(ServerOp.HEAD, seq=self._domain_store.journal.end.seq)

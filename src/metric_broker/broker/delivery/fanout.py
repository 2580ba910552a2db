"""Live delivery within one Domain: for each commit, one encoding pass per encoder and one write per connection."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from metric_broker.broker.delivery.subscriber import (
    GROUP_SUBSCRIPTION_FLAG,
    Encoder,
    Subscriber,
    SubscriptionSet,
    get_subscription_group,
)
from metric_broker.kernels.decorators import Ints, kernel
from metric_broker.model.addresses import MAX_GROUP, get_group
from metric_broker.model.batch import Ops, compute_frame_numbers
from metric_broker.model.numbers import MAX
from metric_broker.model.ops import MeasKind

Span = tuple[int, int]
_Matches = Iterable[tuple[tuple[Span, ...], Iterable[Subscriber]]]
_SubscribersBySpans = defaultdict[tuple[Span, ...], list[Subscriber]]
_ROW_BITS = 30
_ROWS_PER_ENCODING = 100_000
_MIN_BROADCAST_SUBSCRIBERS = 8
_GROUP_COUNT = MAX_GROUP + 1


class PointIndex:
    """Maps each subscription key to its points, as a span of one array of row numbers."""

    def __init__(self, points: Ops, watch_counts: Ints) -> None:
        self._points = points
        entries = np.empty(2 * len(points), np.int64)
        self._rows = entries[: _list_watched_keys(points, watch_counts, entries)]
        self._rows.sort()
        keys, starts = np.empty(len(self._rows), np.int64), np.empty(len(self._rows) + 1, np.int64)
        key_count = _split_entries(self._rows, keys, starts)
        self.spans = dict(zip(keys[:key_count].tolist(), pairwise(starts[: key_count + 1].tolist()), strict=True))

    def find_spans(self, subscriptions: SubscriptionSet) -> list[Span]:
        intervals = [(key, subscriptions.active[key], MAX) for key in self.spans.keys() & subscriptions.active.keys()]
        intervals += subscriptions.ended
        spans = [self._clip_span(self.spans[key], *seqs) for key, *seqs in intervals if key in self.spans]
        return [span for span in spans if span[0] < span[1]]

    @cached_property
    def _seqs(self) -> Ints:
        return self._points["seq"].take(self._rows)

    def _clip_span(self, span: Span, after_seq: int, last_seq: int) -> Span:
        seqs = self._points["seq"]
        if after_seq < seqs[0] and last_seq >= seqs[-1]:
            return span
        start, stop = self._seqs[slice(*span)].searchsorted((after_seq, last_seq), "right").tolist()
        return span[0] + start, span[0] + stop

    def collect_rows(self, spans: tuple[Span, ...]) -> Ints:
        """Return the rows of `spans` in seq order, without duplicates."""
        if len(spans) == 1:
            return self._rows[spans[0][0] : spans[0][1]]
        rows = np.sort(np.concatenate([self._rows[:0], *(self._rows[start:stop] for start, stop in spans)]))
        return rows.compress(np.diff(rows, prepend=-1) != 0)


class Fanout:
    def __init__(self) -> None:
        self._subscribers_by_key: dict[int, set[Subscriber]] = {}
        self._changed_subscribers: set[Subscriber] = set()
        """Those with a subscription that starts or ends inside the commit being delivered."""
        self._watch_counts = np.zeros(2 * _GROUP_COUNT, np.int64)
        """For each Group, the number of subscriptions to an address in it; then, of those to the whole Group."""

    def list_subscribers(self) -> set[Subscriber]:
        return set().union(*self._subscribers_by_key.values())

    def build_index(self, points: Ops) -> PointIndex:
        return PointIndex(points, self._watch_counts)

    def adjust_watch_count(self, subscription_key: int, delta: int) -> None:
        """Only watched subscription keys appear in a `PointIndex`."""
        offset = _GROUP_COUNT if subscription_key & GROUP_SUBSCRIPTION_FLAG else 0
        self._watch_counts[offset + get_subscription_group(subscription_key)] += delta

    def subscribe(self, subscriber: Subscriber, subscription_key: int, after_seq: int) -> None:
        if subscription_key not in subscriber.subscriptions.active:
            subscriber.subscriptions.active[subscription_key] = after_seq
            self._subscribers_by_key.setdefault(subscription_key, set()).add(subscriber)
            self._changed_subscribers.add(subscriber)
            self.adjust_watch_count(subscription_key, 1)

    def unsubscribe(self, subscriber: Subscriber, subscription_key: int, last_seq: int) -> None:
        subscriptions = subscriber.subscriptions
        if subscription_key in subscriptions.active:
            subscriptions.ended.append((subscription_key, subscriptions.active.pop(subscription_key), last_seq))
            self._subscribers_by_key[subscription_key].remove(subscriber)
            if not self._subscribers_by_key[subscription_key]:
                del self._subscribers_by_key[subscription_key]
            self._changed_subscribers.add(subscriber)

    def discard_ended(self, subscriber: Subscriber) -> None:
        for subscription_key, _, _ in subscriber.subscriptions.ended:
            self.adjust_watch_count(subscription_key, -1)
        subscriber.subscriptions.ended.clear()

    def remove(self, subscriber: Subscriber) -> None:
        for subscription_key in list(subscriber.subscriptions.active):
            self.unsubscribe(subscriber, subscription_key, 0)
        self.discard_ended(subscriber)
        self._changed_subscribers.discard(subscriber)

    def deliver(self, points: Ops) -> None:
        """Call after each batch of subscription changes too, even with no points."""
        changed_subscribers, self._changed_subscribers = self._changed_subscribers, set()
        if len(points) and (self._subscribers_by_key or changed_subscribers):
            index = self.build_index(points)
            _write_measurements(points, index, self._match_subscribers(index, changed_subscribers))
        for subscriber in changed_subscribers:
            if not subscriber.resume_requests:
                self.discard_ended(subscriber)

    def _match_subscribers(self, index: PointIndex, changed_subscribers: set[Subscriber]) -> _Matches:
        keys = index.spans.keys() & self._subscribers_by_key.keys()
        if len(keys) == 1 and not changed_subscribers:
            return [((index.spans[key],), self._subscribers_by_key[key]) for key in keys]
        spans: defaultdict[Subscriber, list[Span]] = defaultdict(list)
        for subscription_key in keys:
            span = index.spans[subscription_key]
            for subscriber in self._subscribers_by_key[subscription_key]:
                spans[subscriber].append(span)
        spans.update({subscriber: index.find_spans(subscriber.subscriptions) for subscriber in changed_subscribers})
        return ((tuple(own_spans), (subscriber,)) for subscriber, own_spans in spans.items() if own_spans)


def _write_measurements(points: Ops, index: PointIndex, matches: _Matches) -> None:
    # Subscribers with the same encoder and spans share the encoded bytes.
    receivers: defaultdict[Encoder, _SubscribersBySpans] = defaultdict(lambda: defaultdict(list))
    for spans, matched_subscribers in matches:
        encoder = None
        for subscriber in matched_subscribers:
            if not subscriber.resume_requests:
                if subscriber.sink.encoder is not encoder:
                    subscribers = receivers[encoder := subscriber.sink.encoder][spans]
                subscribers.append(subscriber)
    for encode, subscribers_by_spans in receivers.items():
        for row_sets, subscriber_lists in _split_into_batches(index, subscribers_by_spans):
            rows, bounds, selected = np.concatenate(row_sets), np.array([0, *accumulate(map(len, row_sets))]), points
            if len(rows) < len(points):
                selected, rows = points.take(rows), np.arange(len(rows))
            encoded = encode(selected, MeasKind.CHANGE, compute_frame_numbers(selected), rows, bounds)
            for data, subscribers in zip(encoded, subscriber_lists, strict=True):
                _write_to_subscribers(subscribers, data)


def _write_to_subscribers(subscribers: list[Subscriber], data: bytes) -> None:
    for subscriber in subscribers:
        subscriber.idle_seconds = 0
    if len(subscribers) >= _MIN_BROADCAST_SUBSCRIBERS:
        subscribers[0].sink.broadcast([subscriber.sink for subscriber in subscribers], data)
    else:
        for subscriber in subscribers:
            subscriber.sink.write(data)


def _split_into_batches(
    index: PointIndex, subscribers_by_spans: Mapping[tuple[Span, ...], list[Subscriber]]
) -> Iterator[tuple[list[Ints], list[list[Subscriber]]]]:
    """Yield as many row sets as can be encoded at once in bounded memory, with the subscribers of each."""
    row_sets, subscriber_lists, row_count = [], [], 0
    for spans, subscribers in subscribers_by_spans.items():
        row_sets.append(index.collect_rows(spans))
        subscriber_lists.append(subscribers)
        if (row_count := row_count + len(row_sets[-1])) >= _ROWS_PER_ENCODING:
            yield row_sets, subscriber_lists
            row_sets, subscriber_lists, row_count = [], [], 0
    if row_sets:
        yield row_sets, subscriber_lists


@kernel
def _list_watched_keys(points: Ops, watch_counts: Ints, entries: Ints) -> int:
    count = 0
    for row in range(len(points)):
        address = points[row]["address"]
        group = get_group(address)
        if watch_counts[group]:
            entries[count], count = address << _ROW_BITS | row, count + 1
        if watch_counts[_GROUP_COUNT + group]:
            entries[count], count = (GROUP_SUBSCRIPTION_FLAG | group) << _ROW_BITS | row, count + 1
    return count


@kernel
def _split_entries(entries: Ints, keys: Ints, starts: Ints) -> int:
    """Reduce sorted `entries` to their rows. List each distinct key with its start, and return their count."""
    count = 0
    for index in range(len(entries)):
        key = entries[index] >> _ROW_BITS
        entries[index] &= (1 << _ROW_BITS) - 1
        if not count or key != keys[count - 1]:
            keys[count], starts[count], count = key, index, count + 1
    starts[count] = len(entries)
    return count

"""Finds the subscribers of a batch of messages. The work per subscriber doesn't grow with the batch."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from operator import itemgetter
from typing import NamedTuple

from metric_broker.model.topics import FilterTrie
from metric_broker.server.mqtt.memo import Memo
from metric_broker.server.mqtt.state.messages import Delivery, MessageBatch
from metric_broker.server.mqtt.state.queue import DeliveryGroup
from metric_broker.server.mqtt.state.session import Session
from metric_broker.wire.mqtt.decoder import Subscription

SHARE_PREFIX = "$share/"
_MAX_CACHED_TOPICS = 100_000
_MAX_CACHED_TARGETS = 1_000_000


def strip_share_prefix(subscription_filter: str) -> str:
    return subscription_filter.split("/", 2)[2] if subscription_filter.startswith(SHARE_PREFIX) else subscription_filter


class _Options(NamedTuple):
    """A session's matching subscriptions, combined: it gets one copy of a message."""

    qos: int
    retain_as_published: bool
    identifiers: tuple[int, ...]


def _combine_options(subscriptions: Collection[Subscription]) -> _Options:
    return _Options(
        max(subscription.qos for subscription in subscriptions),
        any(subscription.retain_as_published for subscription in subscriptions),
        tuple(sorted(subscription.identifier for subscription in subscriptions if subscription.identifier)),
    )


@dataclass(slots=True, eq=False)
class _Route:
    """The subscribers of all topics that match the same filters."""

    sessions_by_options: defaultdict[_Options, list[Session]] = field(default_factory=lambda: defaultdict(list))
    no_local_targets: list[tuple[Session, _Options, _Options | None]] = field(default_factory=list)
    """Each with its options for the messages of others, and for its own."""
    share_groups: dict[str, list[tuple[Session, _Options]]] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class _Selection:
    indexes: list[int]
    options: _Options


class Router:
    """A filter is indexed as its intersection with the session's claims, so routing needs no permission check."""

    def __init__(self) -> None:
        self.filter_count = 0
        self.share_counters: dict[str, int] = {}
        """For each shared subscription, the number of messages so far, which selects the next member."""
        self._share_member_counts = Counter[str]()
        self._trie = FilterTrie[str]()
        self._subscribers: dict[str, dict[tuple[Session, str], Subscription]] = {}
        self._routes_by_topic = Memo(self._find_route)
        self._routes_by_filters = Memo(self._build_route)
        self._cached_target_count = 0

    def add_subscription(self, session: Session, subscription: Subscription, filters: tuple[str, ...]) -> None:
        self.remove_subscription(session, subscription.filter)
        session.routed_filters[subscription.filter] = filters
        for topic_filter in filters:
            if topic_filter not in self._subscribers:
                self._subscribers[topic_filter] = {}
                self._trie.insert(topic_filter, topic_filter)
            self._subscribers[topic_filter][session, subscription.filter] = subscription
        self._update_counts(session, subscription.filter, filters, 1)

    def remove_subscription(self, session: Session, subscription_filter: str) -> None:
        if (filters := session.routed_filters.pop(subscription_filter, None)) is None:
            return
        for topic_filter in filters:
            del self._subscribers[topic_filter][session, subscription_filter]
            if not self._subscribers[topic_filter]:
                del self._subscribers[topic_filter]
                self._trie.remove(topic_filter)
        self._update_counts(session, subscription_filter, filters, -1)

    def _update_counts(self, session: Session, subscription_filter: str, filters: tuple[str, ...], sign: int) -> None:
        session.routed_filter_count += sign * max(len(filters), 1)
        self.filter_count += sign * max(len(filters), 1)
        if subscription_filter.startswith(SHARE_PREFIX):
            self._share_member_counts[subscription_filter] += sign
            if not self._share_member_counts[subscription_filter]:
                del self._share_member_counts[subscription_filter]
                self.share_counters.pop(subscription_filter, None)
        self._clear_routes()

    def _clear_routes(self) -> None:
        self._routes_by_topic.clear()
        self._routes_by_filters.clear()
        self._cached_target_count = 0

    def _find_route(self, topic: str) -> _Route | None:
        return self._routes_by_filters[tuple(self._trie.find_matches(topic))]

    def _build_route(self, filters: tuple[str, ...]) -> _Route | None:
        if not filters:
            return None
        route, matches = _Route(), defaultdict[Session, dict[str, Subscription]](dict)
        members_by_share = defaultdict[str, dict[Session, _Options]](dict)
        for topic_filter in filters:
            self._cached_target_count += len(self._subscribers[topic_filter])
            for (session, subscription_filter), subscription in self._subscribers[topic_filter].items():
                if subscription_filter.startswith(SHARE_PREFIX):
                    members_by_share[subscription_filter][session] = _combine_options([subscription])
                else:
                    matches[session][subscription_filter] = subscription
        for session, subscriptions in matches.items():
            options = _combine_options(subscriptions.values())
            local = [subscription for subscription in subscriptions.values() if not subscription.no_local]
            if len(local) == len(subscriptions):
                route.sessions_by_options[options].append(session)
            else:
                route.no_local_targets.append((session, options, _combine_options(local) if local else None))
        # Sorted, because every node must select the same member.
        for name, members in sorted(members_by_share.items()):
            route.share_groups[name] = sorted(members.items(), key=lambda member: member[0].id)
        return route

    def route_messages(self, batch: MessageBatch, start: int, stop: int) -> Iterator[tuple[Session, DeliveryGroup]]:
        """Yield what each session gets of the messages from `start` to `stop`, in order."""
        if not self._subscribers:
            return
        if len(self._routes_by_topic) > _MAX_CACHED_TOPICS or self._cached_target_count > _MAX_CACHED_TARGETS:
            self._clear_routes()
        routes = list(map(self._routes_by_topic.__getitem__, batch.topics[start:stop]))
        indexes_by_route = defaultdict[_Route, list[int]](list)
        for index, route in zip(compress(range(start, stop), routes), filter(None, routes), strict=True):
            indexes_by_route[route].append(index)
        selections = defaultdict[Session, list[_Selection]](list)
        for route, indexes in indexes_by_route.items():
            self._select_messages(route, indexes, batch, selections)
        groups = Memo(partial(_build_group, batch))
        for session, session_selections in selections.items():
            if session.link or session.data.is_durable:
                yield session, groups[tuple(session_selections)]

    def _select_messages(
        self, route: _Route, indexes: list[int], batch: MessageBatch, selections: defaultdict[Session, list[_Selection]]
    ) -> None:
        for options, sessions in route.sessions_by_options.items():
            selection = _Selection(indexes, options)
            for session in sessions:
                selections[session].append(selection)
        for session, options, own_options in route.no_local_targets:
            publishers = batch.session_ids
            selections[session].append(_Selection([i for i in indexes if publishers[i] != session.id], options))
            if own_options:
                selections[session].append(_Selection([i for i in indexes if publishers[i] == session.id], own_options))
        for name, all_members in route.share_groups.items():
            members = [member for member in all_members if member[0].data.connection_id is not None] or all_members
            counter = self.share_counters.get(name, 0)
            self.share_counters[name] = counter + len(indexes)
            for offset in range(min(len(members), len(indexes))):
                session, options = members[(counter + offset) % len(members)]
                selections[session].append(_Selection(indexes[offset :: len(members)], options))


def _build_group(batch: MessageBatch, selections: tuple[_Selection, ...]) -> DeliveryGroup:
    matches = [(index, selection.options) for selection in selections for index in selection.indexes]
    if len(selections) > 1:
        matches.sort(key=itemgetter(0))
    deliveries = []
    for index, (qos, retain_as_published, identifiers) in matches:
        message = batch.get_message(index)
        deliveries.append(Delivery(message, min(message.qos, qos), retain_as_published and message.retain, identifiers))
    return DeliveryGroup(deliveries)

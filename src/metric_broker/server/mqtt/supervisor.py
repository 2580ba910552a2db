"""The periodic work of a Domain's MQTT state: claims, lost nodes, expiry, audit entries and checkpoints."""

import asyncio
from contextlib import suppress

import numpy as np

from metric_broker.broker.broker import Broker
from metric_broker.broker.write.audit_events import build_change_event
from metric_broker.model.claims import Permissions
from metric_broker.model.errors import BrokerError
from metric_broker.model.ops import OpType
from metric_broker.server.mqtt.domain import MqttDomain
from metric_broker.server.mqtt.state import checkpoint, events

_TICK_SECONDS = 1
_HEARTBEAT_SECONDS = 5
_NODE_TIMEOUT_SECONDS = 15
_CHECKPOINT_SECONDS = 10
_CHECKPOINT_CHANGE_COUNT = 2000
"""Checkpoint early from this many changed rows on, so that no transaction delays commits for long."""
_NO_PERMISSIONS = Permissions(())


class Supervisor:
    def __init__(self, broker: Broker, domain: MqttDomain, discarded_node_ids: set[int]) -> None:
        """`discarded_node_ids` are known to have no connections left, so they are dropped without a timeout."""
        self._broker, self._domain, self._discarded_node_ids = broker, domain, discarded_node_ids
        self._checked_permissions: dict[int, Permissions] = {}
        """By key id: those that all of the key's sessions are known to obey."""
        self._seconds_since_checkpoint = 0

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._domain.trim_caches()
            self._log_errors()
            with suppress(BrokerError):  # the committer reports an unavailable database
                await self.submit_due_events()
                await self._write_due_checkpoint()

    async def submit_due_events(self) -> None:
        domain = self._domain
        if self._broker.committer.get_health_error():
            # No other node can be heard either.
            domain.replica.silent_seconds.clear()
            domain.request_commit()
            return
        # First, so that no will is published whose key has lost the claim for it.
        await self._restrict_sessions()
        self._check_nodes()
        if domain.state.has_expired_items(domain.clock()):
            domain.submit_event(events.Expire())
        if domain.pending_events or domain.state.scanner.sessions:
            domain.request_commit()

    async def _restrict_sessions(self) -> None:
        key_ids = list(self._domain.state.sessions_by_key)
        self._checked_permissions = {i: self._checked_permissions[i] for i in key_ids if i in self._checked_permissions}
        if suspect_ids := [key_id for key_id in key_ids if self._has_excess_claims(key_id)]:
            # A session that another node accepted may be newer than this node's copy of its key.
            await asyncio.to_thread(self._broker.store.registry.refresh)
            for key_id in filter(self._has_excess_claims, suspect_ids):
                topics = self._get_permissions(key_id).topics
                self._domain.submit_event(events.RestrictKey(key_id, topics["S"].filters, topics["P"].filters))

    def _get_permissions(self, key_id: int) -> Permissions:
        return self._broker.credentials.get_key_permissions(self._domain.name, key_id) or _NO_PERMISSIONS

    def _has_excess_claims(self, key_id: int) -> bool:
        permissions = self._get_permissions(key_id)
        if self._checked_permissions.get(key_id) is permissions:
            return False
        sessions = self._domain.state.sessions_by_key.get(key_id, {}).values()
        readable, writable = permissions.topics["S"], permissions.topics["P"]
        if (
            not (readable or writable)
            or not all(map(readable.covers, {session.readable_topics for session in sessions}))
            or any(session.data.will and session.data.will.topic not in writable for session in sessions)
        ):
            return True
        self._checked_permissions[key_id] = permissions
        return False

    def _check_nodes(self) -> None:
        """A node with connections writes a record every few seconds. The others drop one that has stopped."""
        domain, silent_seconds = self._domain, self._domain.replica.silent_seconds
        has_other_nodes = self._broker.store.has_other_nodes
        for node_id in list(domain.state.connection_counts):
            seconds = silent_seconds[node_id] = silent_seconds.get(node_id, 0) + _TICK_SECONDS
            if node_id == domain.node_id:
                if has_other_nodes and seconds >= _HEARTBEAT_SECONDS:
                    domain.submit_event(events.Expire())
            elif not has_other_nodes or node_id in self._discarded_node_ids or seconds >= _NODE_TIMEOUT_SECONDS:
                domain.submit_event(events.DropNode(node_id))

    def _log_errors(self) -> None:
        counts = self._domain.audit_counts
        if counts:
            audit_events = np.concatenate(
                [build_change_event(key_id, OpType.PUB, group, None, code) for key_id, group, code in counts]
            )
            audit_events["count"] = list(counts.values())
            counts.clear()
            self._broker.audit.enqueue_events(self._domain.name, audit_events)

    async def _write_due_checkpoint(self) -> None:
        self._seconds_since_checkpoint += _TICK_SECONDS
        is_large = checkpoint.count_changes(self._domain.state) >= _CHECKPOINT_CHANGE_COUNT
        if is_large or self._domain.replica.is_checkpoint_due or self._seconds_since_checkpoint >= _CHECKPOINT_SECONDS:
            self._seconds_since_checkpoint = 0
            await self._domain.replica.write_checkpoint()

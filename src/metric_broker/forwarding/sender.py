"""The site's side of one forward: sends settings, then history, then live points, one batch at a time."""

import asyncio
import logging
import time
from itertools import batched
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from metric_broker.forwarding.backlog import CORRUPT_PREFIX, Backlog, PendingPoints
from metric_broker.forwarding.codec import encode_points
from metric_broker.forwarding.link import Link
from metric_broker.forwarding.progress import ProgressTracker
from metric_broker.forwarding.protocol import Batch, ForwardedTag, Reply
from metric_broker.kernels.decorators import Ints
from metric_broker.kernels.hash_table import find_distinct
from metric_broker.model import limits
from metric_broker.model.addresses import get_group
from metric_broker.model.errors import BrokerError, ConflictError, UnavailableError
from metric_broker.model.numbers import MAX, MIN
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.forwarding import state
from metric_broker.store.forwarding.documents import Forward
from metric_broker.store.forwarding.routes import get_identity, get_route_index
from metric_broker.store.forwarding.state import Cursor, SettingsPosition, Span
from metric_broker.store.metadata.staging_tags import mask_staging_tags
from metric_broker.store.store import Store

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
"""Live points wait at most this long, so that a busy site sends few, large batches."""
_HEARTBEAT_SECONDS = 5
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.1, 5
_MIN_BATCH_POINTS = _POINTS_PER_TAG = 100
_HELD_ADDRESSES_PER_RETRY = 200


class _CursorMovedError(Exception):
    """The centre's last batch is not the expected one. The progress has been adjusted to that."""


class ForwardSender:
    def __init__(self, store: Store, domain_store: DomainStore, forward: Forward, tracker: ProgressTracker) -> None:
        self._store, self._domain_store, self._domain = store, domain_store, domain_store.domain
        self._forward, self._tracker, self._link = forward, tracker, Link(forward)
        self._backlog = Backlog(domain_store, forward.groups, store.replay_window_bytes)
        self._identity, self._receiver = get_identity(self._domain) or "", ""
        self._batch_size = limits.FORWARD_BATCH_POINTS
        self._retry_seconds: float = _MIN_RETRY_SECONDS
        self._sent_version = -1
        """The Domain's version at which all settings had been sent."""
        self._centre_seq = 0
        self._is_first_contact = True
        self._held_retry_queue: list[int] = []
        self._contacted_at = self._retried_held_at = 0.0

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._collect_journal_into_spans()
                    await self._send_batch()
                    await self._send_continuously()
                except _CursorMovedError:
                    continue
                except BrokerError as error:
                    self._tracker.set_error(str(error))
                    # A link that breaks every few kilobytes still lets small batches through.
                    self._batch_size = max(self._batch_size // 2, _MIN_BATCH_POINTS)
                    await asyncio.sleep(self._retry_seconds)
                    self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)
        finally:
            await self._link.close()

    async def _send_continuously(self) -> None:
        tracker, journal = self._tracker, self._domain_store.journal
        self._retried_held_at = 0
        while True:
            started_at, end_seq = self._store.clock(), journal.end.seq
            await self._collect_journal_into_spans()
            pending = await self._read_pending_points()
            # After the read, so that no point arrives before its Tag's source and texts.
            await self._send_changed_settings()
            if pending:
                await self._send_points(pending)
            if len(tracker.held_addresses) and time.monotonic() - self._retried_held_at > _HEARTBEAT_SECONDS:
                await self._retry_held_addresses()
            if time.monotonic() - self._contacted_at > _HEARTBEAT_SECONDS:
                await self._send_batch()
            tracker.set_error(None)
            self._retry_seconds = _MIN_RETRY_SECONDS
            if not tracker.progress.spans and (tracker.progress.seq or 0) >= end_seq:
                tracker.mark_synced(started_at)
                await asyncio.sleep(_POLL_SECONDS)

    # Batches

    async def _send_batch(self, seq: int | None = None, **fields: Any) -> Reply:
        """Send a batch after which the progress is at `seq`. Without `fields`, only check the centre's cursor."""
        previous_id, seq = self._tracker.progress.batch_id, seq or self._tracker.progress.seq or 0
        # Ids follow the clock, so that none is used again after either side has been restored from a backup.
        batch_id = max(previous_id + 1, self._store.clock())
        groups = self._forward.groups.to_text()
        reply = await self._link.send(
            Batch(1, self._identity, self._forward.id, groups, previous_id, batch_id, seq, **fields)
        )
        if reply.receiver == self._identity:
            raise ConflictError("The URL and the remote Domain lead back to this Domain")
        self._receiver, self._contacted_at = reply.receiver, time.monotonic()
        if reply.cursor.batch_id == batch_id:
            self._tracker.update(batch_id=batch_id, seq=seq)
            self._batch_size = min(2 * self._batch_size, limits.FORWARD_BATCH_POINTS)
        elif reply.cursor.batch_id != previous_id:
            await self._adopt_cursor(reply.cursor)
            raise _CursorMovedError
        elif fields and not reply.held:
            raise UnavailableError("The centre did not store a batch")
        return reply

    async def _adopt_cursor(self, cursor: Cursor) -> None:
        progress = self._tracker.progress
        if cursor.batch_id > progress.batch_id:
            # A reply was lost, or this server crashed before it saved its progress.
            seq, self._centre_seq = progress.seq or 0, cursor.seq
            if cursor.seq > seq and await asyncio.to_thread(self._domain_store.journal.can_resume_from, cursor.seq):
                seq = cursor.seq
            # That batch may have released a held address or finished a span, which is then merely done again.
            self._tracker.update(batch_id=cursor.batch_id, seq=seq)
            return
        log.warning(
            "Domain %s: %s has lost batches, as after a restore: sending again", self._domain.name, self._forward.url
        )
        if cursor.batch_id and cursor.batch_id >= progress.history_batch_id:
            progress = replace(progress, seq=cursor.seq)
        else:
            progress = await asyncio.to_thread(self._backlog.restart, progress)
        await self._tracker.save(replace(progress, batch_id=cursor.batch_id, settings_position=SettingsPosition()))
        self._sent_version = -1

    def _find_origins(self, addresses: Ints) -> tuple[NDArray[np.bool_], Ints, list[str]]:
        """Return which addresses may go to this centre, each one's index among the origins, and those."""
        index = get_route_index(self._domain)
        route_indexes = index.find(addresses)
        used = find_distinct(route_indexes)
        routes, indexes = [index.routes[number] for number in used.tolist()], used.searchsorted(route_indexes)
        # What came from the centre, or through it, would only echo.
        is_echo = np.array([bool(route and self._receiver in (route.origin, route.sender)) for route in routes], bool)
        is_sent = ~is_echo[indexes] & ~mask_staging_tags(self._domain.tags, addresses)
        return is_sent, indexes, [route.origin if route else self._identity for route in routes]

    def _is_held(self, addresses: Ints) -> NDArray[np.bool_]:
        held = self._tracker.held_addresses
        return held.searchsorted(addresses, "right") > held.searchsorted(addresses)

    # Points

    async def _collect_journal_into_spans(self) -> None:
        progress, backlog = self._tracker.progress, self._backlog
        if progress.seq is None:
            await self._tracker.save(await asyncio.to_thread(backlog.restart, progress))
        elif progress.seq < self._domain_store.journal.end.seq and await asyncio.to_thread(
            backlog.must_fold, progress, self._store.clock()
        ):
            await self._tracker.save(await asyncio.to_thread(backlog.fold, progress))

    async def _read_pending_points(self) -> PendingPoints | None:
        while (progress := self._tracker.progress).spans or progress.seq != self._domain_store.journal.end.seq:
            if pending := await asyncio.to_thread(self._backlog.read_points, progress, self._batch_size):
                if self._store.database.is_remote:  # another node may have written their settings and routes
                    await asyncio.to_thread(self._store.registry.load_domain, self._domain.name)
                return pending
            await self._tracker.save(await asyncio.to_thread(self._backlog.restart, progress))
        return None

    async def _send_points(self, pending: PendingPoints) -> None:
        tracker = self._tracker
        if pending.corrupt:
            await tracker.save(held=pending.corrupt)
        is_history = pending.is_history or (tracker.progress.seq or 0) < self._centre_seq
        while fields := await asyncio.to_thread(self._encode_points, pending):
            if not (reply := await self._send_batch(pending.seq, is_history=is_history, **fields)).held:
                break
            await tracker.save(held=reply.held)
        tracker.update(seq=pending.seq, spans=pending.spans)
        if pending.is_history:
            tracker.update(history_batch_id=tracker.progress.batch_id)

    def _encode_points(self, pending: PendingPoints) -> dict[str, Any]:
        """Return the fields of a batch, or none if there is nothing to send."""
        is_sent, origin_indexes, origins = self._find_origins(pending.points.addresses)
        is_sent &= ~self._is_held(pending.points.addresses)
        if not is_sent.any():
            return {}
        return {
            "origins": origins,
            "points": encode_points(pending.points.filter_series(is_sent), origin_indexes[is_sent]),
        }

    # Settings

    async def _send_changed_settings(self) -> None:
        if (version := self._domain.version) == self._sent_version:
            return
        while changes := await asyncio.to_thread(self._read_changed_tags, version):
            for addresses in batched(changes[0].tolist(), self._batch_size // _POINTS_PER_TAG, strict=False):
                if held := await self._send_tags(np.array(addresses)):
                    await self._tracker.save(held=held)
            self._tracker.update(settings_position=changes[1])
        self._sent_version = version

    def _read_changed_tags(self, max_version: int) -> tuple[Ints, SettingsPosition] | None:
        """Return the next addresses whose settings or discrimination changed, and the position after them."""
        after, max_count = self._tracker.progress.settings_position, self._batch_size // _POINTS_PER_TAG
        rows = state.read_changed_settings(self._store.database, self._domain.id, after, max_version, max_count)
        if not rows:
            return None
        changed = [int(row.name) for row in rows if row.kind == "tag"]
        if names := [msgspec.json.decode(row.name) for row in rows if row.kind != "tag"]:
            changed += self._domain.tags.find_by_field("discrimination", names).tolist()
        addresses = find_distinct(np.array(changed, np.int64))
        return addresses[self._forward.groups.mask(get_group(addresses)) & ~self._is_held(addresses)], rows[-1]

    async def _send_tags(self, addresses: Ints) -> state.Held:
        fields = await asyncio.to_thread(self._encode_tags, addresses)
        return (await self._send_batch(**fields)).held if fields["tags"] else {}

    def _encode_tags(self, addresses: Ints) -> dict[str, Any]:
        is_sent, origin_indexes, origins = self._find_origins(addresses)
        tags, shared = [], {}
        columns = (
            addresses[is_sent].tolist(),
            origin_indexes[is_sent].tolist(),
            self._domain.tags.get_many(addresses[is_sent]),
        )
        for address, origin_index, settings in zip(*columns, strict=True):
            linked, texts = self._domain.discriminations.get(settings.discrimination or ""), None
            if linked is None:
                settings = replace(settings, discrimination=None)
            elif linked.address is None:
                shared[settings.discrimination] = linked.items
            else:
                texts = linked.items
            tags.append(ForwardedTag(address, origin_index, settings, texts))
        return {"origins": origins, "tags": tags, "discriminations": shared}

    async def _retry_held_addresses(self) -> None:
        """Offer the settings of the next held addresses. One that is accepted then gets all of its history."""
        tracker = self._tracker
        if not self._held_retry_queue:
            # Corruption is retried only after a restart, as each attempt sends the series' readable part again.
            held = tracker.list_held()
            self._held_retry_queue = sorted(
                address for address, reason in held if self._is_first_contact or not reason.startswith(CORRUPT_PREFIX)
            )
            self._is_first_contact = False
        count = min(_HELD_ADDRESSES_PER_RETRY, self._batch_size // _POINTS_PER_TAG)
        addresses, self._held_retry_queue = self._held_retry_queue[:count], self._held_retry_queue[count:]
        still_held = await self._send_tags(np.array(addresses, np.int64))
        if released := set(addresses) - still_held.keys():
            spans = [*tracker.progress.spans, *(Span(address, address, MIN, MAX) for address in sorted(released))]
            progress = replace(tracker.progress, spans=spans, history_batch_id=tracker.progress.batch_id)
            await tracker.save(progress, released=released)
        else:
            self._retried_held_at = time.monotonic()

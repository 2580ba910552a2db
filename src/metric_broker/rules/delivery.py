"""Sends each channel's queued notifications in order, independently of the other channels."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from metric_broker.model import limits
from metric_broker.model.times import MINUTE, SECOND, Clock
from metric_broker.rules.channels import CHANNELS, ChannelState, DeliveryError, send_notification
from metric_broker.store.database.interface import Row
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.rule_tables import RuleTables

log = logging.getLogger(__name__)

_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = SECOND, MINUTE

type UnrecordedDeliveries = dict[tuple[str, str], Row]
"""By Domain and channel, a notification that was accepted, but could not be removed from its queue.

It outlives the senders, which are restarted every second while writes fail, and would each send it again.
"""


class ChannelSender:
    def __init__(
        self, domain: Domain, name: str, tables: RuleTables, clock: Clock, unrecorded_deliveries: UnrecordedDeliveries
    ) -> None:
        self._unrecorded_deliveries = unrecorded_deliveries
        self._domain, self._name, self._tables, self._clock = domain, name, tables, clock
        self._state: ChannelState | None = None
        self._has_work = asyncio.Event()
        self._retry_delay = self._failed_at = 0
        # A thread of its own, which a receiver that hangs cannot take from anything else.
        self._executor = ThreadPoolExecutor(1, "notify")

    def wake(self) -> None:
        self._has_work.set()

    async def run(self) -> None:
        try:
            while True:
                self._has_work.clear()
                is_empty = await self.send_queued()
                retry_seconds = (self._failed_at + self._retry_delay - self._clock()) / SECOND
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_work.wait(), None if is_empty else retry_seconds)
        finally:
            self._executor.shutdown(wait=False)

    async def send_queued(self) -> bool:
        """Send notifications until one must wait for a retry. Return whether the queue is empty."""
        while not 0 <= self._clock() - self._failed_at < self._retry_delay:
            if (row := await asyncio.to_thread(self._tables.read_next_notification, self._name)) is None:
                return True
            await self._try_delivery(row)
        return False

    async def _try_delivery(self, row: Row) -> None:
        (_, created_at, body), key = row, (self._domain.name, self._name)
        channel, error = self._domain.get_documents(CHANNELS).get(self._name), None
        try:
            if channel and self._unrecorded_deliveries.get(key) != row:
                await send_notification(self._name, channel, body, self._executor)
                self._unrecorded_deliveries[key] = row
        except DeliveryError as delivery_error:
            error = str(delivery_error)
        now, state = self._clock(), self._state or await asyncio.to_thread(self._read_state)
        if error and not state.last_error:
            log.warning(
                "Domain %s: the channel %r fails, and will be retried: %s", self._domain.name, self._name, error
            )
        is_expired = error is not None and now - created_at > limits.NOTIFICATION_RETRY_SECONDS * SECOND
        if is_expired:
            log.error(
                "Domain %s: the channel %r dropped a notification after its last retry", self._domain.name, self._name
            )
        is_finished = is_expired or not error
        self._state = ChannelState(error, state.last_success if error or not channel else now)
        self._failed_at = now
        self._retry_delay = 0 if is_finished else min(max(2 * self._retry_delay, _MIN_RETRY_DELAY), _MAX_RETRY_DELAY)
        if is_finished or self._state != state:
            encoded_state = msgspec.json.encode(self._state).decode()
            await asyncio.to_thread(
                self._tables.record_attempt, self._name, encoded_state, row if is_finished else None
            )
            self._unrecorded_deliveries.pop(key, None)

    def _read_state(self) -> ChannelState:
        return msgspec.json.decode(self._tables.read_channel_states().get(self._name, "{}"), type=ChannelState)

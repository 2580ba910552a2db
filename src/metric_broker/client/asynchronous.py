"""The client for asyncio."""

# Annotations stay strings, so that `inspect.signature` does not need the lazily imported libraries.
from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Self

from metric_broker.client import points
from metric_broker.client.codec import Measurement
from metric_broker.client.endpoint import resolve_endpoint
from metric_broker.client.publish_queue import PublishQueue
from metric_broker.client.publisher import publish_batches, publish_point
from metric_broker.client.rest import RestApi
from metric_broker.client.selections import Select, is_selector, list_texts
from metric_broker.client.subscription import AsyncSubscription, OnLost
from metric_broker.client.transport import Transport
from metric_broker.client.values import X
from metric_broker.model.errors import NotFoundError

if TYPE_CHECKING:
    import pyarrow


def _run_in_thread[**P, T](
    call: Callable[Concatenate[RestApi, P], T],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]:
    @functools.wraps(call)
    async def call_in_thread(client: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(call, client._rest, *args, **kwargs)

    return call_in_thread


class AsyncClient:
    """One Domain of a broker. It connects when first needed; use it on one event loop.

    Omitted arguments come from METRIC_BROKER_URL, _DOMAIN and _KEY, and then from the local default server, whose
    admin.key is read only when there is no URL. `retry_seconds` is how long a publish retries after a disconnect.
    """

    def __init__(
        self,
        url: str | None = None,
        domain: str | None = None,
        key: str | None = None,
        *,
        ca_file: str | Path | None = None,
        timeout_seconds: float = 60,
        retry_seconds: float = 60,
    ) -> None:
        self.endpoint = resolve_endpoint(url, domain, key, ca_file, timeout_seconds)
        self.transport = Transport(self.endpoint)
        self._rest = RestApi(self.transport)
        self._publish_queue = PublishQueue(self.endpoint, retry_seconds)
        self._subscriptions: list[AsyncSubscription] = []

    async def publish(self, address: str, y: float, x: X | None = None) -> Measurement:
        """Return the point once it is stored. A `cts` point without an x gets this machine's time."""
        return await publish_point(self._publish_queue, points.build_single_point(address, y, x))

    async def publish_arrays(self, address: Any, y: Any, x: Any = None) -> int:
        """Publish columns of equal length, and return the point count. `address` is one address or a column.

        Every value is validated before any is sent. Raises PublishError, which lists the points that then failed.
        """
        return await self.publish_stream([(address, y, x)])

    async def publish_stream(self, parts: Iterable[tuple[Any, Any, Any]]) -> int:
        """As `publish_arrays` for each `(address, y, x)` of `parts`, in order and with no pause for acks between them.

        `parts` is iterated in another thread, and each part is validated when it is taken. An error ends the
        iteration, and is raised once the earlier parts have their replies.
        """
        return await publish_batches(self._publish_queue, points.build_batches_from_parts(parts))

    async def publish_frame(self, frame: Any, columns: Mapping[Any, str] | None = None, *, x: str | None = None) -> int:
        """As `publish_arrays`, for a pandas, Polars or Arrow table. Empty and NaN cells are skipped.

        `columns` maps each column to publish to its address; without it the table has `address` and `y`, like a query
        result. `x` names the column of x: by default `x`, or else a pandas index of times.
        """
        batches = await asyncio.to_thread(points.build_batches_from_frame, frame, columns, x)
        return await publish_batches(self._publish_queue, [batches])

    async def subscribe(
        self, *targets: Select, since: int | str = "now", on_lost: OnLost | None = None
    ) -> AsyncSubscription:
        """Subscribe to Groups, ranges of Groups, addresses and selectors, from `"now"`, `"latest"` or a cursor.

        A selector is resolved once, to the series that exist now.
        Where the broker cannot replay a gap, iterating raises ReplayLostError, or else calls `on_lost` with it.
        """
        texts = [text for target in targets for text in list_texts(target, "target")]
        resolved = [address for text in texts for address in await self._resolve_target(text)]
        subscription = AsyncSubscription(self.endpoint, resolved, since, on_lost)
        await subscription.start()
        self._subscriptions = [*(other for other in self._subscriptions if not other.is_closed), subscription]
        return subscription

    async def _resolve_target(self, target: str) -> list[str]:
        if not is_selector(target):
            return [target]
        if not (matches := await self.series(target)):
            raise NotFoundError(f"The selector {target} matches no series, so the subscription would stay empty")
        return [series["address"] for series in matches]

    async def raw_batches(
        self, select: Select, start: X | None = None, until: X | None = None, *, tags: Select | None = None
    ) -> AsyncIterator[pyarrow.RecordBatch]:
        """As `raw`, for more than fits in memory: Arrow record batches of one series each, as they arrive."""
        batches = self._rest.raw_batches(select, start, until, tags=tags)
        while (batch := await asyncio.to_thread(next, batches, None)) is not None:
            yield batch

    async def close(self) -> None:
        await asyncio.gather(
            self._publish_queue.close(), *(subscription.close() for subscription in self._subscriptions)
        )
        self.transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    raw = _run_in_thread(RestApi.raw)
    at = _run_in_thread(RestApi.at)
    resample = _run_in_thread(RestApi.resample)
    aggregate = _run_in_thread(RestApi.aggregate)
    plot = _run_in_thread(RestApi.plot)
    expr = _run_in_thread(RestApi.expr)
    query = _run_in_thread(RestApi.query)
    series = _run_in_thread(RestApi.series)
    snapshot = _run_in_thread(RestApi.snapshot)
    publish_together = _run_in_thread(RestApi.publish_together)
    purge = _run_in_thread(RestApi.purge)
    info = _run_in_thread(RestApi.info)
    me = _run_in_thread(RestApi.me)
    create_key = _run_in_thread(RestApi.create_key)
    list_keys = _run_in_thread(RestApi.list_keys)
    set_key = _run_in_thread(RestApi.set_key)
    revoke_key = _run_in_thread(RestApi.revoke_key)
    create_token = _run_in_thread(RestApi.create_token)
    groups = _run_in_thread(RestApi.groups)
    group = _run_in_thread(RestApi.group)
    set_group = _run_in_thread(RestApi.set_group)
    reset_group = _run_in_thread(RestApi.reset_group)
    defaults = _run_in_thread(RestApi.defaults)
    set_defaults = _run_in_thread(RestApi.set_defaults)
    preview_retention = _run_in_thread(RestApi.preview_retention)
    run_retention = _run_in_thread(RestApi.run_retention)
    tag = _run_in_thread(RestApi.tag)
    set_tag = _run_in_thread(RestApi.set_tag)
    set_tags = _run_in_thread(RestApi.set_tags)
    reset_tag = _run_in_thread(RestApi.reset_tag)
    allocate = _run_in_thread(RestApi.allocate)
    allocate_states = _run_in_thread(RestApi.allocate_states)
    discriminations = _run_in_thread(RestApi.discriminations)
    discrimination = _run_in_thread(RestApi.discrimination)
    set_discrimination = _run_in_thread(RestApi.set_discrimination)
    delete_discrimination = _run_in_thread(RestApi.delete_discrimination)
    audit = _run_in_thread(RestApi.audit)
    forwards = _run_in_thread(RestApi.forwards)
    list_rules = _run_in_thread(RestApi.list_rules)
    get_rule = _run_in_thread(RestApi.get_rule)
    set_rule = _run_in_thread(RestApi.set_rule)
    delete_rule = _run_in_thread(RestApi.delete_rule)
    list_alerts = _run_in_thread(RestApi.list_alerts)
    list_alert_history = _run_in_thread(RestApi.list_alert_history)
    list_channels = _run_in_thread(RestApi.list_channels)
    put_mapping = _run_in_thread(RestApi.put_mapping)
    list_mappings = _run_in_thread(RestApi.list_mappings)
    get_mapping = _run_in_thread(RestApi.get_mapping)
    delete_mapping = _run_in_thread(RestApi.delete_mapping)
    list_topics = _run_in_thread(RestApi.list_topics)
    list_clients = _run_in_thread(RestApi.list_clients)
    list_dashboards = _run_in_thread(RestApi.list_dashboards)
    get_dashboard = _run_in_thread(RestApi.get_dashboard)
    save_dashboard = _run_in_thread(RestApi.save_dashboard)
    delete_dashboard = _run_in_thread(RestApi.delete_dashboard)

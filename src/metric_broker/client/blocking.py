"""The client for scripts and notebooks."""

import functools
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Concatenate, Self

from metric_broker.client.asynchronous import AsyncClient
from metric_broker.client.codec import Measurement
from metric_broker.client.loop_thread import LoopThread
from metric_broker.client.rest import RestApi
from metric_broker.client.selections import Select
from metric_broker.client.subscription import AsyncSubscription, OnLost


class Subscription:
    """Yields each measurement once, and reconnects and resumes automatically. Closing it ends the iteration."""

    def __init__(self, subscription: AsyncSubscription, loop: LoopThread) -> None:
        self._subscription, self._loop = subscription, loop

    @property
    def cursor(self) -> int | None:
        """The `since` that resumes after the last measurement yielded; None while initial ones are pending."""
        return self._subscription.cursor

    def get(self, timeout_seconds: float | None = None) -> Measurement | None:
        """Return the next measurement, or None on timeout or if the subscription is closed."""
        deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
        # Taken in the caller's thread, so that there is one thread switch per message, not per measurement.
        while not self._subscription.is_closed:
            if (measurement := self._subscription.take()) is not None:
                return measurement
            remaining_seconds = None if deadline is None else max(deadline - time.monotonic(), 0)
            with suppress(CancelledError):
                if not self._loop.run(self._subscription.receive(remaining_seconds)):
                    break
        return None

    def close(self) -> None:
        if not self._subscription.is_closed:
            self._loop.run(self._subscription.close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Measurement:
        if (measurement := self.get()) is None:
            raise StopIteration
        return measurement

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _make_blocking[**P, T](
    call: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Client, P], T]:
    @functools.wraps(call)
    def call_on_loop(client: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return client._loop.run(call(client._async_client, *args, **kwargs))

    return call_on_loop


class Client(RestApi):
    """`AsyncClient` with blocking calls, and the same arguments. Threads may share it."""

    def __init__(
        self, url: str | None = None, domain: str | None = None, key: str | None = None, **options: Any
    ) -> None:
        self._async_client = AsyncClient(url, domain, key, **options)
        self._loop = LoopThread()
        self.endpoint = self._async_client.endpoint
        super().__init__(self._async_client.transport)

    publish = _make_blocking(AsyncClient.publish)
    publish_arrays = _make_blocking(AsyncClient.publish_arrays)
    publish_stream = _make_blocking(AsyncClient.publish_stream)
    publish_frame = _make_blocking(AsyncClient.publish_frame)

    def subscribe(self, *targets: Select, since: int | str = "now", on_lost: OnLost | None = None) -> Subscription:
        """As `AsyncClient.subscribe`. `on_lost` runs in the thread that iterates."""
        return Subscription(
            self._loop.run(self._async_client.subscribe(*targets, since=since, on_lost=on_lost)), self._loop
        )

    def close(self) -> None:
        self._loop.stop(self._async_client.close)
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

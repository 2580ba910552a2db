"""The event loop on which blocking clients keep their sockets.

It runs in its own thread, so that pings get their pongs while a script sleeps, and a notebook's loop is not used.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any


class LoopThread:
    """Starts when first needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._process_id = os.getpid()

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        if os.getpid() != self._process_id:
            coroutine.close()
            raise RuntimeError("A client does not survive a fork: create one in each process")
        with self._lock:
            self._running = self._running or _start_loop()
            future = asyncio.run_coroutine_threadsafe(coroutine, self._running[0])
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the coroutine must not keep running in the background.

    def stop(self, shutdown: Callable[[], Awaitable[None]]) -> None:
        with self._lock:
            if self._running is None or os.getpid() != self._process_id:
                return
            (loop, thread), self._running = self._running, None
            asyncio.run_coroutine_threadsafe(_cancel_all_tasks(shutdown), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


def _start_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="metric-broker-client", daemon=True)
    thread.start()
    return loop, thread


async def _cancel_all_tasks(shutdown: Callable[[], Awaitable[None]]) -> None:
    await shutdown()
    # So that no other thread blocks forever on a loop that has stopped.
    other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in other_tasks:
        task.cancel()
    await asyncio.gather(*other_tasks, return_exceptions=True)

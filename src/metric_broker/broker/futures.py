"""Completes futures whose waiter may have been cancelled."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

StartTask = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
"""Starts a background task whose unhandled exception stops the server."""


def resolve_future(future: asyncio.Future[Any], result: object) -> None:
    if not future.done():
        future.set_result(result)


def reject_future(future: asyncio.Future[Any], error: BaseException | None) -> None:
    if error and not future.done():
        future.set_exception(error)

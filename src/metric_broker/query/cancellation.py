"""Stops a query whose client has disconnected, or that has exceeded its deadline."""

import time
from collections.abc import Callable

from metric_broker.model import limits
from metric_broker.model.errors import LimitError, UnavailableError


class QueryCancelledError(UnavailableError):
    """Nothing is waiting for the query's result."""


class CancellationToken:
    """Cancellation is cooperative: a query calls `check` between bounded units of work, on any thread."""

    def __init__(self, is_disconnected: Callable[[], bool] = lambda: False) -> None:
        self._is_disconnected, self._is_cancelled = is_disconnected, False
        self.reset_deadline()

    def reset_deadline(self) -> None:
        """Allow `limits.QUERY_SECONDS` from now."""
        self._deadline = time.monotonic() + limits.QUERY_SECONDS

    def cancel(self) -> None:
        self._is_cancelled = True

    def check(self) -> None:
        """Raise `QueryCancelledError` after a cancellation or a disconnect, and `LimitError` after the deadline."""
        if self._is_cancelled or self._is_disconnected():
            raise QueryCancelledError("The query was cancelled")
        if time.monotonic() > self._deadline:
            raise LimitError(
                f"The query exceeded its deadline (query_seconds={limits.QUERY_SECONDS}): "
                "narrow the range, or select fewer series"
            )

"""What one query may read, and for how long."""

from collections.abc import Iterator
from typing import Any

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import Ranges
from metric_broker.model.claims import Permissions
from metric_broker.query.cancellation import CancellationToken
from metric_broker.store.batch import PointBatch
from metric_broker.store.domain_store import DomainStore

_READ_COST = 4096
"""What a read counts against `QueryContext.budget`, apart from its points."""


class BudgetExceededError(Exception):
    """The query is too costly for the event loop. Its caller restarts it in a thread."""


class QueryContext:
    def __init__(
        self, domain_store: DomainStore, permissions: Permissions, now: int, token: CancellationToken | None = None
    ) -> None:
        self.domain_store, self.domain = domain_store, domain_store.domain
        self.permissions, self.now = permissions, now
        self.token = token or CancellationToken()
        self.check_cancelled = self.token.check
        self.budget: float | None = None
        """The work that the query may still do on the event loop, in points read. None in a thread."""

    @property
    def readable_groups(self) -> Ranges:
        return self.permissions.groups["S"]

    def charge(self, cost: float) -> None:
        """Account for work before it is done. Raise `BudgetExceededError` if it exceeds `budget`."""
        if self.budget is not None:
            self.budget -= cost
            if self.budget < 0:
                raise BudgetExceededError

    def read(self, addresses: Ints, first_x: int, last_x: int, **hints: Any) -> Iterator[PointBatch]:
        """Yield the batches of `Reader.select`, and check for cancellation before each."""
        reader = self.domain_store.reader
        self.charge(_READ_COST)
        # One x of one series decodes about a page, which takes less time than the estimate would.
        if self.budget is not None and (len(addresses) > 1 or first_x < last_x):
            self.charge(reader.estimate_point_count(addresses, first_x, last_x))
        return reader.select(addresses, first_x, last_x, check_cancelled=self.check_cancelled, **hints)

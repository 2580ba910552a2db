"""What the runner needs of each way to run rules. Lanes run concurrently, so a slow rule delays no point's check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from metric_broker.model.batch import Ops
from metric_broker.model.claims import Principal
from metric_broker.model.times import Clock
from metric_broker.query.cancellation import CancellationToken
from metric_broker.query.context import QueryContext
from metric_broker.query.promql.source import SeriesSource
from metric_broker.rules.rule_run import RuleRun
from metric_broker.store.domain_store import DomainStore


@dataclass(slots=True)
class RuleEnvironment:
    domain_store: DomainStore
    clock: Clock
    started_at: int
    publish: Callable[[Principal, Ops], None]
    """Stores points, and blocks until they are durable."""
    purge: Callable[[Principal, int, int, int], None]
    """Deletes an address's points from a first to a last x, and blocks until that is durable."""
    is_stopping: bool = False

    def create_source(self, run: RuleRun) -> SeriesSource:
        """Return a source with the rule's permissions and a new deadline."""
        assert run.principal
        token = CancellationToken(lambda: self.is_stopping)
        return SeriesSource(QueryContext(self.domain_store, run.principal.permissions, self.clock(), token))


class Lane(Protocol):
    def select_runs(self, runs: list[RuleRun]) -> list[RuleRun]:
        """Return those of this lane's `runs` that the next step needs. It is called on the event loop."""

    def run_step(self, runs: list[RuleRun]) -> bool:
        """Do a bounded amount of work, in a thread. Return whether more is due at once."""

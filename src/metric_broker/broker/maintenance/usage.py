"""Tracks which Domains have clients on this node, so that a cluster node can unload the others."""

import time
from collections import Counter

_IDLE_SECONDS = 300


class DomainUsage:
    def __init__(self) -> None:
        self._pin_counts: Counter[str] = Counter()
        self._last_used_times: dict[str, float] = {}

    def record_use(self, domain_name: str) -> None:
        self._last_used_times[domain_name] = time.monotonic()

    def pin(self, domain_name: str) -> None:
        """Keep the Domain loaded until the matching `unpin`, as an open connection requires."""
        self._pin_counts[domain_name] += 1

    def unpin(self, domain_name: str) -> None:
        self._pin_counts[domain_name] -= 1
        self.record_use(domain_name)

    def is_active(self, domain_name: str) -> bool:
        last_used = self._last_used_times.get(domain_name)
        is_recent = last_used is not None and time.monotonic() - last_used < _IDLE_SECONDS
        return is_recent or self._pin_counts[domain_name] > 0

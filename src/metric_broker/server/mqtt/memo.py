"""A cache that `map` can read for a whole batch without a Python call per hit."""

from collections.abc import Callable


class Memo[Key, Value](dict[Key, Value]):
    """Computes a missing value on access. Its owner limits its size, between batches."""

    __slots__ = ("__weakref__", "_compute")

    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self._compute = compute

    def __missing__(self, key: Key) -> Value:
        value = self[key] = self._compute(key)
        return value

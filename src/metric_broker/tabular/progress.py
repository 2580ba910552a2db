"""The interface through which an import or export reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Advance = Callable[[float], None]
Progress = Callable[[str, float | None], AbstractContextManager[Advance]]
"""Takes a step's title and total, and yields the function that advances the step."""


def discard_progress(title: str, total: float | None) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)

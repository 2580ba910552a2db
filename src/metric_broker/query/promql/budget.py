"""The limits on one evaluation, and the error of an expression that fails on its data."""

from collections.abc import Callable, Iterable, Sequence

from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.store.metadata.label_view import LabelDictionary

_HINT = "widen the step, narrow the range, or select fewer series"


class EvaluationError(BadRequestError):
    """A valid expression has no result on these series. Prometheus's API calls this an `execution` error."""


class SampleBudget:
    """Counts the samples that one evaluation touches, and stops it at a limit or when it is cancelled."""

    def __init__(self, check_cancelled: Callable[[], None]) -> None:
        self.check_cancelled = check_cancelled
        self._touched_count = self._label_characters = 0

    def add_touched(self, sample_count: int) -> None:
        self.check_cancelled()
        self._touched_count += sample_count
        if self._touched_count > limits.PROMQL_SAMPLES_TOUCHED:
            raise LimitError(f"The query would touch over {limits.PROMQL_SAMPLES_TOUCHED:,} samples: {_HINT}")

    def check_held(self, sample_count: int) -> None:
        """Call this before allocating an array of `sample_count` values."""
        if sample_count > limits.PROMQL_SAMPLES_HELD:
            raise LimitError(
                f"The query would hold {sample_count:,} samples in memory; the limit is "
                f"{limits.PROMQL_SAMPLES_HELD:,}: {_HINT}"
            )

    def encode_labels(self, dictionary: LabelDictionary, parts_by_value: Iterable[Sequence[str]]) -> Ints:
        """Return the codes of label values that the query computes, each given as the parts to concatenate.

        Nested calls of `label_join` or `label_replace` could otherwise multiply a value's length without bound.
        """
        values = []
        for parts in parts_by_value:
            self.check_cancelled()
            self._label_characters += sum(map(len, parts))
            if self._label_characters > limits.PROMQL_LABEL_CHARACTERS:
                raise LimitError(f"The query computes over {limits.PROMQL_LABEL_CHARACTERS:,} characters of labels")
            values.append("".join(parts))
        return dictionary.encode(values)

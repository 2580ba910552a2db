"""Regular expressions of label matchers, in RE2, which has Prometheus's syntax and runs in linear time."""

import re
import time
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any

import numpy as np
import re2  # type: ignore[import-untyped]
from numpy.typing import NDArray

from metric_broker.kernels.decorators import Bytes, Ints
from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, LimitError

_LITERAL = r"(?:[^\\.+*?()\[\]{}^$|]|\\[ -/:-@\[-`{-~])*+"
_ALTERNATION = re.compile(rf"({_LITERAL}(?:\|{_LITERAL})*+)|\(({_LITERAL}(?:\|{_LITERAL})*+)\)")
_ALTERNATIVE = re.compile(rf"({_LITERAL})\|")
_ESCAPE = re.compile(r"\\(.)")
_PREFIX_BYTES = 64
_MIN_ARROW_VALUES = 2000
_STEPS_PER_SLICE = 10**8
"""Bounds `bytes * program size`, RE2's worst case, between two checks of the deadline."""


def _check_length(pattern: str) -> None:
    if len(pattern) > limits.REGEX_CHARACTERS:
        raise LimitError(f"A regular expression has {len(pattern):,} characters, over {limits.REGEX_CHARACTERS:,}")


def compile_regex(pattern: str, *, has_captures: bool = False) -> Any:
    """Return an RE2 object that matches bytes. Raises `BadRequestError` if `pattern` does not compile."""
    _check_length(pattern)
    options = re2.Options()
    options.max_mem, options.log_errors = limits.REGEX_BYTES, False
    options.dot_nl, options.never_capture = True, not has_captures
    try:
        regex = re2.compile(pattern.encode(errors="surrogatepass"), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")[:200]
        raise BadRequestError(f"Invalid regular expression: {cause}") from None
    re2.purge()  # the module would cache the last 128, each with its memory
    return regex


def parse_alternatives(pattern: str) -> list[str] | None:
    """Return the strings that `pattern` matches if it is a list of literals, as Grafana writes for a variable."""
    _check_length(pattern)
    if not (match := _ALTERNATION.fullmatch(pattern)):
        return None
    return [_ESCAPE.sub(r"\1", part) for part in _ALTERNATIVE.findall(f"{match[1] or match[2] or ''}|")]


class Pattern:
    """A regular expression that must match a whole value."""

    def __init__(self, pattern: str, deadline: float) -> None:
        """`deadline` is on the `time.monotonic` clock. Raises `BadRequestError` if `pattern` does not compile."""
        self._pattern, self._regex, self._deadline = pattern, compile_regex(pattern), deadline

    def get_prefix(self) -> bytes:
        """Return the bytes with which every match starts."""
        with suppress(re2.error):
            pairs = zip(*self._regex.possiblematchrange(_PREFIX_BYTES), strict=False)
            return bytes(low for low, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return b""

    def match_string(self, value: str) -> bool:
        return self._regex.fullmatch(value.encode()) is not None

    def match_values(self, data: Bytes, offsets: Ints) -> NDArray[np.bool_]:
        """Return whether each string that `offsets` delimits matches. Raises `LimitError` past the deadline."""
        is_match = np.zeros(len(offsets) - 1, np.bool_)
        start, slice_bytes = 0, _STEPS_PER_SLICE // self._regex.programsize
        while start < len(is_match):
            if time.monotonic() > self._deadline:
                raise LimitError(
                    f"Matching labels took over {limits.MATCHING_SECONDS} s: add an equality matcher, or simplify "
                    "the regular expression"
                )
            end = max(int(offsets.searchsorted(offsets[start] + slice_bytes, side="right")) - 1, start + 1)
            is_match[start:end] = self._match_slice(data, offsets[start : end + 1])
            start = end
        return is_match

    def _match_slice(self, data: Bytes, offsets: Ints) -> list[bool] | NDArray[np.bool_]:
        # An unterminated \Q would swallow the anchors that Arrow needs.
        if len(offsets) <= _MIN_ARROW_VALUES or r"\Q" in self._pattern:
            spans = pairwise(offsets.tolist())
            return [self._regex.fullmatch(data[start:end].tobytes()) is not None for start, end in spans]
        # Arrow runs RE2 over a column 30 times as fast, but importing it takes tens of megabytes.
        import pyarrow as pa
        import pyarrow.compute as pc

        values = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
        return np.asarray(pc.match_substring_regex(values, rf"\A(?s:{self._pattern})\z"))

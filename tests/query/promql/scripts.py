"""Reads and checks scripts in the format of Prometheus's `promqltest` package."""

import json
import math
import re
from dataclasses import dataclass, field

import pytest

from metric_broker.model.durations import parse_duration

_SERIES = re.compile(r'([\w:]*)\s*(?:\{(?!\{)((?:[^}"]|"(?:[^"\\]|\\.)*")*)\})?(.*)')
_LABEL = re.compile(r'(\w+|"(?:[^"\\]|\\.)*")(?:\s*=\s*("(?:[^"\\]|\\.)*"))?')
_NUMBER = r"[-+]?(?:[0-9.]+(?:e[-+]?[0-9]+)?|inf|nan)"
_EXPANSION = re.compile(rf"({_NUMBER}|_)({_NUMBER})?x([0-9]+)", re.IGNORECASE)
_HISTOGRAMS = re.compile(r"\{\{.*?\}\}(?:[-+]\{\{.*?\}\})?(?:x([0-9]+))?")
_EVALUATION = re.compile(r"eval(?:_(\w+))?\s+(?:instant(?:\s+at\s+(\S+))?|range from (\S+) to (\S+) step (\S+))\s+(.+)")


@dataclass
class Series:
    labels: dict
    samples: dict
    """Float values by milliseconds. Native histograms and stale markers are left out."""
    has_histograms: bool

    def is_finite(self):
        return all(map(math.isfinite, self.samples.values()))


@dataclass
class Evaluation:
    location: str
    query: str
    times_ms: range
    is_instant: bool
    expected: list = field(default_factory=list)
    expected_string: str | None = None
    is_ordered: bool = False
    is_failure: bool = False
    error_message: str = ""

    def check_result(self, actual):
        """`actual` is a list of (labels, samples)."""
        expected = [(series.labels, series.samples) for series in self.expected if series.samples]
        if not self.is_ordered:
            actual, expected = (
                sorted(side, key=lambda series: sorted(series[0].items())) for side in (actual, expected)
            )
        assert actual == [
            (labels, pytest.approx(samples, rel=1e-6, abs=0, nan_ok=True)) for labels, samples in expected
        ], f"{self.location}: {self.query}"


def parse_script(text, name):
    """Yield None for `clear`, a `Series` for each loaded line, and each `Evaluation`."""
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    blocks = []
    for number, line in lines:
        if re.match(r"clear$|load(_with_nhcb)? |eval(_\w+)? ", line):
            blocks.append((number, line, []))
        elif line and not line.startswith("#"):
            blocks[-1][2].append(line)
    for number, command, body in blocks:
        if command == "clear":
            yield None
        elif command.startswith("load"):
            times_ms = range(0, 2**62, _parse_time(command.split()[1]))
            yield from (_parse_series(line, times_ms) for line in body)
        else:
            yield _parse_evaluation(f"{name}:{number}", command, body)


def _parse_time(text):
    try:
        return round(float(text) * 1000)
    except ValueError:
        return parse_duration(text, allow_zero=True) // 10**6


def _parse_times(start, end, step):
    return range(_parse_time(start), _parse_time(end) + 1, _parse_time(step))


def _parse_evaluation(location, command, body):
    mode, time, start, end, step, query = _EVALUATION.fullmatch(command).groups()
    times_ms = _parse_times(start, end, step) if step else _parse_times(time or "0", time or "0", "1")
    evaluation = Evaluation(
        location, query, times_ms, not step, is_ordered=mode == "ordered", is_failure=mode == "fail"
    )
    for line in body:
        if match := re.fullmatch(r"expect range vector from (\S+) to (\S+) step (\S+)", line):
            times_ms = _parse_times(*match.groups())
        elif line.startswith("expect string"):
            evaluation.expected_string = line.removeprefix("expect string ")[1:-1]
        elif line.startswith("expect fail"):
            evaluation.is_failure, evaluation.error_message = True, line.partition("msg:")[2].strip()
        elif line.startswith("expect"):
            evaluation.is_ordered |= line == "expect ordered"
        elif '="{count:' not in line:  # the group that count_values makes of native histograms
            is_scalar = re.fullmatch(_NUMBER, line, re.IGNORECASE)
            evaluation.expected.append(_parse_series(f"{{}} {line}" if is_scalar else line, times_ms))
    return evaluation


def _parse_series(line, times_ms):
    metric, label_text, value_text = _SERIES.fullmatch(line).groups()
    labels = {"__name__": metric}
    for name, value in _LABEL.findall(label_text or ""):
        labels |= {name.strip('"'): json.loads(value)} if value else {"__name__": json.loads(name)}
    labels = {name: value for name, value in labels.items() if value}
    float_text = _HISTOGRAMS.sub(lambda match: f" _x{int(match[1] or 0) + 1} ", value_text).replace("stale", "_")
    values = [value for token in float_text.partition("#")[0].split() for value in _expand_values(token)]
    samples = {time: value for time, value in zip(times_ms, values, strict=False) if value is not None}
    return Series(labels, samples, "{{" in value_text)


def _expand_values(token):
    if not (match := _EXPANSION.fullmatch(token)):
        return [None if token == "_" else float(token)]
    if match[1] == "_":
        return [None] * int(match[3])
    values = [float(match[1])]
    for _ in range(int(match[3])):
        values.append(values[-1] + float(match[2] or 0))
    return values

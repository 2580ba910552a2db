"""The API's time parameters, fuzzed: each input is parsed or rejected."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.datastructures import QueryParams

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.query.promql.lexer import MAX_TIME_MS
from metric_broker.server.prometheus.parameters import parse_steps_ms
from tests.query.promql.test_parser import DURATIONS, texts

times = (
    st.sampled_from(DURATIONS)
    | texts
    | st.floats().map(repr)
    | st.datetimes().map(lambda moment: f"{moment.isoformat()}+23:00")
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(times, times, times)
def test_any_range_gives_ascending_steps_or_is_rejected(start, end, step):
    with suppress(BadRequestError, LimitError):
        steps = parse_steps_ms(QueryParams(start=start, end=end, step=step))
        assert 1 <= len(steps) <= limits.PROMQL_STEPS + 1
        assert (steps[1:] > steps[:-1]).all()
        assert abs(steps).max() <= MAX_TIME_MS


@pytest.mark.parametrize(("step", "step_ms"), [("1.5", 1500), ("1m30s", 90_000), ("250ms", 250)])
def test_step_is_seconds_or_a_duration(step, step_ms):
    assert parse_steps_ms(QueryParams(start="0", end="100", step=step))[:2].tolist() == [0, step_ms]

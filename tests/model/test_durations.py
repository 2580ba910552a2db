import pytest
from hypothesis import given, settings, strategies

from metric_broker.model.durations import format_duration, parse_duration
from metric_broker.model.errors import BadRequestError
from metric_broker.model.times import MAX_TIME


@pytest.mark.parametrize(("text", "seconds"), [("500ms", 0.5), ("15m", 900), ("1h30m", 5400), ("2w", 1_209_600)])
def test_a_duration_is_the_sum_of_its_components(text, seconds):
    assert parse_duration(text) == seconds * 10**9


@pytest.mark.parametrize("text", ["", "15", "1.5h", "-1h", "1mo", "0s", "20000w", 15])
def test_an_invalid_duration_is_named_with_its_field(text):
    with pytest.raises(BadRequestError, match=rf"^max_gap .*{text}"):
        parse_duration(text, "max_gap")


@settings(derandomize=True)
@given(strategies.integers(0, MAX_TIME) | strategies.integers(0, 10**6).map(lambda seconds: seconds * 10**9))
def test_a_formatted_duration_parses_to_itself(duration):
    assert parse_duration(format_duration(duration), allow_zero=True) == duration

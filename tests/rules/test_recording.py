"""A rollup equals its expression evaluated over the raw points."""

import random
from unittest.mock import patch

import pytest

from metric_broker.broker.settings import SettingsService
from metric_broker.model.addresses import get_group, get_tag
from metric_broker.model.errors import BadRequestError, LimitError
from metric_broker.model.times import DAY, HOUR, MINUTE, SECOND, format_time
from metric_broker.query.axis import Bounds
from metric_broker.query.promql.source import SeriesSource
from metric_broker.rules import journal_feed, recording
from tests.rules.harness import START

FIRST_STEP = START - 10 * HOUR
MEAN = "avg_over_time(temp[1h])"


def put_rollup(plant, expr=MEAN, metric="temp:1h", **fields):
    fields = {"every": "1h", "groups": ["0F00"], "from_": format_time(FIRST_STEP - MINUTE)} | fields
    plant.put_rule(metric, kind="record", expr=expr, metric=metric, **fields)


def read_rollup(plant, metric="temp:1h"):
    series = plant.query(f"{metric}[1y]")
    return [
        ({name: value for name, value in labels.items() if name != "__name__"}, samples) for labels, samples in series
    ]


def assert_rollup_equals(plant, expr, metric="temp:1h"):
    expected = plant.query(f"({expr}) + 0", range(FIRST_STEP, plant.now + 1, HOUR))
    assert expected
    assert read_rollup(plant, metric) == [(labels, pytest.approx(samples)) for labels, samples in expected]


def purge_points(plant, address, start, until):
    bounds = Bounds.parse(format_time(start), format_time(until))
    plant.run(plant.broker.deletion.purge(plant.admin, get_group(address), get_tag(address), bounds, None, {}))


@pytest.fixture
def sensors(plant):
    """Two series with a point every 20 minutes, from an hour before `FIRST_STEP`."""
    addresses, times = (
        plant.allocate("temp", [{"site": "A"}, {"site": "B"}]),
        range(FIRST_STEP - HOUR, START, 20 * MINUTE),
    )
    for offset, address in enumerate(addresses):
        plant.publish(address, [index % 7 + offset for index in range(len(times))], times)
    return addresses


@pytest.mark.parametrize(
    "expr", [MEAN, "sum(max_over_time(temp[150m] offset 30m))", "temp * 2", "sum_over_time(temp[2h:10m] offset -1h)"]
)
def test_rollup_follows_backfill_late_points_corrections_and_downtime(plant, sensors, monkeypatch, expr):
    monkeypatch.setattr(recording, "_MAX_STEPS_PER_SLICE", 4)
    monkeypatch.setattr(recording, "_MAX_PENDING_SPANS", 2)
    rng = random.Random(expr)
    put_rollup(plant, expr)
    for _ in range(12):
        plant.advance(SECOND)
        assert_rollup_equals(plant, expr)
        # Multiples of 20 minutes replace points, and lie on the edges of windows.
        times = [rng.randrange(FIRST_STEP, plant.now, rng.choice([20 * MINUTE, 59 * MINUTE + 1])) for _ in range(3)]
        plant.publish(rng.choice(sensors), [rng.random() for _ in times], times)
        if rng.random() < 0.4:
            plant.restart(rng.choice([0, 3 * HOUR]))


def test_hourly_result_shows_until_the_next_step(plant, sensors):
    put_rollup(plant)
    plant.advance(59 * MINUTE, HOUR)
    assert len(plant.query("temp:1h")) == 2


def test_late_point_writes_only_the_steps_that_change(plant, sensors):
    put_rollup(plant)
    plant.advance(SECOND)
    written_count = plant.broker.publish_stats.point_count
    plant.publish(sensors[0], [100], [FIRST_STEP + MINUTE])
    plant.advance(SECOND)
    assert plant.broker.publish_stats.point_count == written_count + 2


def test_late_point_is_found_after_the_journal_was_trimmed(plant, sensors):
    put_rollup(plant)
    plant.advance(SECOND)
    plant.publish(sensors[0], [100], [FIRST_STEP + MINUTE])
    plant.run(plant.broker.deletion.sweep("plant"))
    plant.domain_store.journal.trim(keep_window=False)
    plant.restart()
    plant.advance(SECOND)
    assert_rollup_equals(plant, MEAN)


def test_purge_recomputes_steps_but_keeps_one_that_it_empties(plant, sensors):
    put_rollup(plant, "count_over_time(temp[1h])")
    put_rollup(plant, "count(count_over_time(temp[1h]))", "sensor_count")
    plant.advance(SECOND)
    purge_points(plant, sensors[0], FIRST_STEP + SECOND, FIRST_STEP + 90 * MINUTE)
    plant.advance(SECOND)
    assert list(read_rollup(plant)[0][1].values())[:4] == [3, 3, 2, 3]
    purge_points(plant, sensors[1], 0, plant.now)
    plant.advance(SECOND)
    assert list(read_rollup(plant, "sensor_count")[0][1].values())[2:5] == [1, 1, 1]


@pytest.mark.parametrize(
    "expr",
    [
        "max_over_time(temp[1h]) > 4",
        "count(4 < max_over_time(temp[1h]))",
        'temp{site="A"} > ignoring (site) temp{site="B"} - 2',
        "topk(1, avg_over_time(temp[1h]) * -1) or on () vector(0)",
        "temp unless temp < 0",
        "max_over_time((temp > 0)[1h:20m])",
    ],
)
def test_step_that_loses_its_result_through_a_correction_is_deleted(plant, sensors, expr):
    put_rollup(plant, expr)
    plant.advance(SECOND)
    times = [*range(FIRST_STEP + HOUR, FIRST_STEP + 5 * HOUR, 20 * MINUTE), FIRST_STEP + 7 * HOUR]
    for address, value in zip(sensors, (-5, -9), strict=True):
        plant.publish(address, [value] * len(times), times)
        plant.advance(SECOND)
        assert_rollup_equals(plant, expr)


@pytest.mark.parametrize(
    ("expr", "late_value"), [('absent_over_time(temp{site="A"}[1m] offset 1m)', 1), ('1 / (temp{site="A"} + 1)', -1)]
)
def test_step_whose_result_becomes_empty_or_infinite_is_deleted(plant, sensors, expr, late_value):
    put_rollup(plant, expr)
    plant.advance(SECOND)
    [(labels, expected)] = read_rollup(plant)
    plant.publish(sensors[0], [late_value] * 2, [FIRST_STEP + HOUR - MINUTE, FIRST_STEP + HOUR])
    plant.advance(SECOND)
    del expected[(FIRST_STEP + HOUR) // 10**6]
    assert read_rollup(plant) == [(labels, expected)]


def test_rules_that_write_one_series_under_complementary_filters_keep_both_results(plant, sensors):
    fields = {"every": "1h", "groups": ["0F00"], "from_": format_time(FIRST_STEP - MINUTE), "metric": "temp:1h"}
    for name, expr in {"high": f"{MEAN} > 0", "low": f"{MEAN} <= 0"}.items():
        plant.put_rule(name, kind="record", expr=expr, **fields)
    plant.advance(SECOND)
    plant.publish(sensors[0], [-10_000, 10_000], [FIRST_STEP + HOUR, FIRST_STEP + 2 * HOUR])
    plant.advance(SECOND)
    assert_rollup_equals(plant, MEAN)


def test_filtered_step_keeps_its_value_only_if_a_purge_leaves_it_no_points(plant, sensors):
    put_rollup(plant, "count_over_time(temp[1h]) > 2")
    plant.advance(SECOND)
    expected = read_rollup(plant)
    purge_points(plant, sensors[0], FIRST_STEP + SECOND, FIRST_STEP + 90 * MINUTE)
    plant.publish(sensors[1], [5], [FIRST_STEP + 20 * MINUTE])
    plant.advance(SECOND)
    del expected[0][1][(FIRST_STEP + 2 * HOUR) // 10**6]
    assert read_rollup(plant) == expected


def test_rollup_is_unchanged_by_retention_and_by_a_late_point_after_it(plant, sensors):
    SettingsService(plant.broker.store, plant.admin).update_group(0x0100, {"retention_days": 30})
    put_rollup(plant)
    plant.advance(DAY, DAY)
    plant.run(plant.broker.deletion.sweep("plant"))
    plant.publish(sensors[0], [50], [FIRST_STEP + MINUTE])
    plant.advance(SECOND)
    assert_rollup_equals(plant, MEAN)
    expected = read_rollup(plant)
    plant.advance(31 * DAY, 31 * DAY)
    assert plant.run(plant.broker.deletion.sweep("plant")) == 67
    plant.publish(sensors[0], [1000], [FIRST_STEP + 2 * MINUTE])
    plant.advance(SECOND)
    assert read_rollup(plant) == expected
    plant.publish(sensors[0], [7, 9], [plant.now - 2 * HOUR + MINUTE] * 2)
    plant.advance(SECOND)
    assert list(read_rollup(plant)[0][1].values())[-1] == 9


@pytest.mark.parametrize("point_count", [1, 200_000], ids=["block", "chunks"])
def test_retention_of_a_future_dated_point_freezes_no_step(plant, point_count):
    SettingsService(plant.broker.store, plant.admin).update_group(0x0100, {"retention_days": 30})
    [address] = plant.allocate("temp")
    plant.publish(address, [1] * (point_count + 1), [*range(START - point_count, START), START + 9999 * DAY])
    put_rollup(plant)
    plant.advance(SECOND)
    plant.advance(32 * DAY, 32 * DAY)
    plant.publish(address, [10], [plant.now - 90 * MINUTE])
    plant.advance(SECOND)
    assert plant.run(plant.broker.deletion.sweep("plant")) == point_count + 1
    plant.publish(address, [20, 1000], [plant.now - 91 * MINUTE, START - MINUTE])
    plant.advance(SECOND)
    assert list(read_rollup(plant)[0][1].values()) == [1, 15]


def test_rollup_of_a_rollup_follows_a_late_point(plant, sensors):
    put_rollup(plant)
    put_rollup(plant, "max_over_time(temp:1h[3h])", "temp:3h")
    plant.advance(2 * SECOND, SECOND)
    plant.publish(sensors[1], [500], [FIRST_STEP + MINUTE])
    plant.advance(2 * SECOND, SECOND)
    assert_rollup_equals(plant, "max_over_time(temp:1h[3h])", "temp:3h")
    assert max(read_rollup(plant, "temp:3h")[1][1].values()) > 100


def test_output_of_a_generic_selector_is_not_matched_by_that_selector(plant, sensors):
    put_rollup(plant, 'max_over_time(metric{group="0100"}[1h])')
    plant.advance(2 * SECOND, SECOND)
    assert [labels["source_address"] for labels, _ in read_rollup(plant)] == ["0100:4F00", "0100:4F01"]
    assert len(plant.query('metric{group="0100"}[1d]')) == 2


@pytest.mark.parametrize(
    "expr", ["temp:1h + 1", '{__name__=~"temp.*"}', 'metric{site="A"}', '{group="0F00"}', "temp:3h"]
)
def test_rule_that_feeds_itself_is_rejected(plant, expr):
    put_rollup(plant, "temp:1h", "temp:3h")
    with pytest.raises(BadRequestError, match="feeds itself"):
        put_rollup(plant, expr)


def test_rule_with_no_tag_left_shows_its_error(plant):
    addresses = plant.allocate("temp", [{"sensor": str(sensor)} for sensor in range(300)])
    plant.publish(addresses, [1] * 300)
    put_rollup(plant)
    plant.advance(SECOND)
    assert "wider range of Groups" in plant.create_viewer().get_rule("temp:1h").last_error
    put_rollup(plant, groups=[["0F00", "0F01"]])
    plant.advance(SECOND)
    assert (plant.create_viewer().get_rule("temp:1h").health, len(read_rollup(plant))) == ("ok", 300)


def test_clock_that_jumps_ahead_and_back_leaves_no_step_in_the_future(plant, sensors):
    put_rollup(plant)
    plant.advance(60 * DAY, 60 * DAY)
    plant.now = START + MINUTE
    plant.advance()
    plant.publish(sensors[0], [100])
    plant.advance(SECOND)
    assert plant.query("temp:1h[59m] offset -1h") == []
    plant.advance(HOUR, HOUR)
    assert_rollup_equals(plant, MEAN)


def spy_on_matching(**options):
    return patch.object(SeriesSource, "select_among", autospec=True, **options)


def test_rules_match_no_selector_against_the_output_of_other_metrics(plant, sensors):
    for number in range(5):
        put_rollup(plant, metric=f"rollup{number}")
    with spy_on_matching(side_effect=SeriesSource.select_among) as select_among:
        plant.advance(SECOND)
        plant.advance(SECOND)
        assert (select_among.call_count, len(read_rollup(plant, "rollup4"))) == (0, 2)


def test_late_point_is_not_skipped_when_matching_it_fails_once(plant, sensors, monkeypatch):
    monkeypatch.setattr(journal_feed, "_LARGE_RECORD_POINTS", 1)
    put_rollup(plant)
    plant.advance(20 * SECOND)
    plant.publish(sensors[0], [100], [FIRST_STEP + MINUTE])
    plant.publish(sensors[0], [1], [plant.now + SECOND])
    with spy_on_matching(side_effect=LimitError("Matching took too long")):
        plant.advance()
    plant.advance(20 * SECOND)
    assert_rollup_equals(plant, MEAN)

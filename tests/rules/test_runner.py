"""What running rules costs while little changes, and what they do while writes fail."""

import asyncio
from unittest.mock import patch

import pytest

from metric_broker.model.errors import UnavailableError
from metric_broker.model.times import HOUR, MINUTE, SECOND
from metric_broker.rules import channels, rule_run, runner
from metric_broker.store.rule_tables import RuleChanges, RuleTables


def test_only_a_lane_with_a_due_rule_is_woken(plant, monkeypatch):
    monkeypatch.setattr(runner, "_BATCHING_SECONDS", 0)
    monkeypatch.setattr(runner, "_MIN_PAUSE_SECONDS", 0)
    run_lane_step, stepped_lanes, running_lanes = plant.runner.run_lane_step, [], set()

    async def record_step(lane):
        stepped_lanes.append(lane)
        running_lanes.add(lane)
        has_more = await run_lane_step(lane)
        running_lanes.remove(lane)
        return has_more

    async def poll_lanes(duration):
        """Return the lanes that take a step once `duration` has passed."""
        stepped_lanes.clear()
        plant.now += duration
        for _ in range(5):
            plant.runner.wake_due_lanes(plant.now)
            await asyncio.sleep(0.001)
            while running_lanes:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        return set(stepped_lanes)

    async def check_lanes():
        task = asyncio.create_task(plant.runner.run())
        try:
            while not await poll_lanes(0):
                pass
            while await poll_lanes(0):
                pass
            assert await poll_lanes(59 * SECOND) == set()
            assert len(await poll_lanes(SECOND)) == len(await poll_lanes(-HOUR)) == 1
            assert await poll_lanes(SECOND) == set()
        finally:
            task.cancel()
            await asyncio.wait([task])

    monkeypatch.setattr(plant.runner, "run_lane_step", record_step)
    plant.put_rule("total", expr="sum(temp) > 1", every="1m")
    plant.run(check_lanes())


@pytest.mark.parametrize("expr", ["temp > 80", "temp + 0 > 80"])
def test_new_values_of_many_alerts_are_stored_in_small_commits(plant, monkeypatch, expr):
    for module in (rule_run, runner):
        monkeypatch.setattr(module, "VALUES_PER_COMMIT", 4)
    addresses = plant.allocate("temp", [{"number": str(number)} for number in range(10)])
    plant.put_rule("hot", expr=expr)
    plant.publish(addresses, [90] * 10)
    plant.advance(10 * SECOND)
    plant.publish(addresses, [91] * 10)
    with patch.object(RuleTables, "write_changes", autospec=True, side_effect=RuleTables.write_changes) as write:
        plant.advance(10 * SECOND)
    assert [len(call.args[1][0].alerts) for call in write.call_args_list] == [0, 4, 4, 2]
    assert [alert.value for alert in plant.list_alerts()] == ["91"] * 10


def test_notification_is_not_repeated_while_its_delivery_cannot_be_stored(plant, webhook):
    plant.put_rule("hot", expr="temp > 80", notify=["ops"])
    plant.publish(plant.allocate("temp"), [95])
    for _ in range(2):
        with (
            patch.object(RuleTables, "record_attempt", side_effect=UnavailableError("The disk is full")),
            pytest.raises(UnavailableError),
        ):
            plant.advance()
        plant.restart()
    plant.publish(plant.allocate("temp"), [22], [plant.now + 1])
    plant.advance()
    assert webhook.list_statuses() == ["firing", "resolved"]


def test_delivery_that_outlasts_its_channel_removes_no_notification_of_a_new_one(plant, webhook):
    tables = RuleTables(plant.domain_store.database, plant.domain_store.domain.id)
    tables.write_changes([RuleChanges("hot", "{}", notifications=[("ops", 1, "old")])])
    in_flight = tables.read_next_notification("ops")
    channels.remove_channel(plant.broker.store.registry, "plant", "ops")
    plant.add_channel("ops", webhook.url)
    tables.write_changes([RuleChanges("hot", "{}", notifications=[("ops", 2, "new")])])
    tables.record_attempt("ops", "{}", in_flight)
    assert tables.count_notifications() == {"ops": 1}


def test_series_is_not_silent_because_its_points_could_not_be_stored(plant):
    plant.put_rule("silent", expr="temp", silent_for="30s")
    plant.publish(plant.allocate("temp"), [1])
    plant.advance()
    with patch.object(plant.broker, "get_health_error", return_value="The disk is full"):
        plant.advance(50 * SECOND)
    plant.advance(20 * SECOND)
    assert plant.list_transitions() == []
    plant.advance(20 * SECOND)
    assert [state for state, _ in plant.list_transitions()] == ["firing"]


def test_brief_restart_does_not_start_a_short_silence_again(plant):
    plant.put_rule("silent", expr="temp", silent_for="5m")
    plant.publish(plant.allocate("temp"), [1])
    plant.advance()
    plant.advance(3 * MINUTE + 50 * SECOND)
    plant.restart(SECOND)
    plant.advance()
    plant.advance(100 * SECOND)
    assert [state for state, _ in plant.list_transitions()] == ["firing"]

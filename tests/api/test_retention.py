"""Retention, as days pass on the clock of a real broker in this process."""

import asyncio
import random
import threading

import pytest

from metric_broker.model.numbers import MAX, encode_float_x
from metric_broker.model.ops import OpType
from metric_broker.model.times import DAY, HOUR, MINUTE, parse_time
from metric_broker.query.axis import Bounds
from metric_broker.store.audit.entries import WITHOUT_GROUP
from metric_broker.store.blocks import deletion, retention
from tests.api.clocked_broker import MIDNIGHT
from tests.durability.harness import patch_all_sizes
from tests.support.queries import format_offset, seal

ADDRESS, SECOND_ADDRESS, FLOAT_X_ADDRESS, OTHER_GROUP_ADDRESS = 0x000C4B01, 0x000C4B02, 0x000C6B01, 0x000D4B01


@pytest.mark.anyio
async def test_a_point_from_1999_stays_for_the_full_retention_from_its_last_publish(plant):
    old = parse_time("1999-06-01T00:00:00Z")
    async with plant.run():
        plant.set_retention(ADDRESS, 2)
        await plant.publish(ADDRESS, old, old + 1, MAX)
        await plant.advance_to(MIDNIGHT + DAY)
        await plant.publish(ADDRESS, old + 1)
        await plant.advance_to(MIDNIGHT + 3 * DAY - 1)
        assert (await plant.broker.deletion.sweep("plant"), plant.read_xs(ADDRESS)) == (0, [old, old + 1, MAX])
        await plant.advance_to(MIDNIGHT + 3 * DAY)
        assert plant.read_xs(ADDRESS) == [old + 1]
        await plant.advance_to(MIDNIGHT + 4 * DAY)
        assert plant.read_xs(ADDRESS) == []


@pytest.mark.anyio
async def test_a_million_days_overflow_nothing(plant):
    async with plant.run():
        plant.set_retention(ADDRESS, 1_000_000, 2**63 - 1)
        for address in (ADDRESS, OTHER_GROUP_ADDRESS):
            await plant.publish(address, 0, MAX)
        await plant.advance_to(MAX - DAY)
        assert plant.domain_store.swept_day == (MAX - DAY) // DAY
        assert (plant.read_xs(ADDRESS), plant.read_xs(OTHER_GROUP_ADDRESS), len(plant.list_audited_groups())) == (
            [0, MAX],
            [0, MAX],
            4,
        )


@pytest.mark.anyio
async def test_the_sweep_runs_once_a_day_and_not_again_after_a_restart(plant):
    async with plant.run():
        plant.set_retention(ADDRESS, 9, max_points=1)
        await plant.advance_to(MIDNIGHT + DAY)
        await plant.publish(ADDRESS, 1, 2)
        await plant.advance_to(MIDNIGHT + DAY + HOUR)
    async with plant.run():
        await plant.advance_to(MIDNIGHT + 2 * DAY - 1)
        assert plant.read_xs(ADDRESS) == [1, 2]
        await plant.advance_to(MIDNIGHT + 2 * DAY)
        assert plant.read_xs(ADDRESS) == [2]


@pytest.mark.anyio
async def test_a_missed_sweep_waits_ten_minutes_in_which_points_can_be_rescued(plant):
    async with plant.run():
        plant.settings.update_defaults({"retention_days": 1})
        for address in (ADDRESS, OTHER_GROUP_ADDRESS):
            await plant.publish(address, 1)
        await plant.advance_to(MIDNIGHT + 2 * DAY - HOUR)
    plant.now = started = MIDNIGHT + 3 * DAY - 5 * MINUTE
    async with plant.run():
        await plant.advance_to(started + 10 * MINUTE - 1)
        assert plant.read_xs(ADDRESS) == [1]
        plant.set_retention(OTHER_GROUP_ADDRESS, 400)
        await plant.advance_to(started + 10 * MINUTE)
        assert (plant.read_xs(ADDRESS), plant.read_xs(OTHER_GROUP_ADDRESS)) == ([], [1])


@pytest.mark.anyio
async def test_daily_sweeps_go_on_after_a_clock_that_ran_ahead_is_corrected(plant):
    async with plant.run():
        plant.set_retention(ADDRESS, 1)
        await plant.advance_to(MIDNIGHT + 3000 * DAY)
        await plant.step_clock(MIDNIGHT + 13 * HOUR - plant.now)
        await plant.publish(ADDRESS, 1)
        await plant.advance_to(MIDNIGHT + 2 * DAY)
        assert plant.read_xs(ADDRESS) == []


@pytest.mark.anyio
async def test_audit_entries_follow_their_groups_retention(plant):
    async with plant.run():
        plant.settings.update_defaults({"retention_days": 2})
        plant.set_retention(ADDRESS, 1)
        await plant.broker.audit.log_entry(plant.principal, OpType.SETTINGS, {})
        for address in (ADDRESS, OTHER_GROUP_ADDRESS):
            await plant.publish(address, 1)
        for day, expected_groups in enumerate([[WITHOUT_GROUP, 0xC, 0xD], [WITHOUT_GROUP, 0xD], []], 1):
            await plant.advance_to(MIDNIGHT + day * DAY)
            assert plant.list_audited_groups() == expected_groups


@pytest.mark.anyio
async def test_the_cap_keeps_a_groups_newest_by_day_then_by_x_with_floats_on_top(plant):
    rng, days = random.Random(3), {}
    with patch_all_sizes():
        async with plant.run():
            for day in range(25):
                for address in rng.sample([ADDRESS, SECOND_ADDRESS, FLOAT_X_ADDRESS], 2):
                    xs = rng.sample(range(80), rng.randint(1, 40))
                    xs = encode_float_x([x - 40.0 for x in xs]).tolist() if address == FLOAT_X_ADDRESS else xs
                    await plant.publish(address, *xs)
                    days |= {(address, x): day for x in xs}
                cap, kept_days = rng.randint(1, 150), rng.randint(1, 4)
                plant.set_retention(ADDRESS, kept_days, cap)
                await plant.advance_to(MIDNIGHT + (day + 1) * DAY)
                ranked = sorted(
                    (stored, address == FLOAT_X_ADDRESS, x, address) for (address, x), stored in days.items()
                )
                days = {(address, x): stored for stored, _, x, address in ranked[-cap:] if stored + kept_days > day}
                assert [
                    (address, x)
                    for address in (ADDRESS, SECOND_ADDRESS, FLOAT_X_ADDRESS)
                    for x in plant.read_xs(address)
                ] == sorted(days)


@pytest.mark.anyio
@pytest.mark.parametrize("operation", ["purge", "sweep"])
async def test_acks_go_on_while_points_are_being_removed(plant, monkeypatch, operation):
    module, name = (deletion, "delete_points") if operation == "purge" else (retention, "run_sweep")
    has_started, may_end, remove = threading.Event(), threading.Event(), getattr(module, name)

    def delete_after_signal(*arguments):
        has_started.set()
        assert may_end.wait(30)
        return remove(*arguments)

    monkeypatch.setattr(module, name, delete_after_signal)
    async with plant.run():
        plant.set_retention(ADDRESS, 1)
        await plant.publish(ADDRESS, 1, 2)
        plant.now += 2 * DAY
        plant.running_time += 2 * DAY
        broker = plant.broker
        coroutine = (
            broker.deletion.sweep("plant")
            if operation == "sweep"
            else broker.deletion.purge(plant.principal, 0xC, None, Bounds())
        )
        deleted_count = asyncio.create_task(coroutine)
        assert await asyncio.to_thread(has_started.wait, 30)
        await plant.publish(ADDRESS, 2, 3)
        may_end.set()
        assert (await deleted_count, plant.read_xs(ADDRESS)) == (2, [2, 3])


def test_the_sweep_can_be_run_at_once_and_only_then_is_the_cap_enforced(domain):
    domain.call("PUT", "/metric/defaults", {"retention_days": 1, "max_points": 2})
    domain.publish("000C:4F01", ["1999-01-01T00:00:00Z", format_offset(2), format_offset(1)], [0, 2, 1])
    domain.publish("000D:4F01", ["1999-01-01T00:00:00Z"], [0])
    assert len(domain.read_points("000C:4F01")) == 3
    assert (seal(domain), seal(domain)) == (1, 0)
    assert (domain.read_points("000C:4F01"), len(domain.read_points("000D:4F01"))) == (
        [(format_offset(1), 1), (format_offset(2), 2)],
        1,
    )

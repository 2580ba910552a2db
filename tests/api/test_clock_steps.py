"""A wrong wall clock deletes no point, audit entry or token early."""

import random

import numpy as np
import pytest

from metric_broker.broker.maintenance.clock_monitor import ClockMonitor
from metric_broker.model.errors import UnauthorizedError
from metric_broker.model.times import DAY, HOUR, MINUTE, SECOND
from metric_broker.store.deletions import DayShift, Sweep
from metric_broker.store.metadata.documents import Retention
from tests.api.clocked_broker import MIDNIGHT

ADDRESS, OTHER_GROUP_ADDRESS = 0x000C4B01, 0x000D4B01


async def advance_clock_temporarily(plant, *xs):
    await plant.step_clock(60 * DAY)
    if xs:
        await plant.publish(ADDRESS, *xs)
    for _ in range(4):
        await plant.advance_to(plant.now + SECOND)
    await plant.step_clock(-60 * DAY)


@pytest.mark.anyio
async def test_a_short_jump_ahead_deletes_nothing_and_retention_then_resumes(plant, caplog):
    async with plant.run():
        plant.set_retention(ADDRESS, 30)
        await plant.publish(ADDRESS, 1)
        await plant.advance_to(plant.now + HOUR)
        await advance_clock_temporarily(plant)
        assert "automatic sweeps wait for 24 hours" in caplog.text
        await plant.advance_to(MIDNIGHT + 31 * DAY - 1)
        assert (plant.read_xs(ADDRESS), plant.list_audited_groups()) == ([1], [0xC])
        await plant.advance_to(MIDNIGHT + 31 * DAY)
        assert (plant.read_xs(ADDRESS), plant.list_audited_groups()) == ([], [])


@pytest.mark.anyio
@pytest.mark.parametrize("restarts", [False, True])
async def test_points_stored_under_a_clock_that_is_behind_get_their_full_retention(plant, restarts):
    async def check_retention():
        for time, expected_xs in ((2 * DAY, [1]), (31 * DAY - 1, [1]), (31 * DAY, [])):
            await plant.advance_to(MIDNIGHT + time)
            assert (plant.read_xs(ADDRESS), len(plant.list_audited_groups())) == (expected_xs, len(expected_xs))

    plant.now -= 40 * DAY
    async with plant.run():
        plant.set_retention(ADDRESS, 30)
        await plant.publish(ADDRESS, 1)
        await plant.step_clock(40 * DAY)
        assert await plant.broker.deletion.sweep("plant") == 0
        if not restarts:
            await check_retention()
    if restarts:
        async with plant.run():
            await check_retention()


@pytest.mark.anyio
async def test_the_cap_keeps_the_newest_points_after_a_jump_ahead(plant):
    async with plant.run():
        plant.set_retention(ADDRESS, 30, max_points=2)
        await advance_clock_temporarily(plant, 1, 2)
        await plant.publish(ADDRESS, 3, 4)
        assert (await plant.broker.deletion.sweep("plant"), plant.read_xs(ADDRESS)) == (2, [3, 4])
        await advance_clock_temporarily(plant, 5, 6)
        await plant.advance_to(plant.now + 2 * DAY)
        await plant.publish(ADDRESS, 7, 8)
        await plant.advance_to(MIDNIGHT + 3 * DAY)
        assert plant.read_xs(ADDRESS) == [7, 8]


@pytest.mark.anyio
async def test_the_cap_keeps_the_points_stored_under_a_clock_that_is_behind(plant):
    async with plant.run():
        plant.set_retention(ADDRESS, 400, max_points=2)
        await plant.publish(ADDRESS, 11, 12)
    plant.now -= 39 * DAY
    async with plant.run():
        await plant.publish(ADDRESS, 1, 2)
        await plant.step_clock(40 * DAY)
        assert (await plant.broker.deletion.sweep("plant"), plant.read_xs(ADDRESS)) == (2, [1, 2])


@pytest.mark.anyio
async def test_after_a_long_downtime_sweeps_wait_for_a_day_of_running_time_across_restarts(plant):
    async with plant.run():
        plant.settings.update_defaults({"retention_days": 1})
        for address in (ADDRESS, OTHER_GROUP_ADDRESS):
            await plant.publish(address, 1)
    plant.now += 30 * DAY
    async with plant.run():
        await plant.advance_to(plant.now + 14 * HOUR)
        plant.set_retention(OTHER_GROUP_ADDRESS, 400)
    plant.now += 12 * HOUR
    async with plant.run():
        await plant.advance_to(plant.now + 10 * HOUR - MINUTE)
        assert plant.read_xs(ADDRESS) == [1]
        await plant.advance_to(plant.now + MINUTE)
        assert (plant.read_xs(ADDRESS), plant.read_xs(OTHER_GROUP_ADDRESS)) == ([], [1])


@pytest.mark.anyio
async def test_a_jump_neither_ends_nor_extends_the_life_of_a_token(plant):
    async with plant.run():
        broker = plant.broker
        token, _ = broker.credentials.create_token(plant.principal, 3600, None)
        await plant.step_clock(60 * DAY)
        future_token, _ = broker.credentials.create_token(plant.principal, 3600, None)
        await plant.advance_to(plant.now + 2 * MINUTE)
        await plant.step_clock(-60 * DAY)
        assert (await broker.authenticate("plant", token)).is_token
        with pytest.raises(UnauthorizedError):
            await broker.authenticate("plant", future_token)
        await plant.advance_to(plant.now + 2 * DAY)
        assert plant.database.query("SELECT hash FROM tokens") == []


@pytest.mark.anyio
async def test_seqs_keep_increasing_and_server_time_follows_a_correction(plant):
    sns_address, seqs, times = 0x000C3B01, [], []
    async with plant.run():
        for step in (0, 60 * DAY, -60 * DAY + SECOND, -40 * DAY):
            await plant.step_clock(step)
            await plant.publish(sns_address, 0)
            seqs.append(plant.domain_store.journal.end.seq)
            times.append(plant.now)
        assert (seqs, plant.read_xs(sns_address)) == (sorted(set(seqs)), sorted(times))


def test_adjusted_days_agree_with_a_plain_model():
    rng = random.Random(1)
    for _ in range(300):
        shifts = [DayShift(*sorted(rng.choices(range(20), k=2)), rng.randint(1, 9)) for _ in range(rng.randrange(4))]
        sweep = Sweep(rng.randrange(30), Retention(), {}, shifts, is_daily=rng.random() < 0.5)
        first_day, last_day = sorted(rng.choices(range(25), k=2))
        days = range(first_day, last_day + 1)
        day_counts = [[shift.day_count for shift in shifts if shift.first_day <= day <= shift.last_day] for day in days]
        expected = [
            sweep.today - sweep.is_daily if day > sweep.today else min(day + max(counts, default=0), sweep.today)
            for day, counts in zip(days, day_counts, strict=True)
        ]
        assert sweep.adjust_days(np.array(days)).tolist() == expected
        assert sweep.adjust_day_range(first_day, last_day) == (min(expected), max(expected))


def test_nodes_share_one_hold_and_their_running_times_do_not_add_up(plant):
    plant.now += 30 * DAY
    monitors = [ClockMonitor(plant.database, lambda: plant.now, lambda: plant.running_time)]
    monitors[0].save()
    monitors.append(ClockMonitor(plant.database, lambda: plant.now, lambda: plant.running_time))
    for _ in range(24):
        assert [monitor.read_trusted_time() for monitor in monitors] == [None, None]
        plant.now, plant.running_time = plant.now + HOUR, plant.running_time + HOUR
        for monitor in monitors:
            monitor.save()
    assert [monitor.read_trusted_time() for monitor in monitors] == [plant.now] * 2

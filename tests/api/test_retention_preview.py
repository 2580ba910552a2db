"""A preview counts exactly what the next daily sweep deletes, and changes nothing."""

from contextlib import closing

import pytest

from metric_broker.client import Client
from metric_broker.model.times import DAY
from metric_broker.store.database.sqlite import SqliteDatabase
from metric_broker.store.metadata.documents import Retention
from tests.api.clocked_broker import MIDNIGHT, ClockedBroker
from tests.support.queries import expect_error, format_offset

ADDRESS = 0x000C4B01


@pytest.mark.anyio
@pytest.mark.parametrize(("max_points", "expected_xs"), [(None, [2, 4, 5, 6]), (3, [2, 5, 6]), (5, [2, 4, 5, 6])])
async def test_a_preview_counts_what_the_next_daily_sweep_deletes(tmp_path, max_points, expected_xs):
    with closing(SqliteDatabase(tmp_path / "broker.db")) as database:
        plant = ClockedBroker(database)
        async with plant.run():
            for day, xs in enumerate([(1, 2, 3), (4,), (2, 5, 6)]):
                await plant.advance_to(MIDNIGHT + day * DAY + DAY * 3 // 4)
                await plant.publish(ADDRESS, *xs)
            sweep = plant.broker.deletion.build_next_sweep(Retention(2, max_points))
            assert plant.domain_store.reader.preview_sweep(sweep, 0xC, lambda: None) == (6, 6 - len(expected_xs))
            plant.set_retention(ADDRESS, 2, max_points)
            await plant.advance_to(MIDNIGHT + 3 * DAY)
            assert plant.read_xs(ADDRESS) == expected_xs


def test_a_preview_lists_the_selected_groups_with_points_and_deletes_nothing(domain):
    for address in ("000C:4F01", "000C:4F02", "000E:4F01", "0020:4F01"):
        domain.publish(address, map(format_offset, range(3)), [1, 2, 3])
    body = {"groups": [["0000", "000F"]], "retention_days": 5, "max_points": 4}
    with Client(domain.url, domain.name, domain.key) as client:
        previews = client.preview_retention("0000-000F", 5, 4)
    assert previews == [
        {"group": "000C", "count": 6, "deleted": 2},
        {"group": "000E", "count": 3, "deleted": 0},
    ]
    assert len(domain.read_points("000C:4F01")) == 3
    assert "retention_days" in expect_error(domain, "POST", "/retention/preview", body | {"retention_days": 0})

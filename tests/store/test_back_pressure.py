"""A full head holds back the Domain that filled it, and no other."""

import asyncio
import threading

import pytest

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.model.batch import allocate_ops
from metric_broker.model.ops import OpType
from metric_broker.store import seal_policy
from metric_broker.store.blocks import seal
from metric_broker.store.store import Store
from tests.api.clocked_broker import ClockedBroker

ADDRESS = 0x000C4B01


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_only_the_domain_that_fills_the_head_waits_for_the_seal(sqlite_database, monkeypatch, anyio_backend):
    may_seal, seal_head = threading.Event(), seal.seal_head
    monkeypatch.setattr(seal, "seal_head", lambda *arguments: may_seal.wait(60) and seal_head(*arguments))
    monkeypatch.setattr(seal_policy, "_SEAL_AT_BYTES", 4000)
    monkeypatch.setattr(seal_policy, "_HEAD_BUDGET_BYTES", 8000)
    plant = ClockedBroker(sqlite_database)
    other_key = Credentials(Store(sqlite_database, lambda: plant.now, 0).registry).create_domain("other")
    async with plant.run():
        try:
            await plant.publish(ADDRESS, *range(1000))
            plant.broker.maintenance.schedule_work()
            held_back = asyncio.create_task(plant.publish(ADDRESS, 1000))
            for x in range(3):
                ops = allocate_ops(1)
                ops["op_type"], ops["address"], ops["x"] = OpType.PUB, ADDRESS, x
                await plant.broker.publish(plant.broker.credentials.authenticate("other", other_key), ops)
                assert not ops["error"].any()
            assert plant.broker.maintenance.throttled_domains == {"plant"} and not held_back.done()
        finally:
            may_seal.set()
        await held_back
        assert plant.read_xs(ADDRESS) == list(range(1001))

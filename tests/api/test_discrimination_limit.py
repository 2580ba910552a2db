"""A Domain has a bounded number of shared discriminations."""

import pytest

from metric_broker.model import limits
from metric_broker.model.addresses import parse_address
from metric_broker.model.errors import LimitError


@pytest.mark.anyio
async def test_over_the_limit_stored_discriminations_still_open_and_change(plant, monkeypatch):
    async with plant.run():
        plant.settings.update_tags({parse_address("000C:4100"): {"texts": {1: "ON"}}})
        monkeypatch.setattr(limits, "SHARED_DISCRIMINATIONS", 2)
        for name in "ab":
            plant.settings.put_discrimination(name, {1: name})
        with pytest.raises(LimitError, match="shared_discriminations=2"):
            plant.settings.put_discrimination("c", {})
    monkeypatch.setattr(limits, "SHARED_DISCRIMINATIONS", 1)
    async with plant.run():
        plant.settings.put_discrimination("b", {1: "changed"})
        stored = plant.domain_store.domain.discriminations
        assert [stored[name].items for name in "ab"] == [{1: "a"}, {1: "changed"}]

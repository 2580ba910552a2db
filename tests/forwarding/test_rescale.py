"""The bits that `move` stages for a rescale in place are no measurements."""

from metric_broker.client import Client
from metric_broker.client.move import Move
from tests.forwarding.harness import publish_values, read_values, start_forward, wait_until_equal
from tests.support.queries import format_offset

ADDRESS = "0100:4F00"


def test_staged_values_reach_neither_promql_nor_the_centre(site, centre, monkeypatch):
    publish_values(site, ADDRESS, {0: 215})
    publish_values(site, "0100:43FF", {0: "7"})
    start_forward(site, centre)
    with Client(site.url, site.name, site.key) as client:
        purge, observed = client.purge, []

        def observe_and_purge(target):
            response = client.query("expr", 'sum(metric{group="0100"})', until=format_offset(1))
            observed.extend(series["y"] for series in response["series"])
            return purge(target)

        monkeypatch.setattr(client, "purge", observe_and_purge)
        move = Move(client, ADDRESS, ADDRESS, {}, scale=0.1)
        assert (move.validate(), move.run()) == (1, 1)
    assert observed == [[222], [28.5]]
    wait_until_equal(site, centre)
    assert read_values(centre, ADDRESS) == [21.5]

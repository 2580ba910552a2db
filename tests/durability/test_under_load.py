"""Short forms of the long run's parts, and `backup`."""

from functools import partial

import pytest
from typer.testing import CliRunner

from metric_broker.cli.main import app
from tests.durability import kills, many_connections, soak
from tests.durability.resource_usage import ResourceUsage
from tests.durability.traffic import Publisher, Workers
from tests.support.server import Domain, Server, wait_until


def test_after_kill_9_every_acked_message_is_stored_and_any_other_is_complete_or_absent(tmp_path):
    assert kills.run(tmp_path, 2, with_fleet=False)["acked messages"] >= 6


def test_a_backup_made_while_serving_holds_all_that_was_acked_before_it(tmp_path, own_server, own_domain):
    publisher, copy = Publisher(1), tmp_path / "copy"
    stream = partial(publisher.stream, own_domain, interval_seconds=0.005)
    with Workers(stream, partial(kills.DeletionLoad().run_deletions, own_domain)):
        wait_until(lambda: len(publisher.acked) >= 50)
        acked_before = len(publisher.acked)
        assert own_server.run_command("backup", str(copy)).returncode == 0
        acked_after = len(publisher.acked)
        wait_until(lambda: len(publisher.acked) >= acked_after + 10)
    assert publisher.check_stored(own_domain) == set(range(publisher.sent))
    last_seq = int(own_domain.call("GET", "/metric/info")["seq"])

    assert CliRunner().invoke(app, ["verify", "--data", str(copy)]).exit_code == 0
    with Server(copy) as restored:
        domain = Domain(restored, own_domain.name, own_domain.key)
        stored = publisher.read_stored(domain)
        assert stored == set(range(len(stored))) and acked_before <= len(stored) < publisher.sent
        assert publisher.publish(domain)
        assert int(domain.call("GET", "/metric/info")["seq"]) > last_seq


def test_many_connections_are_all_served_and_leave_nothing_open(tmp_path):
    many_connections.run(tmp_path, 120, 30, round_count=3)


def test_a_mixed_load_loses_nothing_and_its_resource_usage_stays_flat(tmp_path):
    counts = soak.run(tmp_path, 3, with_fleet=False)
    assert counts["acked points"] and counts["purges"]


@pytest.mark.parametrize(("field", "step"), list(zip(ResourceUsage._fields, (10, 5, 3, 1, 1, 3), strict=True)))
def test_steady_growth_is_detected(field, step):
    start = ResourceUsage(300, 8, 30, 10, 4, 10)
    periods = [start._replace(**{field: getattr(start, field) + period * step}) for period in range(15)]
    with pytest.raises(AssertionError, match=f"{field} grew"):
        soak.assert_no_growth(periods, 1_000_000)

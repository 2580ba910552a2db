"""Forwarding through outages, crashes, a full disk and a restore."""

import random
import resource
import shutil
from contextlib import closing

import pytest

from metric_broker.model.addresses import Ranges
from metric_broker.store.forwarding.documents import Forward
from tests.forwarding.harness import (
    UnreliableProxy,
    get_status,
    publish_values,
    read_saved_progress,
    read_values,
    remove_forwards,
    start_forward,
    wait_until_equal,
)
from tests.support.queries import open_database, publish_noise, seal
from tests.support.server import Server, wait_until

FIRST, SECOND = "0100:4F00", "0101:4F00"


def make_random_changes(site, rng, step):
    for _ in range(3):
        address = f"010{rng.randrange(3)}:4F0{rng.randrange(3)}"
        publish_values(site, address, {rng.randrange(200): step + rng.random() for _ in range(rng.choice([1, 100]))})
    site.call("PUT", f"/metric/tags/{address}", {"name": f"step {step}"})
    site.call("POST", "/metric/data", {"measurements": [{"address": "0103:3F00", "y": step}]})
    line = f'pump,n={rng.randrange(3)} state="state {rng.randrange(9)}" {rng.randrange(100)}'
    site.http.post(f"{site.url}/write?db=0104&precision=s", content=line).raise_for_status()


@pytest.mark.parametrize(("seed", "replay_mb"), [(1, "64"), (2, "0")])
def test_the_centre_ends_equal_through_a_faulty_link_and_crashes_of_both_sides(tmp_path, seed, replay_mb):
    rng = random.Random(seed)
    with (
        Server(tmp_path / "site", "--replay-mb", replay_mb) as site_server,
        Server(tmp_path / "centre") as centre_server,
        UnreliableProxy(centre_server.port, seed) as proxy,
    ):
        site, centre = site_server.open_default_domain(), centre_server.open_default_domain()
        make_random_changes(site, rng, 0)
        start_forward(site, centre, proxy.url)
        proxy.fault_rate = 0.15
        for step in range(1, 21):
            sent_bytes = proxy.sent_bytes
            make_random_changes(site, rng, step)
            wait_until(lambda sent_bytes=sent_bytes: proxy.sent_bytes > sent_bytes, timeout=60)
            if step % 5 == 0:
                crashed = site_server if step % 10 else centre_server
                crashed.kill()
                crashed.start()
            elif rng.random() < 0.2:
                seal(site)
        assert proxy.fault_count
        proxy.fault_rate = 0
        wait_until_equal(site, centre)
        wait_until(lambda: get_status(site)["lag_seconds"] == 0)
        seq = centre.call("GET", "/metric/info")["seq"]
        proxy.replay_requests()
        assert centre.call("GET", "/metric/info")["seq"] == seq
        wait_until_equal(site, centre)
        assert "Traceback" not in site_server.log.read_text() + centre_server.log.read_text()


def test_an_outage_beyond_the_replay_window_and_retention_loses_nothing_and_sends_little_again(tmp_path, domain, proxy):
    with Server(tmp_path / "data", "--replay-mb", "1") as site_server:
        site = site_server.open_default_domain()
        publish_noise(site, FIRST, 50_000)
        start_forward(site, domain, proxy.url)
        wait_until(lambda: len(domain.call("GET", "/metric/series")["series"]) and not get_status(site)["lag_seconds"])

        proxy.is_down = True
        publish_values(site, FIRST, {7: 7.0, 60_000: 1.0})
        wait_until(lambda: get_status(site)["last_error"])
        site.call("PUT", "/metric/defaults", {"retention_days": 1, "max_points": 10})
        first_seq = int(site.call("GET", "/metric/info")["seq"])
        for _ in range(4):  # each is a third of the window
            seq = int(site.call("GET", "/metric/info")["seq"])
            publish_noise(site, SECOND, 35_000)
            wait_until(lambda seq=seq: read_saved_progress(site).seq > seq)
            assert seal(site) == 0
        assert int(site.call("GET", "/metric/info")["oldest_seq"]) > first_seq
        site_server.kill()
        site_server.start()
        assert (seal(site), get_status(site)["lag_seconds"] > 0) == (0, True)

        sent_bytes, proxy.is_down = proxy.sent_bytes, False
        wait_until_equal(site, domain)
        assert proxy.sent_bytes - sent_bytes < 10 * 35_000
        assert wait_until(lambda: seal(site)) == 50_001 + 35_000 - 20


@pytest.mark.parametrize("replay_mb", ["64", "0"])
def test_the_site_notices_that_the_centre_was_restored_and_sends_what_is_missing(tmp_path, replay_mb):
    with Server(tmp_path / "site", "--replay-mb", replay_mb) as site_server, Server(tmp_path / "centre") as server:
        site, centre = site_server.open_default_domain(), server.open_default_domain()
        publish_values(site, FIRST, {0: 0})
        start_forward(site, centre)
        wait_until_equal(site, centre)
        assert server.run_command("backup", str(tmp_path / "backup")).returncode == 0
        publish_values(site, FIRST, {0: 10, 1: 1})
        publish_values(site, SECOND, {0: 2})
        site.call("PUT", f"/metric/tags/{FIRST}", {"name": "renamed"})
        wait_until_equal(site, centre)
        seal(site)

        server.kill()
        shutil.rmtree(server.data)
        shutil.move(tmp_path / "backup", server.data)
        server.start()
        wait_until_equal(site, centre)


def test_a_full_disk_at_the_centre_is_shown_and_loses_nothing(site, own_server):
    centre, pid = own_server.open_default_domain(), own_server.process.pid
    publish_values(site, FIRST, {0: 0})
    start_forward(site, centre)
    wait_until_equal(site, centre)
    original_limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, original_limits[1]))
    publish_values(site, FIRST, {1: 1})
    wait_until(lambda: "503" in (get_status(site)["last_error"] or ""))
    assert read_values(centre, FIRST) == [0]
    resource.prlimit(pid, resource.RLIMIT_FSIZE, original_limits)
    wait_until_equal(site, centre)
    wait_until(lambda: get_status(site)["last_error"] is None)


def test_both_sides_work_on_postgres(postgres_server):
    site, centre = (postgres_server.create_domain(f"forward-{role}") for role in ("site", "centre"))
    rng = random.Random(3)
    make_random_changes(site, rng, 0)
    start_forward(site, centre)
    wait_until_equal(site, centre)
    make_random_changes(site, rng, 1)
    wait_until_equal(site, centre)
    for _ in range(2):
        centre.call("POST", "/metric/purge", {"target": "0103"})
    start_forward(site, centre, name="again")
    wait_until(lambda: not any(info["lag_seconds"] for info in site.call("GET", "/metric/forwards")["forwards"]))
    assert centre.read_points("0103:3F00") == []
    remove_forwards(site)


def test_a_corrupt_series_is_held_and_the_rest_is_sent(own_server, domain):
    site, intact = own_server.open_default_domain(), "0100:4F01"
    publish_noise(site, FIRST, 40_000)
    seal(site)
    publish_values(site, intact, {0: 1})
    assert own_server.stop() == 0
    with closing(open_database(own_server.data, None)) as database, database.write() as transaction:
        for table in ("chunks", "blocks"):
            transaction.query(f"UPDATE {table} SET data = zeroblob(length(data))")
    own_server.start()
    start_forward(site, domain)
    wait_until(lambda: read_values(domain, intact) == [1])
    publish_values(site, intact, {1: 2})
    wait_until(lambda: read_values(domain, intact) == [1, 2])
    (held,) = get_status(site)["held"]
    assert (held["address"], "cannot be read" in held["reason"], read_values(domain, FIRST)) == (FIRST, True, [])


@pytest.mark.parametrize(("synced_day", "held"), [(None, "0100-0101"), (98, "0100-0101"), (99, "0101"), (100, "0101")])
def test_retention_resumes_only_for_a_forward_that_was_in_sync_yesterday(synced_day, held):
    forward = Forward("id", "url", "key", "default", Ranges(((0x100, 0x101),)), synced_day, Ranges(((0x101, 0x101),)))
    assert forward.get_unsent_groups(today=100).to_text() == held

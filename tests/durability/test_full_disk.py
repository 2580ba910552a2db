"""A real server on a small file system of its own."""

import errno
import subprocess
from functools import partial

import httpx
import pytest

from metric_broker.model.limits import MIB
from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.database.disk_space import DiskSpaceMonitor
from tests.durability.resource_usage import is_healthy
from tests.durability.traffic import Publisher
from tests.support.requirements import require
from tests.support.server import Server, wait_until


@pytest.fixture
def disk(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", directory], capture_output=True)
    require(mount.returncode == 0, "permission to mount a tmpfs")
    yield directory
    subprocess.run(["umount", directory], check=True)


def fill_disk(disk):
    with (disk / "another-program").open("ab", buffering=0) as file, pytest.raises(OSError) as failure:
        while True:
            file.write(bytes(MIB))
    assert failure.value.errno == errno.ENOSPC


def assert_only_pubs_fail(domain, publisher, revoked):
    assert not publisher.publish(domain)
    response = domain.http.post("/metric/data", json={"measurements": [{"address": "0010:3E00", "y": 1}]})
    assert (response.status_code, response.json()["code"]) == (503, "internal")
    health = httpx.get(f"{domain.url}/health")
    assert health.status_code == 503 and "disk" in health.text
    publisher.check_stored(domain)
    (key,) = [key for key in domain.call("GET", "/keys")["keys"] if not key["admin"]]
    domain.call("DELETE", f"/keys/{key['id']}")
    assert revoked.http.get("/me").status_code == 401


def test_a_disk_filled_with_points_is_freed_by_a_purge(disk):
    """The hardest case: random values don't compress, and spread over many series they are still unsealed."""
    with Server(disk) as server:
        domain, kept = server.open_default_domain(), Publisher(1)
        bulk = [Publisher(0x0100 + 2 * number, sizes=[999]) for number in range(16)]
        revoked = domain.with_claims({"groups": ["0001"], "flags": "S"})
        assert kept.publish(domain, 5)
        while all(publisher.publish(domain, 20) for publisher in bulk):
            pass
        assert_only_pubs_fail(domain, kept, revoked)
        for publisher in bulk:
            publisher.check_stored(domain)
            for group in publisher.groups:
                domain.call("POST", "/metric/purge", {"target": group})
            assert not publisher.read_stored(domain)
        wait_until(partial(is_healthy, server))
        assert kept.publish(domain, 5)
        kept.check_stored(domain)


def test_service_returns_after_another_program_filled_the_disk(disk):
    with Server(disk) as server:
        domain, publisher = server.open_default_domain(), Publisher(1)
        revoked = domain.with_claims({"groups": ["0001"], "flags": "S"})
        assert publisher.publish(domain, 50)
        domain.publish("0020:4E00", ["2026-01-01T00:00:00Z"], [1])
        wait_until((disk / "ballast").exists)
        fill_disk(disk)
        wait_until(lambda: not (disk / "ballast").exists())
        assert_only_pubs_fail(domain, publisher, revoked)
        assert domain.call("POST", "/metric/purge", {"target": "0020"}) == {"deleted": 1}

        server.kill()
        fill_disk(disk)
        server.start()
        publisher.check_stored(domain)

        (disk / "another-program").unlink()
        wait_until(partial(is_healthy, server))
        assert publisher.publish(domain, 5)
        publisher.check_stored(domain)
        wait_until((disk / "ballast").exists)


def test_a_ballast_file_truncated_by_a_crash_is_recreated(disk):
    directory = DataDirectory(disk)
    directory.ballast_path.touch()
    DiskSpaceMonitor(directory).maintain_ballast()
    assert directory.ballast_path.stat().st_blocks * 512 >= 8 * MIB

"""The wheel holds all that the broker needs, away from the checkout."""

import subprocess
import sys
import zipfile

import httpx

from tests.support.requirements import PROJECT
from tests.support.server import Server

CLIENT = """
import sys
import metric_broker
from metric_broker.client import Client

with Client(sys.argv[1], key=sys.argv[2]) as client:
    client.publish("000C:3E01", 23.5)
print(metric_broker.__file__)
"""


def test_the_wheel_serves_its_pages_and_its_client_publishes(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, PROJECT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    with Server(tmp_path / "data", env={"PYTHONPATH": str(site)}) as server:
        for path in ("/me/metric/", "/playground/metric/", "/docs"):
            assert httpx.get(server.url + path).status_code == 200
        domain = server.open_default_domain()
        command = [sys.executable, "-c", CLIENT, server.url, domain.key]
        used = subprocess.run(command, env={"PYTHONPATH": str(site)}, cwd=tmp_path, capture_output=True, text=True)
        assert used.stdout.startswith(str(site)), used.stderr
        assert [y for _, y in domain.read_points("000C:3E01")] == [23.5]

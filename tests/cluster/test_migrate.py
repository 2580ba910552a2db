"""`migrate` moves an embedded broker to PostgreSQL, whole or not at all."""

import subprocess
import time
from contextlib import closing

import pytest

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.model.errors import ConflictError, CorruptionError
from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.database.postgres import PostgresDatabase
from metric_broker.store.database.transfer import transfer_database
from metric_broker.store.metadata.registry import Registry
from tests.cluster.nodes import connect_via
from tests.support.postgres import execute
from tests.support.server import COMMAND, Domain, Server
from tests.support.websocket import WebSocketTestClient

ADDRESS = "000C:6F01"


def read_all_state(domain):
    paths = ("series", "snapshot", "groups", "audit", f"tags/{ADDRESS}")
    return [domain.read_points(ADDRESS), *(domain.call("GET", f"/metric/{path}") for path in paths)]


def test_points_settings_credentials_and_cursors_survive_the_transfer(own_server, postgres, tmp_path):
    url = postgres.create_database()
    command = [*COMMAND, "migrate", "--data", own_server.data, "--database", url]
    domains = [own_server.open_default_domain(), own_server.create_domain("plant-b")]
    for number, domain in enumerate(domains):
        domain.call("PUT", f"/metric/tags/{ADDRESS}", {"name": f"Kjøler {number}"})
        domain.call("PUT", "/metric/groups/000C", {"retention_days": 30})
        domain.publish(ADDRESS, range(2000), range(number, 2000 + number))
        domain.call("POST", "/metric/purge", {"target": ADDRESS, "until": 10})
        for x in range(70):  # unsealed, and more records than are copied at once
            domain.publish(ADDRESS, [-x], [x])
    token = Domain(own_server, "default", domains[0].call("POST", "/tokens", {})["token"])
    cursor = token.call("GET", "/metric/info")["seq"]
    domains[0].publish(ADDRESS, [5000], [0.1])
    before = list(map(read_all_state, domains))

    rejected = subprocess.run(command, capture_output=True, text=True)
    assert rejected.returncode == 1 and str(own_server.data) in rejected.stderr
    own_server.stop()
    subprocess.run(command, check=True)

    with Server(tmp_path / "node", database=url) as node:
        assert [read_all_state(connect_via(node, domain)) for domain in domains] == before
        with WebSocketTestClient(connect_via(node, token), "json") as subscriber:
            assert [meas["y"] for meas in subscriber.request({"op": "sub", "address": ADDRESS, "since": cursor})] == [
                0.1
            ]
        assert connect_via(node, domains[0]).call("POST", "/metric/purge", {"target": "000C"}) == {"deleted": 2061}


@pytest.fixture
def source(tmp_path):
    with closing(DataDirectory(tmp_path / "data").create().open_database()) as database:
        Credentials(Registry(database, time.time_ns)).create_domain("plant")
        yield database


def test_every_table_is_moved_and_only_once(source, postgres):
    tables = {name for (name,) in source.query("SELECT name FROM sqlite_schema WHERE type = 'table'")}
    with closing(PostgresDatabase(postgres.create_database())) as target:
        assert set(transfer_database(source, target)) == tables
        with pytest.raises(ConflictError, match="holds Domains already"):
            transfer_database(source, target)


def test_a_copy_that_reads_back_differently_leaves_nothing_behind(source, postgres):
    url = postgres.create_database()
    with closing(PostgresDatabase(url)) as target:
        execute(url, "CREATE RULE spoil AS ON INSERT TO domains DO ALSO UPDATE domains SET swept_day = 0")
        with pytest.raises(CorruptionError, match="domains"):
            transfer_database(source, target)
        assert target.query("SELECT 1 FROM documents UNION ALL SELECT 1 FROM domains") == []

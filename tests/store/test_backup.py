"""A backup holds no secret and no purged value, and SQLite writes only inside the data directory."""

import struct
from contextlib import closing
from pathlib import Path

import pytest

from metric_broker.store.database.data_directory import DataDirectory
from tests.support.mqtt import MqttServer, MqttTestClient
from tests.support.queries import seal
from tests.support.server import Domain, Server
from tests.support.websocket import WebSocketTestClient

ADDRESS, SECRET_Y = "000C:6F01", 1234.56789012345


def read_files(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir())


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_backup_holds_neither_the_admin_key_nor_a_purged_value(own_server, tmp_path, is_sealed):
    domain, backup = own_server.open_default_domain(), tmp_path / "backup"
    domain.publish(ADDRESS, [1, 2], [1, SECRET_Y])
    domain.publish("000D:6F01", [1], [5])
    if is_sealed:
        seal(domain)
    domain.call("POST", "/metric/purge", {"target": ADDRESS, "from": 2})
    cursor = domain.call("GET", "/metric/info")["seq"]
    domain.publish(ADDRESS, [3], [3])
    audit_page = domain.call("GET", "/metric/audit")
    assert struct.pack("<d", SECRET_Y) in read_files(own_server.data)

    assert own_server.run_command("backup", str(backup)).returncode == 0
    assert [path.name for path in backup.iterdir()] == ["broker.db"]
    assert [path.stat().st_mode & 0o077 for path in (backup, backup / "broker.db")] == [0, 0]
    assert struct.pack("<d", SECRET_Y) not in read_files(backup) and domain.key.encode() not in read_files(backup)
    with Server(backup) as server:
        restored = Domain(server, "default", domain.key)
        assert (restored.read_points(ADDRESS), restored.read_points("000D:6F01")) == ([(1, 1), (3, 3)], [(1, 5)])
        assert restored.call("GET", "/metric/audit") == audit_page
        with WebSocketTestClient(restored, "json") as client:
            assert [meas["y"] for meas in client.request({"op": "sub", "address": ADDRESS, "since": cursor})] == [3]


def test_a_backup_right_after_a_purge_waits_for_the_mqtt_checkpoint(tmp_path):
    with MqttServer(tmp_path / "data") as server:
        domain = server.open_default_domain()
        with MqttTestClient(domain) as client:
            client.publish("plant/state", b"on")
        domain.publish(ADDRESS, [1], [SECRET_Y])
        domain.call("POST", "/metric/purge", {"target": ADDRESS})
        result = server.run_command("backup", str(tmp_path / "backup"))
    assert (result.returncode, struct.pack("<d", SECRET_Y) in read_files(tmp_path / "backup")) == (0, False)


def test_sqlite_creates_no_file_outside_the_data_directory(tmp_path):
    open_paths = set()

    def list_open_paths():
        return {link.readlink() for link in Path("/proc/self/fd").iterdir() if link.is_symlink()}

    with closing(DataDirectory(tmp_path).open_database()) as database:
        with database.write() as transaction:
            transaction.query("CREATE TABLE filler (id INTEGER PRIMARY KEY, data BLOB NOT NULL)")
            transaction.query(
                "WITH RECURSIVE ids(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < 1000)"
                " INSERT INTO filler SELECT id, randomblob(4000) FROM ids"
            )
        paths_before = list_open_paths()
        database._writer.raw.set_progress_handler(lambda: open_paths.update(list_open_paths()), 500)
        with database.write() as transaction:
            # Within a transaction, rewriting pages that are already dirty needs a statement journal.
            for _ in range(2):
                transaction.query("UPDATE filler SET data = randomblob(4000), id = id + 1000")
        database.shrink()
    temporary_paths = {path for path in open_paths - paths_before if path.name.endswith("(deleted)")}
    assert {path.parent for path in temporary_paths} == {tmp_path}

"""No ack precedes the fsync, or reports a message that the disk has not taken."""

import re
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest

from tests.support import mqtt
from tests.support.mqtt import FOREVER, MqttServer, encode_publish
from tests.support.requirements import require
from tests.support.server import wait_until
from tests.support.strace import trace_server


@pytest.fixture
def own_domain(tmp_path):
    with MqttServer(tmp_path / "data") as server:
        yield server.open_default_domain()


def test_the_fsync_precedes_puback_and_pubrec(own_domain, connect):
    mqtt.create_mapping(own_domain, "m", "a")
    client = connect(to=own_domain)
    # A slow fsync gives an early ack every chance to show.
    expressions = ("trace=pwrite64,write,sendto,fsync,fdatasync", "inject=fsync,fdatasync:delay_enter=20000")
    with trace_server(own_domain.server, *expressions) as trace:
        for qos, packet_type in ((1, mqtt.PUBACK), (2, mqtt.PUBREC)):
            client.send(encode_publish("a", f'{{"MARKER": {qos}}}', qos, int.from_bytes(b"ID"), retain=True))
            client.expect(packet_type)
        client.drain()
    steps = ""
    for line in trace.read_text().splitlines():
        if re.search(r'pwrite64\(\d+<[^>]*-wal>.*MARKER\\": ', line):
            steps += "write "
        elif re.search(r"sync(\(| resumed).*= 0", line):
            steps += "sync "
        elif re.search(r'<socket:.*"[@P]\\2ID"', line):
            steps += "ack "
    assert re.fullmatch(r"((sync )*(write )+(sync )+ack ){2}(write |sync )*", steps), steps


@pytest.mark.parametrize("fault", ["pwrite64:error=ENOSPC", "fsync,fdatasync:error=EIO"])
def test_a_failed_commit_is_neither_acked_nor_delivered(own_domain, connect, fault):
    subscriber, publisher = connect(to=own_domain), connect(to=own_domain, will=("will", "offline", 1, False, b""))
    subscriber.subscribe("#")
    with trace_server(own_domain.server, f"trace={fault.partition(':')[0]}", f"inject={fault}"):
        publisher.send(encode_publish("a", "lost", 1))
        assert (publisher.wait_for_close(), publisher.last_packets) == (0x89, [])
        assert connect(to=own_domain).connect_code == 0x88
    assert subscriber.receive_message().payload == b"offline"
    connect(to=own_domain).publish("a", "stored")
    assert subscriber.drain_payloads() == ["stored"]


def test_on_a_full_disk_exactly_the_acked_messages_are_stored(tmp_path, connect):
    disk = tmp_path / "disk"
    disk.mkdir()
    mounting = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], capture_output=True)
    require(mounting.returncode == 0, "permission to mount a tmpfs")
    try:
        server = MqttServer(disk / "data")
        server.log = tmp_path / "log"
        with server:
            domain = server.open_default_domain()
            mqtt.create_mapping(domain, "m", "a", fields=["n"])
            publisher, acked_count = connect(to=domain, version=4), 0
            with suppress(EOFError):
                while acked_count < 1000:
                    publisher.publish("a", f'{{"n": {acked_count}, "padding": "{"x" * 500_000}"}}')
                    acked_count += 1
            assert 0 < acked_count < 1000
            assert mqtt.read_values(domain) == {"m_n": list(range(acked_count))}
    finally:
        subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_corruption_ends_the_session_instead_of_leaving_a_gap(own_domain, connect, is_checkpointed):
    server, subscriber = own_domain.server, connect("s", to=own_domain, expiry=FOREVER)
    subscriber.subscribe("a")
    subscriber.disconnect()
    publisher = connect(to=own_domain)
    for payload in ("first", "MARKER", "last"):
        publisher.publish("a", payload)
    publisher.disconnect()
    server.stop() if is_checkpointed else server.kill()
    with closing(sqlite3.connect(next(server.data.glob("*.db")))) as database, database:
        table = "mqtt_state" if is_checkpointed else "journal"
        sql = f"UPDATE {table} SET data = CAST(replace(data, 'MARKER', 'MARKED') AS BLOB) WHERE instr(data, 'MARKER')"
        assert database.execute(sql).rowcount == 1
    verification = server.run_command("verify")
    assert verification.returncode and "corrupt" in verification.stdout + verification.stderr
    server.start()
    assert not connect("s", to=own_domain, expiry=FOREVER).session_present
    wait_until(lambda: "corrupt" in server.log.read_text())

"""`metric-broker serve` as an operator uses it."""

import csv
import os
import pty
import re
import socket
import sqlite3
import ssl
import subprocess
import time
from contextlib import closing

import httpx
import numpy as np
import pytest
import trustme
from websockets.sync.client import connect

from metric_broker.model.times import format_time, parse_time
from tests.support.requirements import require_sample_data
from tests.support.server import COMMAND, Server, find_free_port
from tests.support.websocket import WebSocketTestClient, build_bulk_message


def serve(*options):
    return subprocess.run([*COMMAND, "serve", *map(str, options)], capture_output=True, text=True, timeout=120)


def test_real_temperatures_reach_a_json_subscriber_and_survive_kill_9(own_server):
    with (require_sample_data() / "nab" / "machine_temperature_system_failure.csv").open() as file:
        rows = [(row["timestamp"].replace(" ", "T") + "Z", float(row["value"])) for row in csv.DictReader(file)]
    xs, ys = np.array([parse_time(x) for x, _ in rows]), np.array([y for _, y in rows])
    domain, received = own_server.open_default_domain(), []
    with WebSocketTestClient(domain, "json") as subscriber, WebSocketTestClient(domain, "bytes") as device:
        subscriber.request({"op": "sub-group", "group": "000C", "ack": True})
        for start in range(0, len(rows), 1000):
            device.exchange(build_bulk_message(12, 0x4F01, xs[start : start + 1000], ys[start : start + 1000]))
            received += [(meas["x"], meas["y"]) for meas in subscriber.receive()]
    assert len(received) == 22_695 and received == rows

    own_server.kill()
    own_server.start()
    stored = domain.read_points("000C:4F01", limit=10_000)
    assert len(stored) == 22_683 and stored == sorted(dict(rows).items())
    assert dict(stored)["2014-01-07T02:00:00Z"] == 94.13972336

    rejected = own_server.run_command("compact")
    assert rejected.returncode == 1 and "A server is running" in rejected.stderr
    assert own_server.stop() == 0
    before = (own_server.data / "broker.db").stat().st_size
    assert own_server.run_command("compact", "--replay-mb", "0").returncode == 0
    assert (own_server.data / "broker.db").stat().st_size < before / 2
    assert own_server.start().open_default_domain().read_points("000C:4F01") == stored


def test_the_first_start_says_what_to_do_and_keeps_its_files_to_its_owner(own_server):
    assert own_server.open_default_domain().call("GET", "/me")["admin"]
    assert "metric-broker demo" in own_server.log.read_text()
    assert [path for path in (own_server.data, *own_server.data.iterdir()) if path.stat().st_mode & 0o077] == []
    key = own_server.open_default_domain().key.encode()
    assert [path.name for path in own_server.data.iterdir() if key in path.read_bytes()] == ["admin.key"]

    second = serve("--data", own_server.data, "--port", find_free_port())
    assert second.returncode == 1 and "A server is running" in second.stderr
    conflict = serve("--data", own_server.data.with_name("other"), "--port", own_server.port)
    assert conflict.returncode == 1 and "choose another --host or --port" in conflict.stderr


def test_a_directory_in_a_newer_format_is_rejected_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "broker.db")) as database:
        database.execute("PRAGMA user_version = 99")
    before = (tmp_path / "broker.db").read_bytes()
    rejected = serve("--data", tmp_path)
    assert rejected.returncode == 1 and "format 99" in rejected.stderr
    assert (tmp_path / "broker.db").read_bytes() == before


def test_options_come_from_the_environment_and_a_terminal_gets_a_sign_in_link(tmp_path):
    port, (terminal, child_terminal) = find_free_port(), pty.openpty()
    options = {
        "METRIC_BROKER_DATA": str(tmp_path / "d"),
        "METRIC_BROKER_PORT": str(port),
        "METRIC_BROKER_DOMAIN": "acme",
    }
    with subprocess.Popen([*COMMAND, "serve"], env=os.environ | options, stdout=child_terminal) as process:
        try:
            os.close(child_terminal)
            with os.fdopen(terminal) as screen:
                link = next(line for line in screen if line.startswith("Console:"))
                token = re.fullmatch(rf"Console: +http://127.0.0.1:{port}/me/metric/#domain=acme&token=(\S+)\s*", link)[
                    1
                ]
                me = httpx.get(f"http://127.0.0.1:{port}/api/acme/me", headers={"Authorization": f"Bearer {token}"})
        finally:
            process.kill()
    assert me.json()["token"] and (tmp_path / "d" / "admin.key").exists()


def test_sigterm_acks_what_was_accepted_and_then_closes_with_1001(own_server):
    domain = own_server.open_default_domain()
    with WebSocketTestClient(domain, "bytes") as device:
        for start in range(0, 200_000, 1000):
            device.socket.send(build_bulk_message(1, 0x4F00, np.arange(start, start + 1000), 1.0))
        own_server.process.terminate()
        code, replies = device.wait_for_close()
    assert (code, own_server.process.wait(30)) == (1001, 0)
    assert sorted(path.name for path in own_server.data.iterdir() if path.name != "lock") == ["admin.key", "broker.db"]
    own_server.start()
    assert sum(series["count"] for series in domain.call("GET", "/metric/series")["series"]) == 1000 * len(replies)


def test_tls_carries_rest_and_websockets(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    assert "go together" in serve("--data", tmp_path / "data", "--tls-cert", pem).stderr
    with Server(tmp_path / "data", "--tls-cert", str(pem), "--tls-key", str(pem)) as server:
        assert httpx.get(f"https://127.0.0.1:{server.port}/health", verify=context).json() == {"status": "ok"}
        with connect(
            server.open_default_domain().build_socket_url("bytes").replace("ws:", "wss:"), ssl=context
        ) as device:
            for start in range(0, 200_000, 1000):
                device.send(build_bulk_message(1, 0x4F00, np.arange(start, start + 1000), 1.0))
            assert {device.recv(30)[2] for _ in range(200)} == {0x11}


class TestTimers:
    """On a server whose seconds last 30 ms."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with Server(
            tmp_path_factory.mktemp("quick") / "data", constants={"server.runtime._TICK_SECONDS": 0.03}
        ) as running:
            yield running

    def test_a_silent_peer_is_pinged_and_then_dropped_while_one_that_responds_stays(self, domain):
        with (
            WebSocketTestClient(domain, "json") as responsive,
            socket.create_connection(("127.0.0.1", domain.server.port)) as silent,
        ):
            path = domain.build_socket_url("json").split("/", 3)[3]
            headers = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13"
            silent.sendall(
                f"GET /{path} HTTP/1.1\r\nHost: x\r\n{headers}\r\nSec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode()
            )
            started = time.monotonic()
            assert silent.makefile("rb").read().endswith(b"\r\n\r\n\x89\x00")
            assert time.monotonic() - started > 60 * 0.03
            assert responsive.drain() == []

    def test_only_a_connection_that_used_since_is_kept_fresh_with_head(self, domain):
        with WebSocketTestClient(domain, "json") as resuming, WebSocketTestClient(domain, "json") as plain:
            plain.send({"op": "sub-group", "group": "000C"})
            resuming.request({"op": "sub-group", "group": "000C", "since": "now"})
            domain.publish("000D:4F01", [format_time(0)], [1])
            expected = [{"op": "head", "seq": domain.call("GET", "/metric/info")["seq"]}]
            assert {message[0]["op"] for message in iter(resuming.receive, expected)} <= {"head"}
            assert plain.drain() == []

"""The manual's HAProxy configuration, with only its addresses changed."""

import re
import subprocess
from types import SimpleNamespace

import httpx

from tests.cluster.nodes import connect_via
from tests.support.requirements import PROJECT, require_program
from tests.support.server import find_free_port, wait_until
from tests.support.websocket import WebSocketTestClient


def build_configuration(addresses):
    (text,) = re.findall(r"```haproxy\n(.*?)```", (PROJECT / "docs" / "cluster.md").read_text(), re.DOTALL)
    for old, port in addresses.items():
        assert text.count(old) == 1
        text = text.replace(old, f"127.0.0.1:{port}")
    return text


def test_the_balancer_spreads_sockets_and_requests_and_passes_a_dead_node_over(pair, domain, tmp_path):
    port, file, log = find_free_port(), tmp_path / "haproxy.cfg", tmp_path / "haproxy.log"
    nodes = {"10.0.0.11:8750": pair[0].port, "10.0.0.12:8750": pair[1].port, "10.0.0.13:8750": find_free_port()}
    file.write_text(build_configuration({"10.0.0.10:8750": port, **nodes}))
    with log.open("w") as output:
        balancer = subprocess.Popen([require_program("haproxy"), "-db", "-f", file], stdout=output, stderr=output)
    try:
        wait_until(lambda: "node3 is DOWN" in log.read_text())
        balanced = connect_via(SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port), domain)
        assert httpx.get(f"{balanced.url}/health").status_code == 200
        with WebSocketTestClient(balanced, "json") as first, WebSocketTestClient(balanced, "json") as second:
            for client in (first, second):
                client.request({"op": "sub-group", "group": "000C", "ack": True})
            balanced.publish("000C:6F01", [1], [1])
            assert first.receive() == second.receive()
        # A socket is logged when it ends, and its URL held the key.
        wait_until(lambda: log.read_text().count("/connect/json") == 2)
    finally:
        balancer.kill()
        balancer.wait()
    assert {*re.findall(r"(node\d) 101", log.read_text())} == {"node1", "node2"}
    assert domain.key not in log.read_text()

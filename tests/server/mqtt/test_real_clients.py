"""paho-mqtt, Mosquitto's command-line clients and a Mosquitto bridge."""

import getpass
import queue
import shutil
import subprocess

import paho.mqtt.client as paho
import pytest
import trustme

from tests.support import mqtt
from tests.support.mqtt import MqttServer
from tests.support.requirements import require, require_program
from tests.support.server import find_free_port, wait_until


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := directory / "server.pem")
    with MqttServer(directory / "data", "--tls-cert", str(pem), "--tls-key", str(pem)) as running:
        running.url, running.ca_file = running.url.replace("http:", "https:"), str(directory / "ca.pem")
        yield running
    assert "Traceback" not in running.log.read_text()


def open_domain(request, uses_tls):
    if not uses_tls:
        return request.getfixturevalue("domain")
    return request.getfixturevalue("tls_server").create_domain(f"d{abs(hash(request.node.name))}")


@pytest.mark.parametrize("version", [paho.MQTTv311, paho.MQTTv5])
@pytest.mark.parametrize("uses_tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("transport", ["tcp", "websockets"])
def test_paho_publishes_and_subscribes(request, transport, uses_tls, version):
    domain, events = open_domain(request, uses_tls), queue.SimpleQueue()
    mqtt.create_mapping(domain, "m", "a")
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=version, transport=transport)
    client.username_pw_set("any", domain.key)
    if uses_tls:
        client.tls_set(domain.server.ca_file)
    client.on_connect = lambda *_: client.subscribe("#", 2)
    client.on_subscribe = lambda *_: events.put("subscribed")
    client.on_message = lambda _client, _data, message: events.put((message.payload, message.qos))
    client.on_disconnect = lambda *_: events.put("disconnected")
    client.connect("127.0.0.1", domain.server.mqtt_port if transport == "tcp" else domain.server.port)
    client.loop_start()
    try:
        assert events.get(timeout=30) == "subscribed"
        for topic, payload, qos in (("a", b"0", 0), ("a", b"1", 1), ("a", b"2", 2), ("large", bytes(300_000), 1)):
            client.publish(topic, payload, qos)
            assert events.get(timeout=30) == (payload, qos)
        assert mqtt.read_values(domain) == {"m": [0, 1, 2]}
        client.disconnect()
        assert events.get(timeout=30) == "disconnected"
    finally:
        client.loop_stop()
    wait_until(lambda: domain.call("GET", "/metric/mqtt/clients")["total"] == 0)


@pytest.mark.parametrize("version", ["311", "5"])
@pytest.mark.parametrize("uses_tls", [False, True], ids=["tcp", "tls"])
def test_mosquitto_clients_queue_retain_and_report_a_wrong_password(request, uses_tls, version):
    domain = open_domain(request, uses_tls)
    options = ["-h", "127.0.0.1", "-p", str(domain.server.mqtt_port), "-V", version, "-u", "any", "-P", domain.key]
    options += ["--cafile", domain.server.ca_file] if uses_tls else []

    def run_client(program, *arguments):
        return subprocess.run(
            [require_program(program), *options, *arguments], capture_output=True, text=True, timeout=60
        )

    session = ["-c", "-i", "s", "-q", "2", "-t", "a/#"]
    assert run_client("mosquitto_sub", *session, "-E").returncode == 0
    for qos in "12":
        assert run_client("mosquitto_pub", "-q", qos, "-t", f"a/{qos}", "-m", f"at {qos}").returncode == 0
    assert run_client("mosquitto_sub", *session, "-v", "-C", "2").stdout == "a/1 at 1\na/2 at 2\n"
    assert run_client("mosquitto_pub", "-t", "state", "-m", "kept", "-r").returncode == 0
    assert run_client("mosquitto_sub", "-t", "state", "-C", "1").stdout == "kept\n"
    rejected = run_client("mosquitto_pub", "-P", "wrong", "-t", "a", "-n")
    assert rejected.returncode and "password" in rejected.stderr.lower()


def test_the_documented_commands_remove_the_messages_that_a_purge_leaves(domain, connect):
    options = ["-h", "127.0.0.1", "-p", str(domain.server.mqtt_port), "-u", "any", "-P", domain.key]
    mqtt.create_mapping(domain, "m", "a")
    subscriber = connect("s", expiry=60)
    subscriber.subscribe("a")
    subscriber.disconnect()
    connect().publish("a", "42", retain=True)
    assert domain.call("POST", "/metric/purge", {"target": "0100"})["deleted"] == 1

    def describe_messages():
        (topic,) = domain.call("GET", "/metric/mqtt/topics")["topics"]
        clients = domain.call("GET", "/metric/mqtt/clients")["clients"]
        return topic["payload"], topic["retained"], sum(client["queued_messages"] for client in clients)

    assert describe_messages() == ("42", True, 1)
    for program, *arguments in (
        ["mosquitto_pub", "-q", "1", "-r", "-n", "-t", "a"],
        ["mosquitto_sub", "-i", "s", "-t", "a", "-E"],
    ):
        subprocess.run([require_program(program), *options, *arguments], check=True, timeout=60)
    assert describe_messages() == ("", False, 0)


@pytest.mark.parametrize("version", ["mqttv311", "mqttv50"])
def test_a_mosquitto_bridge_carries_both_directions_without_an_echo(domain, connect, tmp_path, version):
    program = require(shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto"), "mosquitto")
    key, port = domain.with_claims({"topics": ["tele/#"], "flags": "PS"}).key, find_free_port()
    lines = [
        *(f"listener {port} 127.0.0.1", "allow_anonymous true", f"user {getpass.getuser()}"),
        *("connection metric-broker", f"address 127.0.0.1:{domain.server.mqtt_port}", "remote_username bridge"),
        *(f"remote_password {key}", "cleansession false", "notifications_local_only true"),
        *(f"bridge_protocol_version {version}", "topic tele/# both 1"),
    ]
    (tmp_path / "mosquitto.conf").write_text("\n".join(lines) + "\n")
    mqtt.create_mapping(domain, "m", "tele/{device}")
    with subprocess.Popen([program, "-c", tmp_path / "mosquitto.conf"], stderr=subprocess.DEVNULL) as bridge:
        try:
            wait_until(
                lambda: any(
                    session["subscriptions"] for session in domain.call("GET", "/metric/mqtt/clients")["clients"]
                )
            )
            local, remote = connect(), connect(to=domain, port=port)
            for client in (local, remote):
                client.subscribe("tele/#", options=5)
            remote.publish("tele/remote", "1", retain=True)
            assert local.receive_message().payload == b"1"
            local.publish("tele/local", "2")
            assert remote.receive_message().payload == b"2"
            remote.publish("tele/remote", "3")
            assert local.receive_message().payload == b"3"
            assert mqtt.read_values(domain) == {'m{device="remote"}': [1, 3], 'm{device="local"}': [2]}
        finally:
            bridge.terminate()

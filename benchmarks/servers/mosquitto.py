"""Mosquitto, which stores nothing, and the broker with its MQTT port."""

import getpass
import socket

import orjson

from benchmarks.servers.metric_broker import MetricBrokerServer
from benchmarks.servers.process import HOST, RunError, Server, find_free_port

# Without the limits on queues and messages in flight, it would drop messages that a scenario waits for.
CONFIGURATION = """
listener {port} {host}
user {user}
allow_anonymous true
connection_messages false
max_queued_messages 0
max_inflight_messages 0
"""


class Mosquitto(Server):
    name = "Mosquitto, storing nothing"
    password = ""

    def build_command(self) -> list[str]:
        self.mqtt_port, path = self.port, self.directory / "mosquitto.conf"
        path.write_text(CONFIGURATION.format(port=self.port, host=HOST, user=getpass.getuser()))
        return ["/usr/sbin/mosquitto", "-c", str(path)]

    def _is_healthy(self) -> bool:
        if self.process.poll() is not None:
            raise RunError(f"Mosquitto ended with {self.process.returncode}: {self.log.read_text()[-200:]}")
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


class RecordingBroker(MetricBrokerServer):
    """It records every message on `tele/{device}/SENSOR`."""

    def build_command(self) -> list[str]:
        self.mqtt_port = find_free_port()
        return [*super().build_command(), "--mqtt-port", str(self.mqtt_port)]

    def start(self) -> None:
        super().start()
        self.password = (self.data / "admin.key").read_text().strip()
        mapping = {"topic": "tele/{device}/SENSOR", "groups": [["0100", "01FF"]]}
        self.request("PUT", f"{self.api}/mqtt/mappings/sensor", orjson.dumps(mapping))


type MqttServer = Mosquitto | RecordingBroker

"""MQTT clients whose persistent sessions continue while servers are killed."""

import random
import threading
from contextlib import suppress

from tests.support import mqtt
from tests.support.mqtt import FOREVER, MqttTestClient, encode_ack, encode_publish

WINDOW = 20


class ReconnectingClient:
    """Keeps a client's half of a persistent session, as the specification requires."""

    def __init__(self, name, domains):
        self.name, self.domains = name, domains
        self.stop_requested = threading.Event()

    def run(self):
        generator = random.Random(self.name)
        while not self.is_done():
            domain = generator.choice(self.domains)
            with suppress(OSError, EOFError), MqttTestClient(domain, self.name, expiry=FOREVER) as client:
                if client.connect_code == 0:
                    assert client.session_present
                    self.exchange_packets(client)
            self.stop_requested.wait(0.02)


class Publisher(ReconnectingClient):
    """Publishes `compute_value(n)` for n = 1, 2, … to `qos/{qos}`, and resends what is unacked after a reconnect."""

    def __init__(self, qos, domains, compute_value=int, interval_seconds=0):
        super().__init__(f"publisher-{qos}", domains)
        self.qos, self.sent_count, self.unacked = qos, 0, {}
        self._compute_value, self._interval_seconds = compute_value, interval_seconds

    def is_done(self):
        return self.stop_requested.is_set() and not self.unacked

    def exchange_packets(self, client):
        client.send(*(bytes([packet[0] | 8 * (packet[0] >> 4 == 3)]) + packet[1:] for packet in self.unacked.values()))
        while not self.is_done():
            while len(self.unacked) < WINDOW and not self.stop_requested.wait(self._interval_seconds):
                packet_id, self.sent_count = self.sent_count % 100 + 1, self.sent_count + 1
                payload = str(self._compute_value(self.sent_count))
                self.unacked[packet_id] = encode_publish(f"qos/{self.qos}", payload, self.qos, packet_id)
                client.send(self.unacked[packet_id])
            if not self.unacked or (packet := client.receive()).type == mqtt.DISCONNECT:
                return
            packet_id = int.from_bytes(packet.body[:2])
            if packet.type == mqtt.PUBREC:
                self.unacked[packet_id] = encode_ack(mqtt.PUBREL, packet_id)
                client.send(self.unacked[packet_id])
            else:
                del self.unacked[packet_id]


class Subscriber(ReconnectingClient):
    """Collects the values of each topic until a message arrives on `qos/end`."""

    def __init__(self, domains):
        super().__init__("subscriber", domains)
        self.numbers_by_topic, self.unreleased = {"qos/1": [], "qos/2": [], "qos/end": []}, set()

    def is_done(self):
        return bool(self.numbers_by_topic["qos/end"])

    def exchange_packets(self, client):
        while not self.is_done() and (packet := client.receive()).type != mqtt.DISCONNECT:
            if packet.type == mqtt.PUBREL:
                self.unreleased.discard(packet_id := int.from_bytes(packet.body[:2]))
                client.send(encode_ack(mqtt.PUBCOMP, packet_id))
                continue
            message = client.decode_message(packet)
            if message.packet_id not in self.unreleased:
                self.numbers_by_topic[message.topic].append(int(message.payload))
            if message.qos == 2:
                self.unreleased.add(message.packet_id)
            client.send(encode_ack(mqtt.PUBACK if message.qos == 1 else mqtt.PUBREC, message.packet_id))

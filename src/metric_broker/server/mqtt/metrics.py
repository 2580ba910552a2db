"""The MQTT part of `/metrics`."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from metric_broker.server.mqtt.service import MqttService


class MqttCollector(Collector):
    def __init__(self, service: MqttService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        domains, stats = self._service.domains.values(), self._service.stats
        states = [domain.state for domain in domains]
        queued_bytes = sum(state.durable_budget.size_bytes + state.local_budget.size_bytes for state in states)
        for name, text, value in (
            ("connections", "MQTT clients of this node", sum(len(domain.connections) for domain in domains)),
            ("sessions", "MQTT sessions, connected or not", sum(len(state.sessions) for state in states)),
            ("queued_bytes", "MQTT messages that wait for subscribers", queued_bytes),
            ("retained_bytes", "Retained MQTT messages", sum(state.retained.size_bytes for state in states)),
        ):
            yield GaugeMetricFamily(f"metric_broker_mqtt_{name}", text, value)
        for name, text, value in (
            ("messages", "MQTT messages stored", stats.message_count),
            ("rejected_messages", "MQTT messages that were neither stored nor delivered", stats.rejection_count),
            ("recording_errors", "MQTT messages that a mapping could not record in full", stats.recording_error_count),
            ("queue_overflows", "MQTT sessions that ended at the limit of their queue", stats.overflow_count),
        ):
            yield CounterMetricFamily(f"metric_broker_mqtt_{name}", text, value)

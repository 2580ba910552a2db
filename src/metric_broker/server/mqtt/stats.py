"""The MQTT counters of this process, for `/metrics`."""

from dataclasses import dataclass


@dataclass(slots=True)
class MqttStats:
    message_count: int = 0
    rejection_count: int = 0
    recording_error_count: int = 0
    overflow_count: int = 0

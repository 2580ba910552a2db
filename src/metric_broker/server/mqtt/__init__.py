"""An MQTT 3.1.1 and 5 broker on the journal. docs/mqtt.md describes it, and docs/architecture.md its design."""

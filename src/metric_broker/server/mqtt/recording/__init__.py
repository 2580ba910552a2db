"""Mappings, which turn MQTT messages into points."""

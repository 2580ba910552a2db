"""The MQTT state of a Domain: a deterministic state machine over journal records, with no I/O.

Every node applies the same records in the same order, so all hold the same sessions, queues and retained messages.
"""

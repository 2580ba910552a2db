"""Alerts, recording rules and notifications: consumers of the journal and of the PromQL evaluator."""

"""Subscriptions: live fan-out, and replay from the journal."""

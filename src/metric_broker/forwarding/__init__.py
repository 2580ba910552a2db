"""Sends a Domain's points and settings to another server, and receives them there."""

"""Schedules seals, compactions and deletions, and loads and unloads Domains."""

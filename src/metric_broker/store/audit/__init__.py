"""The audit log, which is derived from the journal."""

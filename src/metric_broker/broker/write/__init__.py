"""The write path: validation, group commit, and the listeners of the journal."""

"""A reader for each kind of file. Each adds series to the registry and points to the spool."""

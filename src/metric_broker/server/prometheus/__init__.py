"""The read side of the Prometheus HTTP API. Times here are milliseconds, as in Prometheus."""

"""InfluxDB's line protocol, from bytes to columns."""

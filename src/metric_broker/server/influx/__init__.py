"""InfluxDB's write API."""

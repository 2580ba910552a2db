"""The REST API, and the HTTP layer that the other protocols share."""

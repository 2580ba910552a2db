"""The JSON encoding of ops and of query results."""

"""The store that several nodes share through PostgreSQL."""

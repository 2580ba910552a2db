"""SQLite and PostgreSQL behind one interface, the schema with its migrations, and the data directory."""

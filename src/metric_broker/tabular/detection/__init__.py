"""Infers what a table does not declare: its layout, its x, the roles of its columns, and its units."""

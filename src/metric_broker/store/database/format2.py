"""The migration from format 1 to format 2. docs/storage-format.md describes the columns.

A table needs a primary key that starts with `domain`, and its blob columns come last. A new database runs these steps
too, so they must insert no row into an empty one: `metric-broker migrate` copies every table.
"""

from metric_broker.store.blocks.migration import POINT_STEPS
from metric_broker.store.database.steps import PostgresOnly, Step
from metric_broker.store.metadata.migration import fill_labels

STEPS: list[Step] = [
    # A format 1 node checks the format only at start-up. If it was disconnected during the migration, the new names
    # make its every read and append fail.
    "ALTER TABLE domains RENAME COLUMN sealed_seq TO checkpoint_seq",
    "ALTER TABLE domains RENAME COLUMN sealed_position TO checkpoint_position",
    "ALTER TABLE domains RENAME COLUMN sealed_time TO checkpoint_time",
    # The body of a key starts with {"hash":" and 64 hex digits.
    "CREATE INDEX documents_by_key_hash ON documents (substr(body, 10, 64)) WHERE kind = 'key'",
    "ALTER TABLE tokens ADD COLUMN created_at BIGINT",
    "CREATE TABLE clock (id INTEGER PRIMARY KEY, body TEXT NOT NULL)",
    """CREATE TABLE revoked_keys (
        domain INTEGER, key_id BIGINT, name TEXT NOT NULL, PRIMARY KEY (domain, key_id)
    ) {narrow}""",
    "CREATE TABLE mqtt_checkpoints (domain INTEGER PRIMARY KEY, seq BIGINT NOT NULL, position BIGINT NOT NULL)",
    """CREATE TABLE mqtt_state (
        domain INTEGER, kind TEXT, name TEXT, position BIGINT, write_id BIGINT, part INTEGER, data {blob} NOT NULL,
        PRIMARY KEY (domain, kind, name, position, write_id, part)
    )""",
    PostgresOnly("DROP TABLE lease"),
    PostgresOnly(
        "CREATE TABLE nodes (id TEXT PRIMARY KEY, renewed_at TIMESTAMPTZ NOT NULL, loaded_domains BIGINT[] NOT NULL)"
    ),
    PostgresOnly("CREATE TABLE leases (domain INTEGER PRIMARY KEY, node TEXT, epoch BIGINT NOT NULL)"),
    PostgresOnly("CREATE INDEX leases_by_node ON leases (node)"),
    "CREATE TABLE rule_states (domain INTEGER, rule TEXT, body TEXT NOT NULL, PRIMARY KEY (domain, rule))",
    "CREATE TABLE alerts (domain INTEGER, rule TEXT, id BIGINT, body TEXT NOT NULL, PRIMARY KEY (domain, rule, id))",
    """CREATE TABLE alert_history (
        domain INTEGER, id BIGINT, transition_count INTEGER NOT NULL, time BIGINT NOT NULL, rule TEXT NOT NULL,
        body TEXT NOT NULL, PRIMARY KEY (domain, id)
    )""",
    """CREATE TABLE notifications (
        domain INTEGER, channel TEXT, id BIGINT, created_at BIGINT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (domain, channel, id)
    )""",
    "CREATE TABLE channel_states (domain INTEGER, channel TEXT, body TEXT NOT NULL, PRIMARY KEY (domain, channel))",
    """CREATE TABLE retention_horizons (
        domain INTEGER, group_number INTEGER, last_x BIGINT NOT NULL, PRIMARY KEY (domain, group_number)
    ) {narrow}""",
    fill_labels,
    """CREATE TABLE forward_states (
        domain INTEGER, forward_id TEXT, kind TEXT, body TEXT NOT NULL, PRIMARY KEY (domain, forward_id, kind)
    )""",
    """CREATE TABLE forward_purges (
        domain INTEGER, address BIGINT, purge_id BIGINT, first_x BIGINT NOT NULL, last_x BIGINT NOT NULL,
        PRIMARY KEY (domain, address, purge_id)
    ) {narrow}""",
    *POINT_STEPS,
]

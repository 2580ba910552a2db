"""The tables of format 1, which is released: never edit these steps."""

from metric_broker.store.database.steps import PostgresOnly, Step

# Blob columns come last, so that reading the other columns does not traverse them.
STEPS: list[Step] = [
    """CREATE TABLE domains (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL, version BIGINT NOT NULL, swept_day BIGINT NOT NULL,
        sealed_seq BIGINT NOT NULL, sealed_position BIGINT NOT NULL, sealed_time BIGINT NOT NULL,
        audited_seq BIGINT NOT NULL, audited_position BIGINT NOT NULL
    )""",
    """CREATE TABLE documents (
        domain INTEGER, kind TEXT, name TEXT, version BIGINT NOT NULL, body TEXT, PRIMARY KEY (domain, kind, name)
    ) {narrow}""",
    "CREATE INDEX documents_by_version ON documents (domain, version)",
    """CREATE TABLE tokens (
        hash TEXT PRIMARY KEY, domain INTEGER NOT NULL, key_id BIGINT NOT NULL, expires_at BIGINT NOT NULL, claims TEXT
    ) {narrow}""",
    """CREATE TABLE journal (
        domain INTEGER, seq BIGINT, position BIGINT, previous_seq BIGINT NOT NULL, time BIGINT NOT NULL,
        kind INTEGER NOT NULL, audited INTEGER NOT NULL,
        first_address BIGINT NOT NULL, last_address BIGINT NOT NULL, first_x BIGINT NOT NULL, last_x BIGINT NOT NULL,
        data {blob} NOT NULL, PRIMARY KEY (domain, seq, position)
    )""",
    """CREATE TABLE chunks (
        domain INTEGER, address BIGINT, first_x BIGINT NOT NULL, last_x BIGINT, last_y BIGINT NOT NULL,
        count INTEGER NOT NULL, first_day INTEGER NOT NULL, last_day INTEGER NOT NULL,
        summary {blob} NOT NULL, data {blob} NOT NULL, PRIMARY KEY (domain, address, last_x)
    )""",
    """CREATE TABLE series (
        domain INTEGER, address BIGINT, count BIGINT NOT NULL, first_x BIGINT, last_x BIGINT, last_y BIGINT,
        PRIMARY KEY (domain, address)
    ) {narrow}""",
    """CREATE TABLE audit (
        domain INTEGER, last_time BIGINT, group_number INTEGER, position BIGINT, first_time BIGINT NOT NULL,
        data {blob} NOT NULL, PRIMARY KEY (domain, last_time, group_number, position)
    )""",
    """CREATE TABLE losses (
        domain INTEGER, first_address BIGINT, last_address BIGINT, first_x BIGINT, last_x BIGINT,
        data {blob} NOT NULL, PRIMARY KEY (domain, first_address, last_address, first_x, last_x)
    )""",
    PostgresOnly("CREATE TABLE format (version INTEGER NOT NULL)"),
    PostgresOnly("INSERT INTO format VALUES (1)"),
    PostgresOnly("CREATE TABLE lease (epoch BIGINT NOT NULL, renewed_at TIMESTAMPTZ NOT NULL)"),
    PostgresOnly("INSERT INTO lease VALUES (0, '-infinity')"),
    PostgresOnly(
        """CREATE TABLE outcomes (
            domain INTEGER, position BIGINT, time BIGINT NOT NULL, removed BIGINT NOT NULL,
            PRIMARY KEY (domain, position)
        )"""
    ),
    PostgresOnly("CREATE UNIQUE INDEX domains_by_name ON domains (name)"),
    PostgresOnly("ALTER TABLE journal ALTER data SET STORAGE EXTERNAL"),
    PostgresOnly("ALTER TABLE chunks ALTER data SET STORAGE EXTERNAL, ALTER summary SET STORAGE MAIN"),
    PostgresOnly("ALTER TABLE audit ALTER data SET STORAGE EXTERNAL"),
]

"""The SQL behind credentials: lookup by hash, tokens, and the names of revoked keys."""

from collections.abc import Collection
from typing import NamedTuple

from metric_broker.store.database.interface import Database, Transaction, insert_rows


class StoredCredential(NamedTuple):
    """A key, or a token with the fields after `key_id`."""

    domain_name: str
    key_id: int
    expires_at: int | None = None
    claims_json: str | None = None
    created_at: int | None = None


def find_key(source: Transaction, secret_hash: str) -> StoredCredential | None:
    # The expression is that of the index documents_by_key_hash.
    rows = source.query(
        "SELECT domains.name, documents.name FROM documents JOIN domains ON id = domain"
        " WHERE kind = 'key' AND substr(body, 10, 64) = ?",
        secret_hash,
    )
    return StoredCredential(rows[0][0], int(rows[0][1])) if rows else None


def find_token(source: Transaction, secret_hash: str) -> StoredCredential | None:
    sql = "SELECT name, key_id, expires_at, claims, created_at FROM tokens JOIN domains ON id = domain WHERE hash = ?"
    rows = source.query(sql, secret_hash)
    return StoredCredential(*rows[0]) if rows else None


def has_keys(source: Transaction, domain_name: str) -> bool:
    sql = "SELECT 1 FROM domains JOIN documents ON id = domain WHERE domains.name = ? AND kind = 'key' AND body <> ''"
    return bool(source.query(f"{sql} LIMIT 1", domain_name))


def insert_token(database: Database, secret_hash: str, domain_id: int, token: StoredCredential) -> None:
    with database.write() as transaction:
        insert_rows(transaction, "tokens", [(secret_hash, domain_id, *token[1:])])


def delete_invalid_tokens(database: Database, expired_by: int, created_after: int) -> None:
    with database.write() as transaction:
        transaction.query("DELETE FROM tokens WHERE expires_at <= ? OR created_at > ?", expired_by, created_after)


def delete_key_tokens(transaction: Transaction, domain_id: int, key_id: int) -> None:
    transaction.query("DELETE FROM tokens WHERE domain = ? AND key_id = ?", domain_id, key_id)


def insert_revoked_key(transaction: Transaction, domain_id: int, key_id: int, name: str) -> None:
    insert_rows(transaction, "revoked_keys", [(domain_id, key_id, name)])


def read_revoked_key_names(source: Transaction, domain_id: int, key_ids: Collection[int]) -> dict[int, str]:
    if not key_ids:
        return {}
    sql = "SELECT key_id, name FROM revoked_keys WHERE domain = ? AND key_id BETWEEN ? AND ?"
    return dict(source.query(sql, domain_id, min(key_ids), max(key_ids)))

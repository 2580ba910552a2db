"""Issues and revokes keys and tokens. Only their hashes are stored. These calls block on the database."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from metric_broker.broker.auth.authenticator import (
    KEY_PREFIX,
    MAX_CLOCK_SKEW,
    TOKEN_PREFIX,
    Authenticator,
    hash_secret,
    is_unexpired,
)
from metric_broker.model.claims import Claim, Permissions, Principal
from metric_broker.model.errors import ConflictError, ForbiddenError, NotFoundError
from metric_broker.model.times import MAX_TIME, SECOND
from metric_broker.store.credentials import StoredCredential, delete_invalid_tokens, insert_revoked_key, insert_token
from metric_broker.store.metadata.documents import Key
from metric_broker.store.metadata.registry import DomainEdit


def require_admin(principal: Principal) -> None:
    if not principal.admin:
        raise ForbiddenError("This needs an admin key" + (", not a token" if principal.is_token else ""))


class Credentials(Authenticator):
    def is_domain_key(self, domain_name: str, secret: str) -> bool:
        return hash_secret(secret) in self._registry.load_domain(domain_name).key_ids_by_hash

    def get_last_used_at(self, domain_name: str, key_id: int, key: Key) -> int | None:
        return self.last_used_times.get((domain_name, key_id), key.last_used_at)

    def save_usage(self) -> None:
        """Store when each key was last used."""
        times_by_domain: dict[str, dict[int, int]] = {}
        for (domain_name, key_id), time in list(self.last_used_times.items()):
            times_by_domain.setdefault(domain_name, {})[key_id] = time
        for domain_name, times in times_by_domain.items():
            try:
                with self._registry.edit_domain(domain_name) as edit:
                    for key_id in times.keys() & edit.domain.keys.keys():
                        edit.put(key_id, replace(edit.domain.keys[key_id], last_used_at=times[key_id]))
            except NotFoundError:
                pass  # a restore of the database has removed the Domain
            for key_id, time in times.items():
                if self.last_used_times.get((domain_name, key_id)) == time:
                    del self.last_used_times[domain_name, key_id]

    def delete_expired_tokens(self, now: int) -> None:
        """This is irreversible, so `now` must come from a clock that has not jumped by over `MAX_CLOCK_SKEW`."""
        delete_invalid_tokens(self._registry.database, now - MAX_CLOCK_SKEW, min(now + 2 * MAX_CLOCK_SKEW, MAX_TIME))

    def create_domain(self, name: str, save_key: Callable[[str], None] | None = None) -> str:
        """Return its first admin key. `save_key` receives it before the commit, so that no crash can lose it."""
        with self._registry.edit_domain(name, create=True) as edit:
            secret = self._add_key(edit, name="admin", admin=True, claims=[])[1]
            if save_key:
                save_key(secret)
        return secret

    def reset_admin_key(self, domain_name: str) -> str:
        """Revoke all admin keys, and return a new one."""
        with self._registry.edit_domain(domain_name) as edit:
            for key_id, key in list(edit.domain.keys.items()):
                if key.admin:
                    _delete_key(edit, key_id, key)
            secret = self._add_key(edit, name="admin", admin=True, claims=[])[1]
        self._registry.database.advance_change_stamp()
        return secret

    def create_key(self, domain_name: str, **fields: Any) -> tuple[int, Key, str]:
        """Return its id, its document and its secret, which is not stored."""
        with self._registry.edit_domain(domain_name) as edit:
            key, secret = self._add_key(edit, **fields)
        return edit.version, key, secret

    def _add_key(self, edit: DomainEdit, **fields: Any) -> tuple[Key, str]:
        secret = KEY_PREFIX + secrets.token_urlsafe(32)
        key = Key(hash=hash_secret(secret), created_at=self._clock(), **fields)
        # A version is never reused, so an id in the audit log always means the same key.
        edit.put(edit.version, key)
        return key, secret

    def update_key(
        self, domain_name: str, key_id: int, *, precondition: Callable[[Key], None] | None = None, **fields: Any
    ) -> tuple[Key, Key]:
        """Return the old and the new document. `precondition` gets the old one, and may abort the change by raising."""
        with self._registry.edit_domain(domain_name) as edit:
            old_key = _require_key(edit, key_id)
            if precondition:
                precondition(old_key)
            new_key = replace(old_key, **fields)
            self._require_remaining_admin(edit, key_id, new_key)
            edit.put(key_id, new_key)
        return old_key, new_key

    def revoke_key(self, domain_name: str, key_id: int) -> Key:
        with self._registry.edit_domain(domain_name) as edit:
            key = _require_key(edit, key_id)
            self._require_remaining_admin(edit, key_id, None)
            _delete_key(edit, key_id, key)
        self._key_principals.pop((domain_name, key_id), None)
        return key

    def _require_remaining_admin(self, edit: DomainEdit, key_id: int, new_key: Key | None) -> None:
        remaining = [key for key in {**edit.domain.keys, key_id: new_key}.values() if key and key.admin]
        old_key = edit.domain.keys[key_id]
        if old_key.admin and old_key.expires_at is None and all(key.expires_at is not None for key in remaining):
            raise ConflictError(
                f"Key {key_id} is the Domain's last admin key without an expiry, so it cannot be deleted, demoted "
                "or given an expires_at: create another one first"
            )
        # Format 1 allowed every admin key to have an expiry.
        if not any(is_unexpired(key.expires_at, self._clock()) for key in remaining):
            raise ConflictError(f"Key {key_id} is the Domain's last admin key: create another one first")

    def create_token(self, principal: Principal, ttl_seconds: int, claims: Sequence[Claim] | None) -> tuple[str, int]:
        """Return the token and its expiry time."""
        if principal.is_token:
            raise ForbiddenError("A token is made from a key, not from another token")
        if claims is not None and not principal.permissions.covers(Permissions(claims)):
            raise ForbiddenError("claims: a token can do no more than its key")
        domain, secret = self._registry.get_domain(principal.domain), TOKEN_PREFIX + secrets.token_urlsafe(32)
        now = self._clock()
        expires_at = now + ttl_seconds * SECOND
        if (key := domain.keys.get(principal.key_id)) and key.expires_at is not None:
            expires_at = min(expires_at, key.expires_at)
        claims_json = None if claims is None else msgspec.json.encode([claim.to_json() for claim in claims]).decode()
        token = StoredCredential(domain.name, principal.key_id, expires_at, claims_json, now)
        insert_token(self._registry.database, hash_secret(secret), domain.id, token)
        return secret, expires_at


def _require_key(edit: DomainEdit, key_id: int) -> Key:
    if key_id not in edit.domain.keys:
        raise NotFoundError(f"There is no key with the id {key_id}")
    return edit.domain.keys[key_id]


def _delete_key(edit: DomainEdit, key_id: int, key: Key) -> None:
    edit.delete(key_id, Key)
    insert_revoked_key(edit.transaction, edit.domain.id, key_id, key.name)

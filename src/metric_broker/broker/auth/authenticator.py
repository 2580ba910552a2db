"""Resolves a key or token to its principal: from memory once it has been seen, and otherwise from the database."""

import hashlib
from dataclasses import dataclass

import msgspec

from metric_broker.model.claims import ALL_CLAIMS, Permissions, Principal
from metric_broker.model.errors import UnauthorizedError
from metric_broker.model.times import DAY
from metric_broker.store.credentials import StoredCredential, find_key, find_token
from metric_broker.store.metadata.documents import Key
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.metadata.registry import Registry

KEY_PREFIX, TOKEN_PREFIX = "mbk_", "mbt_"
MAX_CLOCK_SKEW = DAY
"""A token that was created further in the future came from a wrong clock, and would outlive its ttl."""
_MAX_CACHED_CREDENTIALS = 100_000


def hash_secret(secret: str) -> str:
    # 256 random bits need no salt and no slow hash.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def is_unexpired(expires_at: int | None, now: int) -> bool:
    return expires_at is None or now < expires_at


@dataclass(slots=True)
class _CachedCredential:
    stored: StoredCredential
    key_hash: str
    """A sandbox's key id is reused, so the id alone does not identify the key."""
    key_principal: Principal | None = None
    token_principal: Principal | None = None
    """Derived from `key_principal`."""


class Authenticator:
    """Thread-safe. Only `authenticate` blocks."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._clock = registry, registry.clock
        self._cache: dict[str, _CachedCredential] = {}
        self._key_principals: dict[tuple[str, int], tuple[Key, Principal]] = {}
        self.last_used_times: dict[tuple[str, int], int] = {}
        """By Domain name and key id, the uses that have not been saved yet."""

    def authenticate(self, domain_name: str | None, secret: str) -> Principal:
        """Look `secret` up in the database. Without `domain_name`, any Domain matches. Raises `UnauthorizedError`."""
        secret_hash = hash_secret(secret)
        stored = (find_token if secret.startswith(TOKEN_PREFIX) else find_key)(self._registry.database, secret_hash)
        if stored and domain_name in (None, stored.domain_name):
            domain = self._registry.load_domain(stored.domain_name)
            if key := domain.keys.get(stored.key_id):
                credential = _CachedCredential(stored, key.hash)
                if principal := self._resolve_credential(domain, credential):
                    if len(self._cache) >= _MAX_CACHED_CREDENTIALS:
                        self._cache.clear()
                    self._cache[secret_hash] = credential
                    return principal
        raise UnauthorizedError("The key or token is unknown in this Domain, revoked or expired")

    def find_cached(self, domain_name: str | None, secret: str) -> Principal | None:
        """Return None where `authenticate` has to decide."""
        credential = self._cache.get(hash_secret(secret))
        if credential and domain_name in (None, credential.stored.domain_name):
            domain = self._registry.domains.get(credential.stored.domain_name)
            return self._resolve_credential(domain, credential) if domain else None
        return None

    def _resolve_credential(self, domain: Domain, credential: _CachedCredential) -> Principal | None:
        stored, now = credential.stored, self._clock()
        key = domain.keys.get(stored.key_id)
        if key is None or key.hash != credential.key_hash or not is_unexpired(key.expires_at, now):
            return None
        if not is_unexpired(stored.expires_at, now) or (stored.created_at or 0) > now + MAX_CLOCK_SKEW:
            return None
        self.last_used_times[domain.name, stored.key_id] = now
        key_principal = self._get_key_principal(domain.name, stored.key_id, key)
        if stored.expires_at is None:
            return key_principal
        if credential.key_principal is not key_principal:
            permissions = key_principal.permissions
            if stored.claims_json is not None:
                permissions = Permissions.from_json(msgspec.json.decode(stored.claims_json)).restrict_to(permissions)
            credential.token_principal = Principal(domain.name, stored.key_id, key.name, False, True, permissions)
            credential.key_principal = key_principal
        return credential.token_principal

    def _get_key_principal(self, domain_name: str, key_id: int, key: Key) -> Principal:
        """Connections with one key share one `Principal`, so that a batch evaluates its claims once."""
        cached_key, principal = self._key_principals.get((domain_name, key_id), (None, None))
        if cached_key is key and principal:
            return principal
        fields = (key.name, key.admin, key.claims)
        if not (cached_key and principal and (cached_key.name, cached_key.admin, cached_key.claims) == fields):
            permissions = Permissions(ALL_CLAIMS) if key.admin else Permissions.from_json(key.claims)
            principal = Principal(domain_name, key_id, key.name, key.admin, False, permissions)
        self._key_principals[domain_name, key_id] = key, principal
        return principal

    def get_key_permissions(self, domain_name: str, key_id: int) -> Permissions | None:
        """Return what a key may do now, or None if it is revoked or expired. The object changes only with the key."""
        domain = self._registry.domains.get(domain_name)
        key = domain.keys.get(key_id) if domain else None
        if key is None or not is_unexpired(key.expires_at, self._clock()):
            self._key_principals.pop((domain_name, key_id), None)
            return None
        return self._get_key_principal(domain_name, key_id, key).permissions

    def evict_domain(self, domain_name: str) -> None:
        for secret_hash, credential in list(self._cache.items()):
            if credential.stored.domain_name == domain_name:
                self._cache.pop(secret_hash, None)
        for cache_key in list(self._key_principals):
            if cache_key[0] == domain_name:
                self._key_principals.pop(cache_key, None)

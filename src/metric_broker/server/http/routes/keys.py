"""Keys, tokens and `/me`."""

import asyncio
from typing import Annotated, Any

import msgspec
from fastapi import Request
from msgspec import UNSET, Meta, Struct, UnsetType, field

from metric_broker.broker.auth.credentials import require_admin
from metric_broker.model import limits
from metric_broker.model.claims import Claim
from metric_broker.model.errors import LimitError, NotFoundError
from metric_broker.model.ops import OpType
from metric_broker.model.times import format_time, parse_time
from metric_broker.server.http.context import Authorized, RequestContext
from metric_broker.server.http.preconditions import ConditionalBody
from metric_broker.server.http.routing import Body, Hex, Name, Routes, Time
from metric_broker.store.metadata.documents import Key

routes = Routes("/api/{domain}", "Keys")

Flags = Annotated[
    str, Meta(max_length=3, description="Any of P (publish), S (subscribe and read) and W (write settings)")
]
GroupList = Annotated[list[Hex | list[Hex]], Meta(examples=[["000C"]], description="Groups and [first, last] pairs")]
TopicList = Annotated[list[str], Meta(examples=[["site-a/#"]], description="MQTT filters, for the flags P and S")]


class ClaimBody(Body):
    groups: GroupList = field(default_factory=list)
    flags: Flags = ""
    audit_flags: Flags = ""
    topics: TopicList = field(default_factory=list)


Claims = Annotated[list[ClaimBody], Meta(max_length=limits.CLAIMS_PER_KEY)]


class KeyBody(ConditionalBody):
    name: Name | UnsetType = UNSET
    admin: bool | UnsetType = UNSET
    expires_at: Time | UnsetType | None = UNSET
    claims: Claims | UnsetType | None = UNSET

    def to_key_fields(self) -> dict[str, Any]:
        fields = self.to_changes()
        if fields.get("expires_at") is not None:
            fields["expires_at"] = parse_time(self.expires_at, "expires_at")
        if self.claims is not UNSET:
            fields["claims"] = [claim.to_json() for claim in _parse_claims(self.claims or [])]
        return fields


class KeyInfo(Struct, omit_defaults=True):
    id: str
    name: str
    admin: bool
    claims: list[dict[str, Any]]
    created_at: Time
    expires_at: Time | None
    last_used_at: Time | None
    key: Annotated[str | None, Meta(description="The secret, shown once")] = None


class KeyList(Struct):
    keys: list[KeyInfo]


class TokenBody(Body):
    ttl_seconds: Annotated[int, Meta(ge=1, le=limits.TOKEN_SECONDS)] = 3600
    claims: Claims | None = None


class Token(Struct):
    token: str
    expires_at: Time


class Me(Struct):
    id: str
    name: str
    admin: bool
    token: bool
    claims: list[dict[str, Any]]


def _parse_claims(claims: list[ClaimBody]) -> list[Claim]:
    if sum(len(claim.groups) for claim in claims) > limits.RANGES_PER_SELECTION:
        raise LimitError(f"claims hold over {limits.RANGES_PER_SELECTION} entries of groups: join them into ranges")
    if (topic_count := sum(len(claim.topics) for claim in claims)) > limits.TOPICS_PER_KEY:
        raise LimitError(f"claims hold {topic_count} topics: topics_per_key={limits.TOPICS_PER_KEY}; use wildcards")
    return [Claim.from_json(msgspec.structs.asdict(claim)) for claim in claims]


def _describe_key(context: RequestContext, key_id: int, key: Key, secret: str | None = None) -> KeyInfo:
    used_at = context.broker.credentials.get_last_used_at(context.domain.name, key_id, key)
    expires_at, last_used_at = (None if time is None else format_time(time) for time in (key.expires_at, used_at))
    created_at = format_time(key.created_at)
    return KeyInfo(str(key_id), key.name, key.admin, key.claims, created_at, expires_at, last_used_at, secret)


def _list_audited_fields(key: Key) -> dict[str, Any]:
    expires_at = None if key.expires_at is None else format_time(key.expires_at)
    return {"name": key.name, "admin": key.admin, "claims": key.claims, "expires_at": expires_at}


def _parse_key_id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        # The value is not quoted, because it may be a secret that was mistaken for the id.
        raise NotFoundError("There is no key with this id: an id is a decimal number, as in GET /keys")
    return int(text)


@routes.add("POST", "/keys", 201)
async def create_key(context: Authorized, body: KeyBody) -> KeyInfo:
    """Needs an admin key. The response shows the secret, which is stored only as a hash."""
    async with context.broker.audit.log_change(context.principal, OpType.KEY) as detail:
        detail["action"] = "create"
        require_admin(context.principal)
        body.check_expected("a new key", None)
        fields = {"name": "", "admin": False, "claims": [], **body.to_key_fields()}
        credentials = context.broker.credentials
        key_id, key, secret = await asyncio.to_thread(credentials.create_key, context.domain.name, **fields)
        detail.update(id=str(key_id), new=_list_audited_fields(key))
    return _describe_key(context, key_id, key, secret)


@routes.add("GET", "/keys")
def list_keys(context: Authorized) -> KeyList:
    """Needs an admin key."""
    require_admin(context.principal)
    return KeyList([_describe_key(context, key_id, key) for key_id, key in sorted(context.domain.keys.items())])


@routes.add("PUT", "/keys/{id}")
async def change_key(context: Authorized, id: str, body: KeyBody, request: Request) -> KeyInfo:
    """Needs an admin key. Sets the fields given, and closes each connection that holds a right which the key loses."""
    async with context.broker.audit.log_change(context.principal, OpType.KEY) as detail:
        detail["action"] = "update"
        require_admin(context.principal)
        detail["id"] = str(key_id := _parse_key_id(id))
        credentials, fields = context.broker.credentials, body.to_key_fields()
        old_key, key = await asyncio.to_thread(
            credentials.update_key,
            context.domain.name,
            key_id,
            precondition=lambda stored: body.check_expected(f"key {key_id}", _describe_key(context, key_id, stored)),
            **fields,
        )
        request.app.state.sockets.close_unauthorized()
        detail.update(old=_list_audited_fields(old_key), new=_list_audited_fields(key))
    return _describe_key(context, key_id, key)


@routes.add("DELETE", "/keys/{id}", 204)
async def revoke_key(context: Authorized, id: str, request: Request) -> None:
    """Needs an admin key. Also ends the key's tokens and connections. The last admin key without an expiry stays."""
    async with context.broker.audit.log_change(context.principal, OpType.KEY) as detail:
        detail["action"] = "revoke"
        require_admin(context.principal)
        detail["id"] = str(key_id := _parse_key_id(id))
        key = await asyncio.to_thread(context.broker.credentials.revoke_key, context.domain.name, key_id)
        request.app.state.sockets.close_unauthorized()
        detail["old"] = _list_audited_fields(key)


@routes.add("POST", "/tokens", 201)
def create_token(context: Authorized, body: TokenBody) -> Token:
    """Needs a key. The token can do what that key can at the time of each use, or less with `claims`."""
    claims = None if body.claims is None else _parse_claims(body.claims)
    token, expires_at = context.broker.credentials.create_token(context.principal, body.ttl_seconds, claims)
    return Token(token, format_time(expires_at))


@routes.add("GET", "/me")
async def show_credential(context: Authorized) -> Me:
    """What this credential is, and what it may do."""
    principal = context.principal
    claims = [claim.to_json() for claim in principal.permissions.claims]
    return Me(str(principal.key_id), principal.name, principal.admin, principal.is_token, claims)

"""Named documents that belong to the key that made them, and run with the claims of the credential that saved them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from metric_broker.broker.broker import Broker
from metric_broker.broker.settings import describe_differences
from metric_broker.model import limits
from metric_broker.model.claims import ALL_CLAIMS, Permissions, Principal
from metric_broker.model.errors import (
    BadRequestError,
    BrokerError,
    ForbiddenError,
    LimitError,
    NotFoundError,
    UnauthorizedError,
    quote_value,
)
from metric_broker.model.ops import OpType
from metric_broker.store.metadata.documents import DocumentKind
from metric_broker.store.metadata.domain import Domain

_MAX_AUDITED_VALUE_BYTES = 2000


class Owner(Struct, frozen=True):
    creator_key_id: int = 0
    key_id: int = 0
    """Of the credential that last saved the document. The next two fields are that credential's too."""
    admin: bool = False
    claims: list[dict[str, Any]] = []


class OwnedDocument(Struct, frozen=True, kw_only=True):
    """`OwnedCollection` fills in these fields."""

    UNAUDITED_FIELDS: ClassVar[tuple[str, ...]] = ()
    """Further fields that the server fills in."""

    owner: Owner = Owner()
    revision: int = 0
    """Increases with each change, and never repeats in a Domain."""


def resolve_principal(domain: Domain, owner: Owner, now: int) -> Principal:
    """Return the saved claims, less what their key has lost since.

    Raises:
        UnauthorizedError: The key was revoked or has expired, and was no admin key.
    """
    permissions, key = Permissions.from_json(owner.claims), domain.keys.get(owner.key_id)
    if not owner.admin and (key is None or (key.expires_at is not None and key.expires_at <= now)):
        raise UnauthorizedError(f"The key that saved it (id {owner.key_id}) was revoked or has expired")
    if key and not key.admin:
        permissions = permissions.restrict_to(Permissions.from_json(key.claims))
    return Principal(domain.name, owner.key_id, key.name if key else "admin", False, False, permissions)


def can_modify(domain: Domain, principal: Principal, document: OwnedDocument) -> bool:
    """Return whether `principal` is an admin, or the key that made `document` with W on some Group.

    A token of that key also needs all of the document's claims that the key has.
    """
    if principal.admin:
        return True
    key = domain.keys.get(principal.key_id)
    if key is None or principal.key_id != document.owner.creator_key_id or not principal.permissions.groups["W"]:
        return False
    key_permissions = Permissions(ALL_CLAIMS) if key.admin else Permissions.from_json(key.claims)
    return principal.permissions.covers(Permissions.from_json(document.owner.claims).restrict_to(key_permissions))


@dataclass(frozen=True, slots=True)
class OwnedCollection[Document: OwnedDocument]:
    """The documents of one kind. Each change is one transaction and one audit entry, for admins.

    A `check` gets the Domain and the stored document inside the transaction, and raises to abort the change.
    """

    kind: DocumentKind[Document]
    max_count: int

    def list(self, domain: Domain) -> Mapping[str, Document]:
        return domain.get_documents(self.kind)

    def get(self, domain: Domain, name: str) -> Document:
        if (document := self.list(domain).get(name)) is None:
            raise NotFoundError(f"There is no {self.kind.name} {quote_value(name)}")
        return document

    async def authorize_change(self, broker: Broker, principal: Principal, name: str) -> None:
        """Raise and audit `ForbiddenError` as a change would. Call it before validation that is costly."""
        domain = broker.store.get_domain_store(principal.domain).domain
        async with self.log_errors_to_audit(broker, principal, name):
            await asyncio.to_thread(self._require_access, domain, principal, name)

    @asynccontextmanager
    async def log_errors_to_audit(self, broker: Broker, principal: Principal, name: str) -> AsyncIterator[None]:
        """Log a `BrokerError` of the block as a rejected change of the document."""
        try:
            yield
        except BrokerError as error:
            await broker.audit.log_entry(principal, OpType.SETTINGS, self._describe_name(name), error=error)
            raise

    async def save(
        self,
        broker: Broker,
        principal: Principal,
        name: str,
        document: Document,
        check: Callable[[Domain, Document | None], None] | None = None,
    ) -> Document:
        """Create or replace a document. From now on it runs with the claims of `principal`."""

        def build_document(domain: Domain, old: Document | None) -> Document:
            if old is None:
                self._check_creation(domain, name)
            if check:
                check(domain, old)
            claims = [claim.to_json() for claim in principal.permissions.claims]
            creator_key_id = old.owner.creator_key_id if old else principal.key_id
            return replace(document, owner=Owner(creator_key_id, principal.key_id, principal.admin, claims))

        return await self._apply_change(broker, principal, name, build_document)

    async def update(
        self, broker: Broker, principal: Principal, name: str, change: Callable[[Document], Document]
    ) -> Document:
        """Change a document in a way that keeps its saved claims, such as muting it."""
        return await self._apply_change(broker, principal, name, lambda domain, _: change(self.get(domain, name)))

    async def delete(
        self,
        broker: Broker,
        principal: Principal,
        name: str,
        check: Callable[[Domain, Document | None], None] | None = None,
    ) -> None:
        def check_deletion(domain: Domain, _: Document | None) -> None:
            old = self.get(domain, name)
            if check:
                check(domain, old)

        await self._apply_change(broker, principal, name, check_deletion)

    def _require_access(self, domain: Domain, principal: Principal, name: str) -> None:
        noun = self.kind.name
        if not principal.permissions.groups["W"]:
            raise ForbiddenError(f"Changing a {noun} needs the W claim on some Group")
        if (old := self.list(domain).get(name)) and not can_modify(domain, principal, old):
            raise ForbiddenError(
                f"Only the key that made the {noun} {quote_value(name)}, or an admin key, may change it. "
                f"A token needs the claims that the {noun} runs with"
            )

    def _describe_name(self, name: str) -> dict[str, str]:
        return {self.kind.name: name[: limits.DOCUMENT_NAME_CHARACTERS]}

    def _check_creation(self, domain: Domain, name: str) -> None:
        noun = self.kind.name
        if not (0 < len(name) <= limits.DOCUMENT_NAME_CHARACTERS and name.isprintable()):
            raise BadRequestError(
                f"The name of a {noun} must have 1 to {limits.DOCUMENT_NAME_CHARACTERS} printable characters; "
                f"received {quote_value(name)}"
            )
        if len(self.list(domain)) >= self.max_count:
            raise LimitError(f"The Domain has {self.max_count} {noun}s, which is the max: delete one first")

    async def _apply_change[Result: Any](
        self, broker: Broker, principal: Principal, name: str, build: Callable[[Domain, Document | None], Result]
    ) -> Result:
        """Store what `build` returns; None deletes."""
        # Checked outside the transaction too, so that a credential without W never takes the write lock.
        await self.authorize_change(broker, principal, name)

        def run_transaction(detail: dict[str, Any]) -> Any:
            with broker.store.registry.edit_domain(principal.domain) as edit:
                self._require_access(edit.domain, principal, name)
                old = self.list(edit.domain).get(name)
                if (new := build(edit.domain, old)) is None:
                    edit.delete_document(self.kind, name)
                else:
                    edit.put_document(self.kind, name, new := replace(new, revision=edit.version))
            detail.update(describe_differences(_list_audited_fields(old), _list_audited_fields(new)))
            return new

        async with broker.audit.log_change(principal, OpType.SETTINGS) as detail:
            detail.update(self._describe_name(name))
            result: Result = await asyncio.to_thread(run_transaction, detail)
        return result


def _list_audited_fields(document: OwnedDocument | None) -> dict[str, Any]:
    """A large value, such as a dashboard's tiles, is replaced by its size."""
    fields = msgspec.to_builtins(document) or {}
    return {
        name: value if (size := len(msgspec.json.encode(value))) <= _MAX_AUDITED_VALUE_BYTES else f"({size} bytes)"
        for name, value in fields.items()
        if document and name not in ("owner", "revision", *document.UNAUDITED_FIELDS)
    }

"""The Domains of a database, and transactions that change their documents.

Every write increments its Domain's version and stores that in the rows it changes, so any process catches up by
reading the rows with a version above its own.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from metric_broker.model.errors import BadRequestError, ConflictError, NotFoundError, quote_value
from metric_broker.model.times import DAY, Clock
from metric_broker.store.database.interface import Database, Row, Transaction, insert_rows
from metric_broker.store.metadata.documents import (
    DOCUMENT_TYPES,
    Document,
    DocumentKind,
    TagSettings,
    normalize_labels,
)
from metric_broker.store.metadata.domain import Domain

__all__ = ["Domain", "DomainEdit", "Registry"]

_DOMAIN_NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")
_KIND_BY_TYPE = {document_type: kind for kind, document_type in DOCUMENT_TYPES.items()}
_ON_CONFLICT = "ON CONFLICT (domain, kind, name) DO UPDATE SET version = excluded.version, body = excluded.body"


class DomainEdit:
    """Changes to one Domain, committed together. `domain` is up to date, and shows them only after the commit."""

    def __init__(self, domain: Domain, transaction: Transaction) -> None:
        self.domain, self.transaction = domain, transaction
        self.version = domain.version + 1
        self.bodies: dict[tuple[str, str], str | None] = {}
        """By kind and name. A deleted document's row stays, with no body, so that other processes learn of it."""

    def put(self, name: int | str, document: Document) -> None:
        if isinstance(document, TagSettings):
            document = normalize_labels(document)
        self._set_body(_KIND_BY_TYPE[type(document)], name, document)

    def delete(self, name: int | str, document_type: type[Document]) -> None:
        self._set_body(_KIND_BY_TYPE[document_type], name, None)

    def has_document(self, name: int | str, document_type: type[Document]) -> bool:
        """Return whether this edit writes or deletes that document."""
        return (_KIND_BY_TYPE[document_type], msgspec.json.encode(name).decode()) in self.bodies

    def put_document[Type](self, kind: DocumentKind[Type], name: str, document: Type) -> None:
        self._set_body(kind.name, name, document)

    def delete_document[Type](self, kind: DocumentKind[Type], name: str) -> None:
        self._set_body(kind.name, name, None)

    def _set_body(self, kind: str, name: int | str, document: object) -> None:
        body = None if document is None else msgspec.json.encode(document).decode()
        self.bodies[kind, msgspec.json.encode(name).decode()] = body


class Registry:
    def __init__(self, database: Database, clock: Clock, *, is_lazy: bool = False) -> None:
        """With `is_lazy`, `domains` has only those that were loaded or edited, until its owner removes them."""
        self.database, self.clock, self._is_lazy = database, clock, is_lazy
        self.domains: dict[str, Domain] = {}
        self.refresh()

    def refresh(self) -> None:
        """Apply what any process has committed."""
        for domain_id, name, version in self._list_domains():
            if not self._is_lazy or name in self.domains:
                self._catch_up(self.database, domain_id, name, version).compact_tags()

    def _list_domains(self) -> list[Row]:
        # Version 0 is a Domain whose creation has not been committed yet.
        return self.database.query("SELECT id, name, version FROM domains WHERE version > 0")

    def list_names(self) -> list[str]:
        """Return the names of all Domains, loaded or not. This blocks."""
        return [name for _, name, _ in self._list_domains()]

    def _catch_up(self, transaction: Transaction, domain_id: int, name: str, version: int) -> Domain:
        if (domain := self.domains.get(name)) is None:
            loaded = Domain(self.database, domain_id, name)
            loaded.catch_up(transaction, version)
            domain = self.domains.setdefault(name, loaded)
        domain.catch_up(transaction, version)
        return domain

    def _find_domain(self, name: str) -> tuple[int, int]:
        """Return the Domain's id and version."""
        for domain_id, version in self.database.query(
            "SELECT id, version FROM domains WHERE name = ? AND version > 0", name
        ):
            return domain_id, version
        raise _build_not_found_error(name)

    def load_domain(self, name: str) -> Domain:
        """Return the Domain with all that any process has committed. This blocks."""
        domain_id, version = self._find_domain(name)
        return self._catch_up(self.database, domain_id, name, version)

    def read_domain(self, name: str) -> Domain:
        """Return a new object that is not in `domains`, and holds nothing from before a restore. This blocks."""
        domain_id, version = self._find_domain(name)
        domain = Domain(self.database, domain_id, name)
        domain.catch_up(self.database, version)
        return domain

    def get_domain(self, name: str) -> Domain:
        if name not in self.domains:
            raise _build_not_found_error(name)
        return self.domains[name]

    @contextmanager
    def edit_domain(self, name: str, *, create: bool = False) -> Iterator[DomainEdit]:
        """Run a transaction. What the block checks in `edit.domain` still holds at the commit."""
        with self.database.write() as transaction:
            if create:
                self._create_domain(transaction, name)
            # Where writers run concurrently, this locks the Domain's row.
            transaction.query("UPDATE domains SET version = version WHERE name = ?", name)
            if not (rows := transaction.query("SELECT id, version FROM domains WHERE name = ?", name)):
                raise _build_not_found_error(name)
            domain_id, version = rows[0]
            if create:
                edit = DomainEdit(Domain(self.database, domain_id, name), transaction)
            else:
                edit = DomainEdit(self._catch_up(transaction, domain_id, name, version), transaction)
            yield edit
            if not edit.bodies:
                return
            rows = [(domain_id, *kind_and_name, edit.version, body) for kind_and_name, body in edit.bodies.items()]
            insert_rows(transaction, "documents", rows, _ON_CONFLICT)
            transaction.query("UPDATE domains SET version = ? WHERE id = ?", edit.version, domain_id)
        edit.domain.apply_commit([row[1:] for row in rows], edit.version)
        self._catch_up(self.database, domain_id, name, edit.version).compact_tags()

    def _create_domain(self, transaction: Transaction, name: str) -> None:
        validate_domain_name(name)
        if transaction.query("SELECT 1 FROM domains WHERE name = ?", name):
            raise ConflictError(f'The Domain "{name}" exists already')
        sql = "INSERT INTO domains SELECT coalesce(max(id), 0) + 1, ?, 0, ?, 0, 0, 0, 0, 0 FROM domains"
        transaction.query(sql, name, self.clock() // DAY)


def validate_domain_name(name: str) -> None:
    if not _DOMAIN_NAME.fullmatch(name):
        raise BadRequestError(
            f"{quote_value(name)} is no Domain name: use up to 63 lower-case letters, digits and hyphens, "
            "with no hyphen first"
        )


def _build_not_found_error(name: str) -> NotFoundError:
    return NotFoundError(f"There is no Domain {quote_value(name)}")

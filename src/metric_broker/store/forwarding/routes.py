"""Which addresses of a Domain get their points from another server."""

import secrets
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np

from metric_broker.kernels.decorators import Ints
from metric_broker.model.addresses import format_group, get_group, get_tag, make_address, parse_group
from metric_broker.store.forwarding.documents import IDENTITY, ROUTES, GroupRoutes, Identity, Route
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.metadata.registry import DomainEdit

LOCAL = 0
"""The index in `RouteIndex.routes` of an address that is not forwarded here."""


class RouteIndex:
    """A snapshot of a Domain's routes."""

    def __init__(self, documents: Mapping[str, GroupRoutes]) -> None:
        self.documents = documents
        self.index_by_route: dict[Route | None, int] = {None: LOCAL}
        groups, indexes, tag_parts = [], [], []
        for name, document in documents.items():
            for route, tags in document.routes:
                groups.append(parse_group(name))
                indexes.append(self.index_by_route.setdefault(route, len(self.index_by_route)))
                tag_parts.append(tags)
        counts = np.fromiter(map(len, tag_parts), np.int64) // 2
        all_tags = np.frombuffer(b"".join(tag_parts), "<u2").astype(np.int64)
        addresses = make_address(np.array(groups, np.int64).repeat(counts), all_tags)
        order = addresses.argsort(kind="stable")
        self.routes = list(self.index_by_route)
        # The last entry is above every address, so that each search ends on an entry.
        self._addresses = np.append(addresses[order], 1 << 32)
        self._indexes = np.append(np.array(indexes, np.int64).repeat(counts)[order], LOCAL)

    def find(self, addresses: Ints) -> Ints:
        """Return each address's index in `routes`."""
        positions = self._addresses.searchsorted(addresses)
        return np.where(self._addresses[positions] == addresses, self._indexes[positions], LOCAL)

    def list_between(self, first_address: int, last_address: int) -> Ints:
        """Return the forwarded addresses in an inclusive range."""
        return self._addresses[slice(*self._addresses.searchsorted((first_address, last_address + 1)))].copy()


_indexes: WeakKeyDictionary[Domain, RouteIndex] = WeakKeyDictionary()


def get_route_index(domain: Domain) -> RouteIndex:
    documents, index = domain.get_documents(ROUTES), _indexes.get(domain)
    if index is None or index.documents is not documents:
        index = _indexes[domain] = RouteIndex(documents)
    return index


def put_routes(edit: DomainEdit, changes: Mapping[int, Route | None]) -> None:
    """Set the route of each address; None makes it local. Call it at most once in an edit."""
    documents = edit.domain.get_documents(ROUTES)
    routes_by_group: dict[int, dict[int, Route | None]] = {}
    for address, new_route in changes.items():
        if (group := get_group(address)) not in routes_by_group:
            old = documents.get(format_group(group), GroupRoutes([])).routes
            routes_by_group[group] = {tag: route for route, tags in old for tag in np.frombuffer(tags, "<u2").tolist()}
        routes_by_group[group][get_tag(address)] = new_route
    for group, routes_by_tag in routes_by_group.items():
        tags_by_route: dict[Route | None, list[int]] = {}
        for tag, route in sorted(routes_by_tag.items()):
            tags_by_route.setdefault(route, []).append(tag)
        routes = [(route, np.array(tags, "<u2").tobytes()) for route, tags in tags_by_route.items() if route]
        edit.put_document(ROUTES, format_group(group), GroupRoutes(routes))


def get_identity(domain: Domain) -> str | None:
    identity = domain.get_documents(IDENTITY).get("")
    return identity.id if identity else None


def ensure_identity(edit: DomainEdit) -> str:
    if (identity := get_identity(edit.domain)) is None:
        edit.put_document(IDENTITY, "", Identity(identity := secrets.token_hex(16)))
    return identity

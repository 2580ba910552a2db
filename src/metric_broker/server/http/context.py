"""The context of an authenticated request."""

from typing import Annotated

from fastapi import Depends, Path, Request
from fastapi.security import HTTPBearer

from metric_broker.broker.broker import Broker
from metric_broker.model.addresses import Ranges
from metric_broker.model.claims import SANDBOX_DOMAIN, Permissions, Principal
from metric_broker.query.executor import QueryExecutor
from metric_broker.server.http.credentials import parse_authorization
from metric_broker.server.playground.confinement import check_sandbox_request
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.metadata.registry import Domain


class RequestContext:
    """The principal of a request, and the services that its handler needs."""

    def __init__(self, request: Request, principal: Principal) -> None:
        self.broker: Broker = request.app.state.broker
        self.executor: QueryExecutor = request.app.state.executor
        self.principal = principal
        self.domain: Domain = self.broker.store.get_domain_store(principal.domain).domain
        self.permissions: Permissions = principal.permissions

    @property
    def domain_store(self) -> DomainStore:
        return self.broker.store.get_domain_store(self.domain.name)

    def select_readable_groups(self, groups: str | None) -> Ranges:
        """Return the Groups that a URL selects, which must all be readable; without a selection, all that are."""
        if groups is None:
            return self.permissions.groups["S"]
        selected = Ranges.from_text(groups, "groups")
        self.permissions.require("S", selected)
        return selected


async def authenticate_request(request: Request, domain: str | None, secret: str) -> RequestContext:
    """On a cluster, the request then sees all that any node had acknowledged."""
    context = RequestContext(request, await request.app.state.broker.authenticate(domain, secret))
    if context.domain.name == SANDBOX_DOMAIN:
        check_sandbox_request(request, domain)
    request.state.domain = context.domain.name
    return context


async def authenticate_bearer(request: Request, domain: str | None) -> RequestContext:
    return await authenticate_request(request, domain, parse_authorization(request.headers.get("authorization")))


def _describe_authorization(
    domain: Annotated[str, Path(examples=["default"])], _: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> None:
    """Add the Domain and the credential to a route in the OpenAPI document."""


Authorized = Annotated[RequestContext, Depends(_describe_authorization)]

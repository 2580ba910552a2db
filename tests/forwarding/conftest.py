import pytest

from tests.forwarding.harness import UnreliableProxy, remove_forwards


@pytest.fixture
def site(domain):
    yield domain
    remove_forwards(domain)


@pytest.fixture
def centre(server, site):
    """Another Domain of the shared server, which a forward reaches over HTTP like any other."""
    yield (created := server.create_domain(f"{site.name}-centre"))
    remove_forwards(created)


@pytest.fixture
def proxy(server):
    with UnreliableProxy(server.port) as running:
        yield running

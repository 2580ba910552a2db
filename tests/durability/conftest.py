import pytest

from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Not the shared server, because these tests corrupt its data, inject faults and kill it."""
    with Server(tmp_path_factory.mktemp("faults") / "data") as running:
        yield running


@pytest.fixture
def own_domain(own_server):
    domain = own_server.open_default_domain()
    yield domain
    domain.http.close()

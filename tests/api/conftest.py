"""Every test in this directory runs on both databases."""

from contextlib import closing

import pytest

from tests.api.clocked_broker import ClockedBroker
from tests.support.queries import open_database
from tests.support.server import Server


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def server(engine, request, server):
    return request.getfixturevalue("postgres_server") if engine == "postgres" else server


@pytest.fixture
def new_server(engine, request, tmp_path):
    """Return a factory for a server of the test's own, which is not started."""
    url = request.getfixturevalue("postgres").create_database() if engine == "postgres" else None
    return lambda *options, **more: Server(tmp_path / "data", *options, database=url, **more)


@pytest.fixture
def own_server(new_server):
    with new_server() as running:
        yield running


@pytest.fixture
def plant(engine, request, tmp_path):
    url = request.getfixturevalue("postgres").create_database() if engine == "postgres" else None
    with closing(open_database(tmp_path, url)) as database:
        yield ClockedBroker(database)


@pytest.fixture
def anyio_backend():
    return "asyncio"

import itertools

import pytest

from tests.cluster.nodes import create_leased_domain, run_nodes
from tests.support.postgres import Postgres

_domain_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def pair(postgres, tmp_path_factory):
    """Two nodes, for the tests that leave them running."""
    with run_nodes(tmp_path_factory.mktemp("pair"), postgres.create_database()) as nodes:
        yield nodes


@pytest.fixture
def domain(pair):
    """An empty Domain, on the first node, which holds its lease."""
    return create_leased_domain(pair[0], f"test-{next(_domain_numbers)}")


@pytest.fixture
def own_postgres():
    """A PostgreSQL server that the test may stop."""
    with Postgres() as running:
        yield running

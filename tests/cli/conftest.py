from functools import partial

import pytest

from metric_broker.client import Client
from tests.support.cli import run_cli


@pytest.fixture
def run(domain):
    return partial(run_cli, domain)


@pytest.fixture
def client(domain):
    with Client(domain.url, domain.name, domain.key) as connected:
        yield connected

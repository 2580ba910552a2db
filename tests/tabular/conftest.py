import pytest

from metric_broker.tabular import csv_table, spool
from tests.tabular.harness import FileHarness


@pytest.fixture(scope="module")
def shared_domain(server, request):
    return server.create_domain(f"tabular-{request.path.stem.replace('_', '-')}")


@pytest.fixture
def files(shared_domain, tmp_path):
    return FileHarness(shared_domain, tmp_path)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(csv_table, "CSV_CHUNK_BYTES", 4096)
    monkeypatch.setattr(spool, "RUN_POINTS", 256)
    monkeypatch.setattr(spool, "BLOCK_POINTS", 16)

from contextlib import closing

import pytest

from metric_broker.store.database.postgres import PostgresDatabase
from metric_broker.store.database.sqlite import SqliteDatabase
from tests.store.modeled_store import ModeledStore
from tests.store.small_sizes import patch_sizes


@pytest.fixture
def sqlite_database(tmp_path):
    with closing(SqliteDatabase(tmp_path / "broker.db")) as database:
        yield database


@pytest.fixture
def postgres_database(postgres):
    with closing(PostgresDatabase(postgres.create_database())) as database:
        yield database


@pytest.fixture(params=["sqlite", "postgres"])
def any_database(request):
    return request.getfixturevalue(f"{request.param}_database")


@pytest.fixture
def modeled(sqlite_database):
    return ModeledStore(sqlite_database)


@pytest.fixture
def small_sizes():
    with patch_sizes():
        yield

"""What goes wrong with `--database` is named, and its password never is."""

import traceback
from contextlib import closing

import pytest

from metric_broker.model.errors import BrokerError
from metric_broker.store.database.postgres import PostgresDatabase
from tests.cluster.nodes import get_health
from tests.support.postgres import execute
from tests.support.server import Server, find_free_port, wait_until

PASSWORD = "tiger@lily/fern"


def has_password(text):
    return any(part in text for part in ("tiger", "lily", "fern"))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://nobody:tiger@127.0.0.1:{port}/x", "password authentication failed"),
        ("postgresql://nobody@127.0.0.1:{port}/x?password=tiger", "password authentication failed"),
        ("postgresql://nobody:tiger@127.0.0.1:{closed}/x", "refused"),
        ("postgresql://nobody:tiger@lily@127.0.0.1:{port}/x?hostaddr=127.0.0.1", "%40"),
        ("postgresql://127.0.0.1:tiger/lily@127.0.0.1:{port}/x", "%2F"),
        ("postgresql://nobody:tiger%zz@127.0.0.1:{port}/x", "must be a URL"),
        ("postgresql://nobody:tiger%ff@127.0.0.1:{port}/x", "must be a URL"),
        ("postgresql://nobody:tiger@127.0.0.1:{port}/x?colour=red", "must be a URL"),
        ("postgresql+psycopg://nobody:tiger@127.0.0.1:{port}/x", "must be a URL"),
        ("host=127.0.0.1 port={port} password=tiger lily", "must be a URL"),
    ],
)
def test_an_error_names_its_cause_and_no_part_of_the_password(postgres, url, cause):
    with pytest.raises(BrokerError, match=cause) as error:
        PostgresDatabase(url.format(port=postgres.port, closed=find_free_port()))
    assert not has_password("".join(traceback.format_exception(error.value)))


def test_no_password_reaches_the_log_or_health(postgres, tmp_path):
    url = postgres.create_database(password=PASSWORD)
    with Server(tmp_path / "data", env={"METRIC_BROKER_DATABASE": url}) as node:
        node.open_default_domain().publish("000C:6F01", [1], [1])
        execute(
            url,
            "ALTER ROLE CURRENT_USER PASSWORD 'changed'; COMMIT; SELECT pg_terminate_backend(pid)"
            " FROM pg_stat_activity WHERE usename = current_user AND pid <> pg_backend_pid()",
        )
        wait_until(
            lambda: "password authentication failed" in node.log.read_text() and get_health(node).status_code == 503
        )
        assert not any(word in get_health(node).text for word in ("password", "127.0.0.1", "broker_"))
        assert not has_password(get_health(node).text)
        assert node.stop() == 0
    assert "Nothing can be stored" in node.log.read_text()
    assert not has_password(node.log.read_text())


def test_text_comes_back_as_text_from_a_database_without_an_encoding(postgres):
    url = postgres.create_database()
    execute(url, "CREATE DATABASE plain ENCODING 'SQL_ASCII' TEMPLATE template0")
    with closing(PostgresDatabase(url.rpartition("/")[0] + "/plain")) as database:
        assert database.query("SELECT CAST(? AS TEXT)", "Kjøler") == [("Kjøler",)]


def test_a_database_in_a_newer_format_is_refused(postgres):
    url = postgres.create_database()
    PostgresDatabase(url).close()
    execute(url, "UPDATE format SET version = version + 1")
    with pytest.raises(BrokerError, match="upgrade metric-broker"):
        PostgresDatabase(url)

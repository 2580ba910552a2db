import pytest

from tests.support.mqtt import MqttServer, MqttTestClient


@pytest.fixture(scope="session")
def mqtt_server(tmp_path_factory):
    with MqttServer(tmp_path_factory.mktemp("mqtt") / "data") as running:
        yield running


@pytest.fixture
def server(mqtt_server):
    yield mqtt_server
    assert "Traceback" not in mqtt_server.log.read_text()


@pytest.fixture
def connect(request):
    """Return a function that connects a client, by default to the test's `domain`."""
    clients = []

    def connect_client(client_id="", *, to=None, **fields):
        clients.append(MqttTestClient(to or request.getfixturevalue("domain"), client_id, **fields))
        return clients[-1]

    yield connect_client
    for client in clients:
        client.close()

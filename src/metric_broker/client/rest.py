"""Every REST call, blocking.

Unlike the WebSocket code, these block, because Arrow reads its stream from a file. `AsyncClient` runs them in
threads, which also keeps the decoding of large responses off its event loop.
"""

from metric_broker.client.administration import AdministrationApi
from metric_broker.client.dashboards import DashboardApi
from metric_broker.client.mqtt import MqttApi
from metric_broker.client.queries import QueryApi
from metric_broker.client.rules import RuleApi
from metric_broker.client.transport import Transport


class RestApi(QueryApi, AdministrationApi, RuleApi, DashboardApi, MqttApi):
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

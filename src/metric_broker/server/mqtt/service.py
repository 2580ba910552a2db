"""Admits MQTT clients, and loads the MQTT state of each Domain that uses it."""

import asyncio
from contextlib import suppress

from metric_broker.broker.broker import Broker
from metric_broker.broker.write.listeners import CommittedRecord
from metric_broker.ingest.resolver import SourceResolver
from metric_broker.model import limits
from metric_broker.model.claims import Principal
from metric_broker.model.errors import BrokerError, UnauthorizedError, UnavailableError
from metric_broker.server.mqtt.domain import MqttDomain
from metric_broker.server.mqtt.inbound import find_topic_error
from metric_broker.server.mqtt.replica import Replica
from metric_broker.server.mqtt.stats import MqttStats
from metric_broker.server.mqtt.supervisor import Supervisor
from metric_broker.store import mqtt_checkpoint
from metric_broker.store.database.interface import Database
from metric_broker.store.domain_store import DomainStore
from metric_broker.wire.mqtt.codes import VERSION_5, PacketError, Reason
from metric_broker.wire.mqtt.decoder import ConnectPacket

_STOP_TIMEOUT_SECONDS = 5


class MqttService:
    def __init__(self, broker: Broker, resolver: SourceResolver) -> None:
        self._broker, self._resolver = broker, resolver
        self.stats = MqttStats()
        self.domains: dict[str, MqttDomain] = {}
        self._supervisors: dict[str, asyncio.Task[None]] = {}
        self._loads: dict[str, asyncio.Task[MqttDomain]] = {}
        self._records_during_load: dict[str, list[CommittedRecord]] = {}
        self._discarded_node_ids: dict[str, set[int]] = {}
        """By Domain name: the ids under which this node held connections that a reload has closed."""
        broker.add_listener(self)
        broker.workers.add(self)

    async def authenticate(self, connect: ConnectPacket) -> tuple[Principal, MqttDomain]:
        """Raises `PacketError` with the reason for the CONNACK."""
        if len(connect.client_id.encode()) > limits.MQTT_CLIENT_ID_BYTES:
            message = f"The client identifier is too long: mqtt_client_id_bytes={limits.MQTT_CLIENT_ID_BYTES}"
            raise PacketError(message, Reason.CLIENT_IDENTIFIER_NOT_VALID)
        if not connect.client_id and not connect.clean_start and connect.version != VERSION_5:
            raise PacketError("A persistent session needs a client identifier", Reason.CLIENT_IDENTIFIER_NOT_VALID)
        try:
            principal = await self._broker.authenticate(None, connect.password)
            topics = principal.permissions.topics
            if not topics["P"] and not topics["S"]:
                raise PacketError("This credential has no claim on any topic", Reason.NOT_AUTHORIZED)
            if connect.will and (error := find_topic_error(topics["P"], connect.will.topic)):
                raise PacketError(f"The will: {error}", error.reason)
            return principal, await self.load_domain(principal.domain)
        except UnauthorizedError:
            message = "The password must be a key or a token that is neither revoked nor expired"
            raise PacketError(message, Reason.BAD_USER_NAME_OR_PASSWORD) from None
        except BrokerError:
            raise PacketError("The database is unavailable", Reason.SERVER_UNAVAILABLE) from None

    async def find_domain(self, name: str) -> MqttDomain | None:
        """Return None if no MQTT client has ever connected to the Domain."""
        is_used = name in self.domains or name in await asyncio.to_thread(self.find_domains)
        return await self.load_domain(name) if is_used else None

    async def load_domain(self, name: str) -> MqttDomain:
        if name in self.domains:
            return self.domains[name]
        if name not in self._loads:
            self._loads[name] = asyncio.create_task(self._load_domain(name))
            self._loads[name].add_done_callback(lambda _: self._loads.pop(name))
        return await asyncio.shield(self._loads[name])

    async def _load_domain(self, name: str) -> MqttDomain:
        broker = self._broker
        missed_records = self._records_during_load[name] = []
        try:
            domain_store = await asyncio.to_thread(broker.store.get_domain_store, name)
            replica = await asyncio.to_thread(Replica, broker.store.database, domain_store)
        finally:
            was_reset = self._records_during_load.pop(name, None) is None
        if was_reset:
            raise UnavailableError("This node was reloading the Domain: try again")
        domain = self.domains[name] = MqttDomain(broker, domain_store, replica, self._resolver, self.stats)
        for committed in missed_records:
            domain.apply_record(committed)
        supervisor = Supervisor(broker, domain, self._discarded_node_ids.get(name, set()))
        self._supervisors[name] = broker.start_task(supervisor.run())
        await supervisor.submit_due_events()
        return domain

    async def stop(self) -> None:
        """Call once the connections have closed. The checkpoints only shorten the next start."""
        for task in self._supervisors.values():
            task.cancel()
        with suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT_SECONDS):
                for domain in list(self.domains.values()):
                    while not domain.is_idle.is_set():
                        await domain.is_idle.wait()
                    await domain.replica.write_checkpoint()

    # As a JournalListener

    def on_record(self, committed: CommittedRecord) -> None:
        name = committed.domain_store.domain.name
        if domain := self.domains.get(name):
            domain.apply_record(committed)
        elif name in self._records_during_load:
            self._records_during_load[name].append(committed)

    def on_reset(self, domain_name: str) -> None:
        self._records_during_load.pop(domain_name, None)
        if domain := self.domains.pop(domain_name, None):
            self._supervisors.pop(domain_name).cancel()
            former_ids = self._discarded_node_ids.get(domain_name, set()) & domain.state.connection_counts.keys()
            self._discarded_node_ids[domain_name] = former_ids | {domain.node_id}
            domain.discard()

    # As a DomainWorker, so that wills, expiry and checkpoints go on while no client is connected

    def find_domains(self) -> list[str]:
        return mqtt_checkpoint.list_domains(self._broker.store.database)

    async def run(self, domain_store: DomainStore, _: Database) -> None:
        await self.load_domain(domain_store.domain.name)
        await asyncio.Event().wait()

"""The centre's side: checks the origin of each address, and stores a batch together with its cursor."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from metric_broker.broker.broker import Broker
from metric_broker.broker.write.listeners import CommittedRecord
from metric_broker.forwarding.codec import decode_points
from metric_broker.forwarding.protocol import Batch, Reply
from metric_broker.forwarding.settings_merge import SettingsMerge
from metric_broker.kernels.decorators import Ints
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges, get_group
from metric_broker.model.batch import Ops, allocate_ops
from metric_broker.model.claims import Principal
from metric_broker.model.errors import BadRequestError, BrokerError, ConflictError, LimitError, UnavailableError
from metric_broker.model.op_errors import OpError, describe_op_error
from metric_broker.model.ops import OpType
from metric_broker.store.database.interface import Transaction
from metric_broker.store.domain_store import DomainStore
from metric_broker.store.forwarding import state
from metric_broker.store.forwarding.documents import ROUTES, Route
from metric_broker.store.forwarding.purges import delete_purges, find_purged_points
from metric_broker.store.forwarding.routes import LOCAL, ensure_identity, get_identity, get_route_index, put_routes
from metric_broker.store.forwarding.state import Cursor, Held
from metric_broker.store.journal.record import JournalRecord
from metric_broker.store.metadata.registry import DomainEdit

_ATTACHMENT_NAME = "forwarded"


class ForwardReceiver:
    """Also a journal listener: a local pub on a forwarded address makes that address this server's own."""

    def __init__(self, broker: Broker) -> None:
        self._broker, self._registry = broker, broker.store.registry
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """By Domain name, so that an address is not claimed between another site's claim and its first points."""
        self._new_local_addresses: defaultdict[str, set[int]] = defaultdict(set)
        self._save_task: asyncio.Task[None] | None = None
        broker.add_listener(self)
        broker.periodic_tasks.append(self._start_saving)

    async def receive(self, principal: Principal, batch: Batch) -> Reply:
        groups = Ranges.from_text(batch.groups, "groups")
        for flag in "PW":
            principal.permissions.require(flag, groups)
        domain_store = self._broker.store.get_domain_store(principal.domain)
        receiver, cursor = await asyncio.to_thread(self._read_state, domain_store, batch)
        if not (batch.tags or batch.points) or cursor.batch_id != batch.previous_id:
            return Reply(receiver, cursor)
        if batch.id <= batch.previous_id or (batch.tags and batch.points):
            raise BadRequestError("A batch needs an id above previous_id, and either tags or points")
        if reason := self._broker.get_write_block_reason():
            raise UnavailableError(reason)
        async with self._locks[principal.domain]:
            await self._save_local_addresses(principal.domain)
            held = await (self._receive_tags if batch.tags else self._receive_points)(principal, domain_store, batch)
        return Reply(*await asyncio.to_thread(self._read_state, domain_store, batch), held)

    def _read_state(self, domain_store: DomainStore, batch: Batch) -> tuple[str, Cursor]:
        domain, database = domain_store.domain, self._registry.database
        if (identity := get_identity(domain)) is None:
            with self._registry.edit_domain(domain.name) as edit:
                identity = ensure_identity(edit)
        cursor = state.read_cursor(database, domain.id, batch.forward_id)
        if not cursor.batch_id and state.count_cursors(database, domain.id) >= limits.RECEIVED_FORWARDS:
            raise LimitError(f"The Domain has received {limits.RECEIVED_FORWARDS} forwards, which is the max")
        return identity, cursor

    # Tags

    async def _receive_tags(self, principal: Principal, domain_store: DomainStore, batch: Batch) -> Held:
        held = await asyncio.to_thread(self._store_tags, principal, domain_store, batch)
        if tag_count := len(batch.tags) - len(held):
            detail = {"forwarded_tag_count": tag_count, "groups": batch.groups}
            await self._broker.audit.log_entry(principal, OpType.SETTINGS, detail)
        return held

    def _store_tags(self, principal: Principal, domain_store: DomainStore, batch: Batch) -> Held:
        addresses = np.array([tag.address for tag in batch.tags])
        if (np.diff(addresses) <= 0).any():
            raise BadRequestError("The tags of a batch must ascend by address")
        origin_indexes = np.array([min(max(tag.origin_index, -1), len(batch.origins)) for tag in batch.tags])
        with self._registry.edit_domain(principal.domain) as edit:
            claims, held = _plan_claims(domain_store, batch, addresses, origin_indexes)
            merge, accepted = SettingsMerge(edit, batch, principal.permissions), 0
            old_tags, has_points = edit.domain.tags.get_many(addresses), domain_store.reader.has_points(addresses)
            for tag, old, has_own_points in zip(batch.tags, old_tags, has_points.tolist(), strict=True):
                if tag.address not in held:
                    try:
                        merge.apply_tag(tag, old, has_own_points)
                        accepted += 1
                    except ConflictError as error:
                        held[tag.address] = str(error)
            # A site retries its held addresses every few seconds, which must cost no write while they stay held.
            if accepted and _advance_cursor(edit.transaction, edit.domain.id, batch):
                _store_claims(edit, {address: route for address, route in claims.items() if address not in held})
            else:
                edit.bodies.clear()
        return held

    # Points

    async def _receive_points(self, principal: Principal, domain_store: DomainStore, batch: Batch) -> Held:
        ops, held = await asyncio.to_thread(self._prepare_ops, domain_store, batch)
        if held:
            return held

        def extend_record(record: JournalRecord) -> None:
            def advance_or_discard(transaction: Transaction) -> None:
                if not _advance_cursor(transaction, domain_store.domain.id, batch):
                    record.points = record.points[:0]

            if not ops["error"].any():
                record.keeps_server_times, record.before_append = True, advance_or_discard
                record.attachments[_ATTACHMENT_NAME] = b""

        await self._broker.publish(principal, ops, extend_record=extend_record)
        if ops["error"].any():
            raise UnavailableError(describe_op_error(OpError.NOT_STORED, OpType.PUB, 0))
        return {}

    def _prepare_ops(self, domain_store: DomainStore, batch: Batch) -> tuple[Ops, Held]:
        assert batch.points
        points, origin_indexes = decode_points(batch.points)
        claims, held = _plan_claims(domain_store, batch, points.addresses, origin_indexes)
        if claims and not held:
            with self._registry.edit_domain(domain_store.domain.name) as edit:
                claims, held = _plan_claims(domain_store, batch, points.addresses, origin_indexes)
                _store_claims(edit, claims)
        ops = allocate_ops(len(points.x))
        ops["op_type"], ops["address"], ops["x"], ops["y"] = (
            OpType.PUB,
            points.addresses.repeat(points.counts),
            *points[2:],
        )
        if batch.is_history:
            is_purged = find_purged_points(self._registry.database, domain_store.domain.id, *points[:3])
            ops = ops[~is_purged] if is_purged.any() else ops
        return ops, held

    # Local pubs

    def on_record(self, committed: CommittedRecord) -> None:
        domain, record = committed.domain_store.domain, committed.local_record
        if record and len(committed.points) and domain.get_documents(ROUTES):
            if _ATTACHMENT_NAME in record.attachments:
                return
            addresses = committed.points["address"].astype(np.int64)
            if len(forwarded := addresses[get_route_index(domain).find(addresses) != LOCAL]):
                self._new_local_addresses[domain.name].update(forwarded.tolist())
                self._start_saving()

    def on_reset(self, domain_name: str) -> None:
        pass

    def _start_saving(self) -> None:
        async def save_all() -> None:
            for domain_name in list(self._new_local_addresses):
                with suppress(BrokerError):  # retried a second later
                    async with self._locks[domain_name]:
                        await self._save_local_addresses(domain_name)

        if self._new_local_addresses and (self._save_task is None or self._save_task.done()):
            self._save_task = self._broker.start_task(save_all())

    async def _save_local_addresses(self, domain_name: str) -> None:
        def delete_routes(addresses: set[int]) -> None:
            with self._registry.edit_domain(domain_name) as edit:
                put_routes(edit, dict.fromkeys(addresses))

        if addresses := self._new_local_addresses.pop(domain_name, None):
            try:
                await asyncio.to_thread(delete_routes, addresses)
            except BrokerError:
                self._new_local_addresses[domain_name] |= addresses
                raise


def _advance_cursor(transaction: Transaction, domain_id: int, batch: Batch) -> bool:
    return state.advance_cursor(
        transaction, domain_id, batch.forward_id, batch.previous_id, Cursor(batch.id, batch.seq)
    )


def _plan_claims(
    domain_store: DomainStore, batch: Batch, addresses: Ints, origin_indexes: Ints
) -> tuple[dict[int, Route], Held]:
    """Return the addresses that need a new route, and those that cannot have the batch's."""
    if not Ranges.from_text(batch.groups, "groups").mask(get_group(addresses)).all():
        raise BadRequestError(f"An address of the batch is outside its groups ({batch.groups[:100]})")
    if origin_indexes.min() < 0 or origin_indexes.max() >= len(batch.origins):
        raise BadRequestError(f"An origin index of the batch is outside its {len(batch.origins)} origins")
    index, routes = get_route_index(domain_store.domain), [Route(origin, batch.sender) for origin in batch.origins]
    current = index.find(addresses)
    is_new = current != np.array([index.index_by_route.get(route, -1) for route in routes])[origin_indexes]
    claims, held, identity = dict[int, Route](), Held(), get_identity(domain_store.domain)
    if is_new.any():
        new = addresses[is_new]
        has_points, has_settings = domain_store.reader.has_points(new), domain_store.domain.tags.find_rows(new) != 0
        columns = new, current[is_new], origin_indexes[is_new], has_points, has_settings
        for address, old_index, origin_index, *flags in zip(*(column.tolist() for column in columns), strict=True):
            if reason := _find_conflict(index.routes[old_index], routes[origin_index], identity, *flags):
                held[address] = reason
            else:
                claims[address] = routes[origin_index]
    return claims, held


def _find_conflict(
    old: Route | None, new: Route, identity: str | None, has_points: bool, has_settings: bool
) -> str | None:
    if new.origin == identity:
        return "its points come from the centre itself"
    if old and old.origin == new.origin:
        # With two ways in, a loop that does not pass the origin would echo. The direct way wins.
        return None if new.sender == new.origin or not has_points else "it is forwarded there along another route"
    if old is None:
        return "it has points that were published at the centre: purge them" if has_points else None
    return "it belongs to another site: purge it and delete its settings" if has_points or has_settings else None


def _store_claims(edit: DomainEdit, claims: Mapping[int, Route]) -> None:
    index = get_route_index(edit.domain)
    old_routes = [index.routes[number] for number in index.find(np.fromiter(claims, np.int64)).tolist()]
    pairs = zip(claims.items(), old_routes, strict=True)
    delete_purges(
        edit.transaction,
        edit.domain.id,
        [address for (address, new), old in pairs if not old or old.origin != new.origin],
    )
    put_routes(edit, claims)

"""Publishing and deleting points."""

import asyncio
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import Query, Response
from msgspec import UNSET, Meta, Struct, UnsetType

from metric_broker.broker.auth.credentials import require_admin
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges, get_group, get_tag, parse_address, parse_group
from metric_broker.model.batch import Ops
from metric_broker.model.dtypes import get_dtype
from metric_broker.model.errors import (
    BadRequestError,
    BrokerError,
    ErrorCode,
    ForbiddenError,
    LimitError,
    UnavailableError,
)
from metric_broker.model.op_errors import CODE_BY_OP_ERROR, OpError, describe_op_error
from metric_broker.model.ops import OpType
from metric_broker.query.axis import Bounds
from metric_broker.server.http.context import Authorized
from metric_broker.server.http.routing import Body, Routes, Time
from metric_broker.store.journal.record import JournalRecord
from metric_broker.wire.decoded import DecodedMessages
from metric_broker.wire.json import decoder, encoder

routes = Routes("/api/{domain}/metric", "Points")

_ERRORS: dict[int, type[BrokerError]] = {
    ErrorCode.FORBIDDEN: ForbiddenError,
    ErrorCode.LIMIT: LimitError,
    ErrorCode.INTERNAL: UnavailableError,
}


class Measurement(Body):
    address: Annotated[str, Meta(examples=["000C:4E01"])]
    y: Annotated[float | str, Meta(examples=[23.5], description="A 64-bit integer is a decimal string")]
    x: Annotated[Time | float, Meta(description="Left out where the server sets it")] | UnsetType = UNSET


class Measurements(Struct):
    measurements: list[Measurement]


_MEASUREMENTS_SCHEMA = {
    "type": "array",
    "items": {"$ref": "#/components/schemas/Measurement"},
    "minItems": 1,
    "maxItems": limits.OPS_PER_MESSAGE,
}


class PublishBody(Body):
    # Kept as text, for the same kernel that reads the JSON WebSocket.
    measurements: Annotated[msgspec.Raw, Meta(extra_json_schema=_MEASUREMENTS_SCHEMA)]


class PurgeBody(Body):
    target: Annotated[str, Meta(examples=["000C:3E01"], description="A Group or an address")]
    from_: Time | float | UnsetType = msgspec.field(default=UNSET, name="from")
    until: Time | float | UnsetType = UNSET
    max_deleted: Annotated[int, Meta(ge=0, le=2**63 - 1, description="409 if more points match")] | UnsetType = UNSET
    checksum: (
        Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$", description="409 if the matching points have another SHA-256")]
        | UnsetType
    ) = UNSET


class Deleted(Struct):
    deleted: int


def _reject_all_if_any_failed(ops: Ops) -> bool:
    """Skip the valid pubs of a request that has an invalid one. Return whether it has."""
    if failed := bool(ops["error"].any()):
        ops["error"][ops["error"] == 0] = OpError.SKIPPED
    return failed


def _keep_server_times(record: JournalRecord) -> None:
    record.keeps_server_times = True


def _build_first_error(decoded: DecodedMessages) -> BrokerError:
    ops = decoded.ops
    row = int(((ops["error"] != 0) & (ops["error"] != OpError.SKIPPED)).argmax())
    op: Any = ops[row]
    if op["error"] == OpError.NOT_OPS:
        return BadRequestError("measurements must be a list of 1 or more objects")
    if op["error"] == OpError.TOO_MANY_OPS:
        return LimitError(f"measurements holds at most {limits.OPS_PER_MESSAGE}: split it")
    if op["error"] == OpError.UNKNOWN_FIELD:
        fields = msgspec.json.decode(decoded.source[op["start"] : op["end"]].data, type=dict[str, msgspec.Raw])
        unknown = min(fields.keys() - {"address", "x", "y"}, default="")
        return BadRequestError(
            f"measurements[{row}] has the unknown field `{unknown[:100]}`: it takes address, x and y"
        )
    error_type = _ERRORS.get(CODE_BY_OP_ERROR[op["error"]], BadRequestError)
    return error_type(f"measurements[{row}]: {describe_op_error(int(op['error']), OpType.PUB, int(op['address']))}")


@routes.add("POST", "/data", 201, response_type=Measurements)
async def publish(
    caller: Authorized,
    body: PublishBody,
    backfill: Annotated[bool, Query(description="Accept an x on a server-time Tag. Needs W too")] = False,
) -> Response:
    """Stores and delivers 1 to 1000 measurements, all or none. The response shows them as stored. Needs P."""
    decode = partial(decoder.decode_measurements, bytes(body.measurements), is_backfill=backfill)
    decoded = decode() if len(body.measurements) <= limits.MESSAGE_BYTES else await asyncio.to_thread(decode)
    if backfill:
        groups = set(get_group(decoded.ops["address"][decoded.ops["error"] == 0]).tolist())
        caller.permissions.require("W", Ranges.from_spans((group, group) for group in groups))
    extend_record = _keep_server_times if backfill else None
    await caller.broker.publish(caller.principal, decoded.ops, _reject_all_if_any_failed, extend_record=extend_record)
    if decoded.ops["error"].any():
        raise _build_first_error(decoded)
    return Response(encoder.encode_stored_points(decoded.ops), 201, media_type="application/json")


@routes.add("POST", "/purge")
async def purge(caller: Authorized, body: PurgeBody) -> Deleted:
    """Deletes the points of a Group or an address, from `from` up to but not including `until`. Needs W."""
    # The checksum would disclose values to a reader of the audit log who lacks S.
    detail = {name: value for name, value in msgspec.to_builtins(body).items() if name not in ("target", "checksum")}
    checksum = None if body.checksum is UNSET else body.checksum
    group = address = None
    try:
        if ":" in body.target:
            address = parse_address(body.target, "target")
            get_dtype(address)
        group = parse_group(body.target, "target") if address is None else get_group(address)
        bounds = Bounds.parse(body.from_, body.until)
        caller.permissions.require("W", group)
        if checksum is not None:
            caller.permissions.require("S", group)
            if address is None:
                raise BadRequestError(f"checksum needs an address as target, and target ({body.target}) is a Group")
    except BrokerError as error:
        await caller.broker.audit.log_entry(
            caller.principal, OpType.PURGE, detail, group=group, address=address, error=error
        )
        raise
    tag = None if address is None else get_tag(address)
    max_deleted = None if body.max_deleted is UNSET else body.max_deleted
    deletion = caller.broker.deletion
    return Deleted(await deletion.purge(caller.principal, group, tag, bounds, max_deleted, detail, checksum))


@routes.add("POST", "/retention/run")
async def run_retention(caller: Authorized) -> Deleted:
    """Runs the daily sweep now, which also seals every point. Needs an admin key."""
    require_admin(caller.principal)
    return Deleted(await caller.broker.deletion.sweep(caller.domain.name))

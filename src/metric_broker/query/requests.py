"""The five kinds of query, as the engine takes them and as REST decodes them."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from metric_broker.query.operators.aggregation import NAMED_FUNCTIONS
from metric_broker.store.metadata.documents import Interpolation

_Hex = Annotated[str, Meta(examples=["000C"])]
_HexRanges = Annotated[
    list[_Hex | list[_Hex]],
    Meta(min_length=1, examples=[["000C"]], description="Single values and [first, last] pairs"),
]
_Addresses = Annotated[list[str], Meta(min_length=1, examples=[["000C:3E01"]])]
_Selector = Annotated[str, Meta(examples=['boiler_temp{site="A"}'], description="A PromQL selector")]
X = Annotated[str, Meta(examples=["2026-11-02T10:00:00Z"])] | float
_Until = Annotated[str, Meta(examples=["2026-11-02T11:00:00Z"])] | float
_Distance = Annotated[str, Meta(examples=["15m"])] | float
_Count = Annotated[int, Meta(ge=1, examples=[100])]
_Function = Annotated[str, Meta(examples=["mean"], description=f"{', '.join(NAMED_FUNCTIONS)}, or p0 to p100")]


class Query(Struct, kw_only=True, forbid_unknown_fields=True):
    # Without an example of its own, /docs would prefill the default, and the query would select nothing.
    groups: Annotated[_HexRanges | None, Meta(examples=[["000C"]])] = None
    tags: _HexRanges | None = None
    addresses: _Addresses | None = None
    select: _Selector | None = None


class CurveQuery(Query, kw_only=True):
    interpolation: Interpolation | None = None
    max_gap: _Distance | None = None


class RawQuery(Query, kw_only=True):
    from_: X | None = msgspec.field(default=None, name="from")
    until: X | None = None
    order: Literal["asc", "desc"] = "asc"
    limit: _Count | None = None
    page: str | None = None


class AtQuery(CurveQuery, kw_only=True):
    x: X | Annotated[list[X], Meta(min_length=1)]


class ResampleQuery(CurveQuery, kw_only=True):
    from_: X = msgspec.field(name="from")
    until: _Until
    points: _Count


class AggregateQuery(CurveQuery, kw_only=True):
    from_: X = msgspec.field(name="from")
    until: _Until
    functions: Annotated[list[_Function], Meta(min_length=1)]
    every: _Distance | None = None
    timezone: Annotated[str, Meta(max_length=100)] = "UTC"


class PlotQuery(Query, kw_only=True):
    from_: X = msgspec.field(name="from")
    until: _Until
    width: _Count

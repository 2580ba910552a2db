"""`expected`, by which a `PUT` takes effect only if the settings that its sender read are still stored."""

from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from metric_broker.model.errors import BadRequestError, ConflictError, quote_value
from metric_broker.server.http.routing import Body

_Fields = Annotated[
    dict[str, Any], Meta(examples=[{}], description="409 unless GET would give these values; null if it must not exist")
]


class ConditionalBody(Body, kw_only=True):
    expected: _Fields | UnsetType | None = UNSET

    @property
    def is_conditional(self) -> bool:
        return self.expected is not UNSET

    def to_changes(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_changes().items() if name != "expected"}

    def check_expected(self, subject: str, current: Struct | None) -> None:
        """Call in the change's transaction. `current` is what `GET` gives the caller, or None if that is nothing."""
        if self.expected is UNSET or (self.expected is None and current is None):
            return
        if self.expected is None:
            raise ConflictError(f"expected is null, but {subject} exists already")
        if current is None:
            raise ConflictError(f"expected has fields, but {subject} does not exist")
        fields = msgspec.json.decode(msgspec.json.encode(current))
        for name, value in self.expected.items():
            if name not in fields:
                raise BadRequestError(f"expected has the unknown field {quote_value(name)}")
            if fields[name] != value:
                raise ConflictError(f"expected.{name} differs from the stored value: read {subject} again")

"""The REST calls for keys, settings and the audit log. They return the server's JSON."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from metric_broker.client.selections import Select, encode_time, parse_ranges
from metric_broker.client.transport import Json, Transport, drop_none, quote_path_segment
from metric_broker.client.values import Time
from metric_broker.model.errors import BadRequestError

Claims = Sequence[Mapping[str, Any]]
"""Such as `[{"groups": "000C,0064-00C7", "flags": "PS"}]`. `groups` may also be REST's list."""
Source = str | Mapping[str, Any]
"""A name, or `{"source": name}` with optional `metric`, `labels`, `name` and `unit`."""


class AdministrationApi:
    """A `set_` call sets the fields passed, keeps the others, and clears those that are None."""

    _transport: Transport

    def info(self) -> Json:
        return self._transport.request_json("GET", "/metric/info")

    def forwards(self) -> list[Json]:
        """Return each forward's lag, last error and held addresses. This needs an admin key."""
        return list(self._transport.request_json("GET", "/metric/forwards")["forwards"])

    def me(self) -> Json:
        """Return the credential's name, `admin` and claims."""
        return self._transport.request_json("GET", "/me")

    def create_key(
        self, name: str, claims: Claims = (), *, admin: bool = False, expires_at: Time | None = None
    ) -> Json:
        """The result's `key` is the secret, which is never shown again."""
        body = _encode_key_fields({"name": name, "claims": claims, "admin": admin, "expires_at": expires_at})
        return self._transport.request_json("POST", "/keys", body)

    def list_keys(self) -> list[Json]:
        return list(self._transport.request_json("GET", "/keys")["keys"])

    def set_key(self, /, key_id: str, **fields: Any) -> Json:
        """Fields: `name`, `claims`, `admin`, `expires_at`."""
        return self._transport.request_json("PUT", f"/keys/{quote_path_segment(key_id)}", _encode_key_fields(fields))

    def revoke_key(self, key_id: str) -> None:
        self._transport.request_json("DELETE", f"/keys/{quote_path_segment(key_id)}")

    def create_token(self, ttl_seconds: int | None = None, claims: Claims | None = None) -> Json:
        """Create a short-lived credential, with this key's claims or narrower ones."""
        body = _encode_key_fields(drop_none({"ttl_seconds": ttl_seconds, "claims": claims}))
        return self._transport.request_json("POST", "/tokens", body)

    def groups(self) -> list[Json]:
        return list(self._transport.request_json("GET", "/metric/groups")["groups"])

    def group(self, group: str) -> Json:
        return self._transport.request_json("GET", f"/metric/groups/{quote_path_segment(group)}")

    def set_group(self, /, group: str, **fields: Any) -> Json:
        """Fields: `name`, `retention_days`, `max_points`."""
        return self._transport.request_json("PUT", f"/metric/groups/{quote_path_segment(group)}", fields)

    def reset_group(self, group: str) -> None:
        """Remove its settings, and keep its points."""
        self._transport.request_json("DELETE", f"/metric/groups/{quote_path_segment(group)}")

    def defaults(self) -> Json:
        return self._transport.request_json("GET", "/metric/defaults")

    def set_defaults(self, /, **fields: Any) -> Json:
        """Fields: `retention_days`, `max_points`."""
        return self._transport.request_json("PUT", "/metric/defaults", fields)

    def run_retention(self) -> int:
        """Run the daily sweep now, and return the number of points deleted."""
        return int(self._transport.request_json("POST", "/metric/retention/run")["deleted"])

    def preview_retention(self, groups: Select, retention_days: int, max_points: int | None = None) -> list[Json]:
        """Return each Group's `count` of points, and how many would be `deleted` by the next sweep. Changes nothing."""
        body = {"groups": parse_ranges(groups, "groups").to_json(), "retention_days": retention_days}
        response = self._transport.request_json("POST", "/metric/retention/preview", body | {"max_points": max_points})
        return list(response["groups"])

    def tag(self, address: str) -> Json:
        return self._transport.request_json("GET", f"/metric/tags/{quote_path_segment(address)}")

    def set_tag(self, /, address: str, **fields: Any) -> Json:
        """Fields: `name`, `unit`, `metric`, `labels`, `max_gap`, `interpolation`, `discrimination`."""
        return self._transport.request_json("PUT", f"/metric/tags/{quote_path_segment(address)}", fields)

    def set_tags(self, changes: Iterable[Mapping[str, Any]]) -> list[Json]:
        """Apply all or none of up to 10,000 changes, each an `address` with fields as in `set_tag`."""
        body = {"tags": [dict(change) for change in changes]}
        return list(self._transport.request_json("PUT", "/metric/tags", body)["tags"])

    def reset_tag(self, address: str) -> None:
        """Remove its settings, and keep its points."""
        self._transport.request_json("DELETE", f"/metric/tags/{quote_path_segment(address)}")

    def allocate(self, groups: Select, dtype: str, sources: Iterable[Source]) -> list[str]:
        """Return, for each source, the address that it already has, or else a free one in those Groups."""
        return list(self._request_allocation(groups, dtype, sources)["addresses"])

    def allocate_states(self, groups: Select, sources: Iterable[Mapping[str, Any]]) -> list[tuple[str, dict[str, int]]]:
        """As `allocate`, for sources with a list of `texts`. Return each address with the y that stands for each text.

        A text that the Tag cannot take is missing from the result.
        """
        response = self._request_allocation(groups, "cts_d16", sources)
        texts = response.get("texts") or [None] * len(response["addresses"])
        return [(address, codes or {}) for address, codes in zip(response["addresses"], texts, strict=True)]

    def _request_allocation(self, groups: Select, dtype: str, sources: Iterable[Source]) -> Json:
        if isinstance(sources, str | Mapping):
            raise BadRequestError(f"sources must be a list, such as [{sources!r}]")
        body = {"groups": parse_ranges(groups, "groups").to_json(), "dtype": dtype, "sources": list(sources)}
        return self._transport.request_json("POST", "/metric/tags/allocate", body)

    def discriminations(self) -> list[Json]:
        return list(self._transport.request_json("GET", "/metric/discriminations")["discriminations"])

    def discrimination(self, name: str) -> Json:
        return self._transport.request_json("GET", f"/metric/discriminations/{quote_path_segment(name)}")

    def set_discrimination(self, name: str, items: Mapping[int, str] | Mapping[str, str]) -> Json:
        body = {"items": {str(key): text for key, text in items.items()}}
        return self._transport.request_json("PUT", f"/metric/discriminations/{quote_path_segment(name)}", body)

    def delete_discrimination(self, name: str) -> None:
        self._transport.request_json("DELETE", f"/metric/discriminations/{quote_path_segment(name)}")

    def audit(
        self,
        groups: Select | None = None,
        start: Time | None = None,
        until: Time | None = None,
        *,
        op: str | None = None,
        code: str | None = None,
        key: str | None = None,
        limit: int | None = 1000,
    ) -> list[Json]:
        """Return the newest `limit` entries that match, or with None all of them. `op` is such as `pub:error`."""
        params = {
            "groups": None if groups is None else parse_ranges(groups, "groups").to_text(),
            "from": encode_time(start, "from"),
            "until": encode_time(until, "until"),
            "op": op,
            "code": code,
            "key": key,
        }
        return list(islice(self._transport.iterate_pages("/metric/audit", "entries", **params), limit))


def _encode_key_fields(fields: Json) -> Json:
    body = dict(fields)
    if "expires_at" in body:
        body["expires_at"] = encode_time(body["expires_at"], "expires_at")
    if body.get("claims") is not None:
        body["claims"] = [_encode_claim(claim) for claim in body["claims"]]
    return body


def _encode_claim(claim: Mapping[str, Any]) -> Json:
    if isinstance(claim.get("groups"), str):
        return {**claim, "groups": parse_ranges(claim["groups"], "claims.groups").to_json()}
    return dict(claim)

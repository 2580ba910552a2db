"""The REST calls for rules, alerts and channels. Their results are the server's JSON."""

from itertools import islice
from typing import Any

from metric_broker.client.selections import encode_time, parse_ranges
from metric_broker.client.transport import Json, Transport, quote_path_segment
from metric_broker.client.values import Time

_WIRE_NAMES = {"for_": "for", "start": "from"}


class RuleApi:
    _transport: Transport

    def list_rules(self) -> list[Json]:
        return list(self._transport.request_json("GET", "/metric/rules")["rules"])

    def get_rule(self, name: str) -> Json:
        return self._transport.request_json("GET", f"/metric/rules/{quote_path_segment(name)}")

    def set_rule(self, /, name: str, **fields: Any) -> Json:
        """Create a rule, or set the given fields of one; None clears a field.

        Fields are those of REST, with `for_` for `for` and `start` for `from`.
        """
        body = {_WIRE_NAMES.get(field, field): value for field, value in fields.items()}
        body |= {field: encode_time(body[field], field) for field in ("from", "muted_until") if field in body}
        if body.get("groups") is not None:
            body["groups"] = parse_ranges(body["groups"], "groups").to_json()
        return self._transport.request_json("PUT", f"/metric/rules/{quote_path_segment(name)}", body)

    def delete_rule(self, name: str) -> None:
        self._transport.request_json("DELETE", f"/metric/rules/{quote_path_segment(name)}")

    def list_alerts(self, rule: str | None = None) -> list[Json]:
        """Return the pending and firing alerts."""
        return list(self._transport.iterate_pages("/metric/alerts", "alerts", rule=rule))

    def list_alert_history(
        self, rule: str | None = None, start: Time | None = None, until: Time | None = None, *, limit: int | None = 1000
    ) -> list[Json]:
        """Return the newest `limit` transitions, or with None all of them."""
        params = {"rule": rule, "from": encode_time(start, "from"), "until": encode_time(until, "until")}
        return list(islice(self._transport.iterate_pages("/metric/alerts/history", "transitions", **params), limit))

    def list_channels(self) -> list[Json]:
        return list(self._transport.request_json("GET", "/metric/channels")["channels"])

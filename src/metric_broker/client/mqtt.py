"""The REST calls for MQTT mappings, topics and sessions. They return the server's JSON."""

from collections.abc import Iterable

from metric_broker.client.selections import Select, list_texts, parse_ranges
from metric_broker.client.transport import Json, Transport, drop_none, quote_path_segment


class MqttApi:
    _transport: Transport

    def put_mapping(
        self,
        name: str,
        topic: str,
        groups: Select,
        *,
        metric: str | None = None,
        fields: str | Iterable[str] | None = None,
        time_field: str | None = None,
        timezone: str | None = None,
    ) -> Json:
        """Record the messages on `topic`, in which `{name}` is a level that becomes a label. Replaces the mapping."""
        body = {
            "topic": topic,
            "groups": parse_ranges(groups, "groups").to_json(),
            "metric": metric,
            "fields": None if fields is None else list_texts(fields, "fields"),
            "time_field": time_field,
            "timezone": timezone,
        }
        return self._transport.request_json("PUT", _build_mapping_path(name), drop_none(body))

    def list_mappings(self) -> list[Json]:
        return list(self._transport.request_json("GET", "/metric/mqtt/mappings")["mappings"])

    def get_mapping(self, name: str) -> Json:
        return self._transport.request_json("GET", _build_mapping_path(name))

    def delete_mapping(self, name: str) -> None:
        self._transport.request_json("DELETE", _build_mapping_path(name))

    def list_topics(self, filter: str = "#", *, limit: int = 1000) -> Json:
        """Return `topics`, the first `limit` recent or retained ones with their last payloads, and their `total`."""
        return self._transport.request_json("GET", "/metric/mqtt/topics", filter=filter, limit=limit)

    def list_clients(self, search: str = "", *, limit: int = 1000) -> Json:
        """Return `clients`, the first `limit` sessions whose identifier contains `search`, and their `total`."""
        return self._transport.request_json("GET", "/metric/mqtt/clients", search=search, limit=limit)


def _build_mapping_path(name: str) -> str:
    return f"/metric/mqtt/mappings/{quote_path_segment(name)}"

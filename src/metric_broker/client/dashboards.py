"""The REST calls for dashboards. They take and return the server's JSON."""

from collections.abc import Mapping
from typing import Any

from metric_broker.client.transport import Json, Transport, quote_path_segment
from metric_broker.model.errors import BadRequestError

_RESPONSE_FIELDS = ("name", "etag", "can_edit", "groups", "hidden_tile_count")


class DashboardApi:
    _transport: Transport

    def list_dashboards(self) -> list[Json]:
        return list(self._transport.request_json("GET", "/metric/dashboards")["dashboards"])

    def get_dashboard(self, name: str) -> Json:
        return self._transport.request_json("GET", _build_path(name))

    def save_dashboard(self, name: str, dashboard: Mapping[str, Any], *, overwrite: bool = False) -> Json:
        """Create a dashboard, or store a changed result of `get_dashboard` or `save_dashboard`.

        Raises:
            ConflictError: without `overwrite`, the dashboard exists and `dashboard` is not based on its current state.
        """
        if not isinstance(dashboard, Mapping):
            raise BadRequestError(f"A dashboard must be an object with `tiles`; received {type(dashboard).__name__}")
        is_edit = "etag" in dashboard and dashboard.get("name") == name
        headers = {} if overwrite else {"If-Match": str(dashboard["etag"])} if is_edit else {"If-None-Match": "*"}
        body = {field: value for field, value in dashboard.items() if field not in _RESPONSE_FIELDS}
        return self._transport.request_json_with_headers("PUT", _build_path(name), body, headers, {})

    def delete_dashboard(self, name: str) -> None:
        self._transport.request_json("DELETE", _build_path(name))


def _build_path(name: str) -> str:
    return f"/metric/dashboards/{quote_path_segment(name)}"

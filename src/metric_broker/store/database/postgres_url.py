"""Turns the URL of `--database` into connection settings. No error here quotes the URL, which may hold a password."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from metric_broker.model.errors import BadRequestError
from metric_broker.store.database.schema import FORMAT_VERSION

Settings = dict[str, Any]

APPLICATION_NAME_PREFIX = "metric-broker"
"""Format 1 uses exactly this name."""
APPLICATION_NAME = f"{APPLICATION_NAME_PREFIX} format {FORMAT_VERSION}"
_DEFAULTS = {
    "target_session_attrs": "read-write",  # of several hosts, the primary
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
}
_HOST_SETTINGS = ("host", "hostaddr", "port")
_UNESCAPED_AT_SIGN = re.compile(r"\w+://[^/@]*[/@].*@")


def parse_url(url: str) -> Settings:
    if _UNESCAPED_AT_SIGN.match(url):
        # The driver would parse the end of such a password as the host, and name that in its errors.
        raise BadRequestError("In the URL of --database, write a password's / as %2F, and every other @ as %40")
    try:
        url_settings = conninfo_to_dict(url)
    except psycopg.Error, UnicodeError:
        raise BadRequestError("--database must be a URL such as postgresql://user@host1,host2/name") from None
    return {**_DEFAULTS, **url_settings, "application_name": APPLICATION_NAME, "client_encoding": "utf8"}


def split_hosts(settings: Settings) -> list[Settings]:
    """Return the settings for each host on its own. As in libpq, a single port applies to every host."""
    values = {name: settings[name].split(",") for name in _HOST_SETTINGS if name in settings}
    host_count = max(map(len, values.values()), default=1)
    return [
        {**settings, **{name: items[index % len(items)] for name, items in values.items()}}
        for index in range(host_count)
    ]


def join_hosts(hosts: list[Settings]) -> Settings:
    """Return settings that try `hosts` in order."""
    names = [name for name in _HOST_SETTINGS if name in hosts[0]]
    return {**hosts[0], **{name: ",".join(host[name] for host in hosts) for name in names}}

"""Notification channels. A channel's URL is a secret: it appears in no error, response or log."""

import asyncio
import logging
import ssl
from concurrent.futures import Executor
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, BrokerError, LimitError, NotFoundError, quote_value
from metric_broker.model.times import format_time
from metric_broker.rules.notifications import render_text
from metric_broker.rules.state import Health
from metric_broker.store.database.interface import Database
from metric_broker.store.metadata.documents import DocumentKind
from metric_broker.store.metadata.domain import Domain
from metric_broker.store.metadata.registry import Registry
from metric_broker.store.rule_tables import RuleTables, delete_channel_rows

SEND_TIMEOUT_SECONDS = 10

# These libraries log the URLs that they request.
for _name in ("apprise", "httpx", "httpcore", "urllib3"):
    logging.getLogger(_name).setLevel(logging.CRITICAL + 1)


class Channel(Struct, frozen=True):
    url: str

    def __repr__(self) -> str:
        return "Channel(...)"

    @property
    def is_webhook(self) -> bool:
        return self.url.lower().startswith(("http://", "https://"))


class ChannelState(Struct, omit_defaults=True):
    last_error: str | None = None
    last_success: int | None = None


class ChannelInfo(Struct):
    name: str
    health: Health
    last_error: str | None
    last_success: str | None
    pending: int


class DeliveryError(BrokerError):
    """A receiver did not accept a notification."""


CHANNELS = DocumentKind("channel", Channel)


def get_channel(domain: Domain, name: str) -> Channel:
    if (channel := domain.get_documents(CHANNELS).get(name)) is None:
        raise NotFoundError(f"The Domain {domain.name} has no channel {quote_value(name)}")
    return channel


def describe_channels(database: Database, domain: Domain) -> list[ChannelInfo]:
    tables, infos = RuleTables(database, domain.id), []
    bodies, pending_counts = tables.read_channel_states(), tables.count_notifications()
    for name in domain.get_documents(CHANNELS):
        state = msgspec.json.decode(bodies.get(name, "{}"), type=ChannelState)
        health: Health = "error" if state.last_error else "ok" if state.last_success else "unknown"
        last_success = format_time(state.last_success) if state.last_success else None
        infos.append(ChannelInfo(name, health, state.last_error, last_success, pending_counts.get(name, 0)))
    return infos


def add_channel(registry: Registry, domain_name: str, name: str, url: str) -> None:
    """Create a channel, or replace its URL and keep its queue."""
    if not (0 < len(name) <= limits.DOCUMENT_NAME_CHARACTERS and name.isprintable()):
        raise BadRequestError(
            f"NAME ({quote_value(name)}) must have 1 to {limits.DOCUMENT_NAME_CHARACTERS} printable characters"
        )
    if not _is_valid_url(channel := Channel(url)):
        raise BadRequestError(
            "The URL is neither an http or https URL with a host, nor a valid Apprise URL such as "
            "mailtos://user:password@example.com or ntfys://host/topic"
        )
    with registry.edit_domain(domain_name) as edit:
        if len(edit.domain.get_documents(CHANNELS).keys() - {name}) >= limits.CHANNELS:
            raise LimitError(f"The Domain has {limits.CHANNELS} channels, which is the max: remove one first")
        edit.put_document(CHANNELS, name, channel)
    registry.database.advance_change_stamp()


def remove_channel(registry: Registry, domain_name: str, name: str) -> None:
    """Delete a channel with its unsent notifications."""
    with registry.edit_domain(domain_name) as edit:
        get_channel(edit.domain, name)
        edit.delete_document(CHANNELS, name)
        delete_channel_rows(edit.transaction, edit.domain.id, name)
    registry.database.advance_change_stamp()


def _is_valid_url(channel: Channel) -> bool:
    if not channel.is_webhook:
        return len(_create_apprise(channel)) > 0
    try:
        return bool(urlsplit(channel.url).hostname) and urlsplit(channel.url).port != 0
    except ValueError:
        return False


async def send_notification(name: str, channel: Channel, body: str, executor: Executor | None = None) -> None:
    """Raise `DeliveryError` unless the receiver accepts `body`. Blocking work runs in `executor`."""
    loop = asyncio.get_running_loop()
    if not channel.is_webhook:
        return await loop.run_in_executor(executor, _send_with_apprise, channel, body)
    httpx, ssl_context = await loop.run_in_executor(executor, load_http_client)
    content = b'{"receiver":%b,%b' % (msgspec.json.encode(name), body[1:].encode())
    try:
        async with (
            asyncio.timeout(SEND_TIMEOUT_SECONDS),
            httpx.AsyncClient(verify=ssl_context, timeout=None) as client,
            # Streamed, so that the response's body is never read.
            client.stream(
                "POST", channel.url, content=content, headers={"Content-Type": "application/json"}
            ) as response,
        ):
            status = response.status_code
    except TimeoutError:
        raise DeliveryError(f"The receiver did not respond within {SEND_TIMEOUT_SECONDS} s") from None
    except Exception as error:  # its message may hold the URL
        raise DeliveryError(f"The request failed: {type(error).__name__}") from None
    if not 200 <= status < 300:
        raise DeliveryError(f"The receiver responded with HTTP status {status}")
    return None


@cache
def load_http_client() -> tuple[Any, ssl.SSLContext]:
    """Return httpx and a TLS context. Loading them takes a tenth of a second, so a server without channels does not."""
    import httpx

    return httpx, httpx.create_ssl_context()


def _create_apprise(channel: Channel) -> Any:
    import apprise

    # The logger of Apprise sets its own level on import.
    logging.getLogger("apprise").setLevel(logging.CRITICAL + 1)
    return apprise.Apprise(channel.url, asset=apprise.AppriseAsset(app_id="Metric Broker", async_mode=False))


def _send_with_apprise(channel: Channel, body: str) -> None:
    title, text, is_firing = render_text(body)
    notify_type = "failure" if is_firing else "success"
    result = _create_apprise(channel).notify(text, title, notify_type, body_format="text", timeout=SEND_TIMEOUT_SECONDS)
    if not result:
        raise DeliveryError("The service could not be reached, or did not accept the notification")

"""Adds, lists and removes forwards, beside a running server too. These calls block."""

import re
import secrets
from itertools import islice
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from metric_broker.forwarding.progress import get_lag_seconds
from metric_broker.model import limits
from metric_broker.model.addresses import Ranges, format_address
from metric_broker.model.errors import BadRequestError, ConflictError, LimitError, NotFoundError, quote_value
from metric_broker.store.forwarding import state
from metric_broker.store.forwarding.documents import FORWARDS, Forward, get_public_id
from metric_broker.store.forwarding.routes import ensure_identity
from metric_broker.store.metadata.registry import Registry, validate_domain_name

_NAME = re.compile(r"[\w.-]{1,63}")
_KEY = re.compile(r"[A-Za-z0-9_-]+")
_MAX_LISTED_ADDRESSES = 100


class HeldAddress(Struct):
    address: str
    reason: str


class ForwardInfo(Struct):
    name: str
    id: str
    """Its label in `/metrics`."""
    url: str
    remote_domain: str
    groups: list[str | list[str]]
    lag_seconds: float
    last_error: str | None
    held_count: int
    held: list[HeldAddress]
    """The first 100."""


def add_forward(
    registry: Registry, domain_name: str, name: str, url: str, key: str, remote_domain: str, groups: Ranges
) -> None:
    if not _NAME.fullmatch(name):
        raise BadRequestError(f"NAME must be 1 to 63 letters, digits, `_`, `.` and `-`; received {quote_value(name)}")
    if not _KEY.fullmatch(key):
        raise BadRequestError("The centre's key has characters that no key has: check METRIC_BROKER_FORWARD_KEY")
    validate_domain_name(remote_domain)
    forward = Forward(secrets.token_hex(16), _normalize_url(url), key, remote_domain, groups)
    with registry.edit_domain(domain_name) as edit:
        forwards = edit.domain.get_documents(FORWARDS)
        if old := forwards.get(name):
            if (old.url, old.remote_domain, old.groups) != (forward.url, remote_domain, groups):
                raise ConflictError(f'The forward "{name}" has another URL, remote Domain or Groups: remove it first')
            forward = replace(old, key=key)
        elif len(forwards) >= limits.FORWARDS:
            raise LimitError(f"The Domain has {limits.FORWARDS} forwards, which is the max")
        else:
            state.create_progress(edit.transaction, edit.domain.id, forward.id, registry.clock())
        ensure_identity(edit)
        edit.put_document(FORWARDS, name, forward)
    registry.database.advance_change_stamp()


def _normalize_url(url: str) -> str:
    """The URL is not quoted in the error, as it may hold a password."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[@?#\s]", url):
        raise BadRequestError("URL must be like https://centre.example.com:8750, with no user name, query or fragment")
    return url.rstrip("/")


def remove_forward(registry: Registry, domain_name: str, name: str) -> None:
    with registry.edit_domain(domain_name) as edit:
        if (forward := edit.domain.get_documents(FORWARDS).get(name)) is None:
            raise NotFoundError(f'The Domain "{domain_name}" has no forward {quote_value(name)}')
        edit.delete_document(FORWARDS, name)
        state.delete_progress(edit.transaction, edit.domain.id, forward.id)
    registry.database.advance_change_stamp()


def list_forwards(registry: Registry, domain_name: str) -> list[ForwardInfo]:
    """Return what the server last saved, which is at most a second old while it runs."""
    domain, infos = registry.load_domain(domain_name), []
    for name, forward in domain.get_documents(FORWARDS).items():
        progress, held = state.read_progress(registry.database, domain.id, forward.id)
        listed = [
            HeldAddress(format_address(address), held[address])
            for address in islice(sorted(held), _MAX_LISTED_ADDRESSES)
        ]
        status = round(get_lag_seconds(progress, registry.clock()), 3), progress.last_error, len(held), listed
        public_id, groups = get_public_id(forward.id), forward.groups.to_json()
        infos.append(ForwardInfo(name, public_id, forward.url, forward.remote_domain, groups, *status))
    return infos

"""The ownership rule that mappings, rules and dashboards share."""

import asyncio
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from metric_broker.broker.broker import Broker
from metric_broker.broker.owned_documents import OwnedCollection, OwnedDocument, resolve_principal
from metric_broker.model.claims import Claim
from metric_broker.model.errors import BadRequestError, ForbiddenError, LimitError, NotFoundError, UnauthorizedError
from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.metadata.documents import DocumentKind
from metric_broker.store.store import Store


class Note(OwnedDocument, frozen=True):
    text: str


NOTES = OwnedCollection(DocumentKind("note", Note), max_count=2)


class Harness:
    def __init__(self, broker):
        self.broker, self.credentials = broker, broker.credentials
        self.admin_secret = self.credentials.create_domain("plant")
        self.domain = broker.store.registry.get_domain("plant")

    async def create_key(self, *groups, flags="SW", admin=False):
        claims = [{"groups": groups, "flags": flags}] if groups else []
        secret = self.credentials.create_key("plant", name="key", admin=admin, claims=claims)[2]
        return await self.broker.authenticate("plant", secret)

    async def create_token(self, key, *groups):
        claims = [Claim.from_json({"groups": groups, "flags": "SW"})]
        return await self.broker.authenticate("plant", self.credentials.create_token(key, 60, claims)[0])

    async def save(self, principal, name="a", text="text"):
        return await NOTES.save(self.broker, principal, name, Note(text))

    def get_readable_groups(self, name="a"):
        principal = resolve_principal(self.domain, NOTES.get(self.domain, name).owner, time.time_ns())
        return principal.permissions.groups["S"].to_text()


def run_with_harness(test):
    async def run_test(directory):
        with closing(DataDirectory(directory).open_database()) as database:
            broker = Broker(Store(database, time.time_ns, 1 << 20))
            async with broker.run():
                await test(Harness(broker))

    return lambda tmp_path: asyncio.run(run_test(tmp_path))


@run_with_harness
async def test_only_the_creating_key_or_an_admin_may_change_a_document(harness):
    owner, other = await harness.create_key("0001", "0003"), await harness.create_key("0001", "0003")
    with pytest.raises(ForbiddenError):
        await harness.save(await harness.create_key("0001", flags="PS"))
    first = await harness.save(owner)
    for principal in (other, await harness.create_token(owner, "0001")):
        with pytest.raises(ForbiddenError):
            await harness.save(principal)
        with pytest.raises(ForbiddenError):
            await NOTES.update(harness.broker, principal, "a", lambda note: note)
        with pytest.raises(ForbiddenError):
            await NOTES.delete(harness.broker, principal, "a")
    admin = await harness.create_key(admin=True)
    muted = await NOTES.update(harness.broker, admin, "a", lambda note: replace(note, text="muted"))
    assert (muted.revision > first.revision, harness.get_readable_groups()) == (True, "0001,0003")
    await harness.save(admin)
    assert harness.get_readable_groups() == "0000-FFFF"
    await harness.save(owner)
    assert harness.get_readable_groups() == "0001,0003"
    await NOTES.delete(harness.broker, await harness.create_token(owner, "0001", "0003"), "a")
    with pytest.raises(NotFoundError):
        await NOTES.delete(harness.broker, owner, "a")


@run_with_harness
async def test_a_document_runs_with_its_saved_claims_less_what_its_key_lost(harness):
    key, admin = await harness.create_key(["0001", "0005"]), await harness.create_key(admin=True)
    await harness.save(await harness.create_token(key, ["0001", "0003"]))
    await harness.save(admin, "b")
    harness.credentials.update_key("plant", key.key_id, claims=[{"groups": [["0002", "0009"]], "flags": "SW"}])
    assert harness.get_readable_groups() == "0002-0003"
    for principal in (key, admin):
        harness.credentials.revoke_key("plant", principal.key_id)
    with pytest.raises(UnauthorizedError, match="revoked"):
        harness.get_readable_groups()
    assert harness.get_readable_groups("b") == "0000-FFFF"


@run_with_harness
async def test_names_and_the_count_are_limited(harness):
    key = await harness.create_key("0001")
    for name in ("", "x" * 201, "two\nlines"):
        with pytest.raises(BadRequestError):
            await harness.save(key, name)
    for name in ("a", "b", "a"):
        await harness.save(key, name)
    with pytest.raises(LimitError):
        await harness.save(key, "c")
    assert list(NOTES.list(harness.domain)) == ["a", "b"]

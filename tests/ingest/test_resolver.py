"""Allocation, the Tag table's life cycle and the migration of labels, on a real database with no server."""

import random
import time
from contextlib import closing

import numpy as np
import pytest
from msgspec import Struct

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.broker.settings import SettingsService
from metric_broker.ingest.resolver import UNRESOLVED, SourceResolver
from metric_broker.model.addresses import Ranges, make_address
from metric_broker.model.claims import ALL_CLAIMS, Permissions, Principal
from metric_broker.model.dtypes import parse_dtype
from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.metadata import domain as domain_module
from metric_broker.store.metadata.documents import DocumentKind, TagSettings
from metric_broker.store.metadata.domain import ReleaseWatcher
from metric_broker.store.metadata.migration import fill_labels
from metric_broker.store.metadata.registry import Registry
from metric_broker.store.store import Store

F64 = parse_dtype("cts_f64")
ADMIN = Principal("plant", 1, "admin", True, False, Permissions(ALL_CLAIMS))


@pytest.fixture
def store(tmp_path):
    with closing(DataDirectory(tmp_path).open_database()) as database:
        Credentials(Registry(database, time.time_ns)).create_domain("plant")
        yield Store(database, time.time_ns, 1 << 20)


def reopen_domain(store):
    return Registry(store.database, time.time_ns).get_domain("plant")


def resolve_sources(resolver, groups, sources, max_new_tags=None):
    tags = [TagSettings(source=source) for source in sources]
    return resolver.resolve(ADMIN, Ranges((groups,)), F64, tags, max_new_tags).tolist()


def test_allocation_and_deletion_agree_with_a_model(store):
    rng, resolver, model = random.Random(1), SourceResolver(store), {}
    for _ in range(40):
        first, last = sorted(rng.choices(range(3), k=2))
        addresses = [make_address(group, 0x4F00 + index) for group in range(first, last + 1) for index in range(256)]
        sources, expected = [str(rng.randrange(1000)) for _ in range(rng.choice([1, 5, 200]))], []
        for source in sources:
            matches = [address for address in addresses if model.get(address) == source]
            matches = matches or [address for address in addresses if address not in model]
            expected.append(matches[0] if matches else UNRESOLVED)
            model |= dict.fromkeys(matches[:1], source)
        assert resolve_sources(resolver, (first, last), sources) == expected
        for address in rng.sample(sorted(model), rng.choice([0, 1])):
            SettingsService(store, ADMIN).delete_tag(address)
            del model[address]
    assert len(model) > 700
    assert [tag.source for tag in reopen_domain(store).tags.get_many(np.array(list(model)))] == list(model.values())


def test_max_new_tags_does_not_limit_known_sources(store):
    resolver = SourceResolver(store)
    assert resolve_sources(resolver, (0, 0), "abca", 2) == [0x4F00, 0x4F01, UNRESOLVED, 0x4F00]
    assert resolve_sources(resolver, (0, 0), "cb", 0) == [UNRESOLVED, 0x4F01]


def test_one_more_source_examines_one_group_however_many_are_full(store, monkeypatch):
    resolver, tags = SourceResolver(store), store.registry.get_domain("plant").tags
    resolve_sources(resolver, (0, 99), map(str, range(40 * 256)))
    resolve_sources(resolver, (0, 99), ["first"])
    counts, find_rows = [], tags.find_rows
    monkeypatch.setattr(tags, "find_rows", lambda addresses: counts.append(len(addresses)) or find_rows(addresses))
    assert resolve_sources(resolver, (0, 99), ["second"]) == [make_address(40, 0x4F01)]
    assert 0 < sum(counts) <= 2 * 256


def test_only_a_lost_source_invalidates_a_cache_also_in_another_process(store):
    resolver, settings = SourceResolver(store), SettingsService(store, ADMIN)
    resolve_sources(resolver, (0, 0), "ab")
    other_registry = Registry(store.database, time.time_ns)
    domains = [store.registry.get_domain("plant"), other_registry.get_domain("plant")]
    assert [domain.get_tag(0x4F01).source for domain in domains] == ["b", "b"]
    watchers = list(map(ReleaseWatcher, domains))
    resolve_sources(resolver, (0, 0), "c")
    settings.update_tags({0x4F00: {"name": "renamed"}})
    Credentials(store.registry).reset_admin_key("plant")
    other_registry.refresh()
    assert [watcher.poll() for watcher in watchers] == [None, None]

    settings.delete_tag(0x4F01)
    assert resolve_sources(resolver, (0, 0), "d") == [0x4F01]
    other_registry.refresh()
    for watcher in watchers:
        assert watcher.poll()(np.arange(0x4F00, 0x4F03)).tolist() == [False, True, False]
        assert watcher.poll() is None


def test_repeated_changes_do_not_grow_the_tag_table(store, monkeypatch):
    monkeypatch.setattr(domain_module, "_MIN_RETIRED_ROWS_TO_RELOAD", 5)
    domain = store.registry.get_domain("plant")
    for number in range(30):
        SettingsService(store, ADMIN).update_tags({0x4F00: {"name": str(number)}})
        assert domain.get_tag(0x4F00).name == str(number)
    assert domain.tags.row_count < 10


class Note(Struct, frozen=True):
    text: str


def test_documents_of_another_layer_keep_their_identity_until_they_change(store):
    kinds, domain = [DocumentKind(name, Note) for name in ("note", "zebra")], store.registry.get_domain("plant")
    for kind in kinds:
        assert domain.get_documents(kind) == {}
        with store.registry.edit_domain("plant") as edit:
            edit.put_document(kind, "a", Note("1"))
            edit.put_document(kind, "b", Note("2"))
    before = [domain.get_documents(kind) for kind in kinds]
    with store.registry.edit_domain("plant") as edit:
        edit.delete_document(kinds[0], "b")
    assert domain.get_documents(kinds[0])["a"] is before[0]["a"]
    assert domain.get_documents(kinds[1]) is before[1]
    assert [list(reopen_domain(store).get_documents(kind)) for kind in kinds] == [["a"], ["a", "b"]]


def test_the_migration_labels_only_line_protocols_tags_and_keeps_sources_and_renames(store):
    source = r"boiler\ room,site=a\,b temp"
    labelled = {"source": source, "metric": "boiler room_temp", "labels": {"site": "a,b"}}
    old_and_new = {
        0x4F00: (TagSettings(source, source=source), TagSettings("boiler room,site=a,b temp", **labelled)),
        0x4000: (TagSettings("renamed", "K", source=source), TagSettings("renamed", "K", **labelled)),
        0x4B00: (TagSettings("m v", source="m v"), TagSettings("m v", source="m v", metric="m_v")),
        0x4E00: (TagSettings(source, source=source),) * 2,
        0x4F01: (TagSettings("a b c", source="a b c"),) * 2,
        0x4F02: (TagSettings("m v"),) * 2,
    }
    with store.registry.edit_domain("plant") as edit:
        edit.delete(0x4F03, TagSettings)
        for address, (old, _) in old_and_new.items():
            edit.put(address, old)
    with store.database.write() as transaction:
        fill_labels(transaction)
    assert reopen_domain(store).tags.get_many(np.array(list(old_and_new))) == [new for _, new in old_and_new.values()]

"""Copies an embedded broker's data, without any plaintext key and without the values of purged points."""

import logging
import os
import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.database.sqlite import SqliteDatabase
from metric_broker.store.forwarding.documents import FORWARDS

log = logging.getLogger(__name__)

_MQTT_CHECKPOINT_TIMEOUT_SECONDS = 30
_UNLIMITED_WINDOW_BYTES = 1 << 62
_PURGE_KIND = 1
"""`RecordKind.PURGE`, whose module would load the kernels for every backup."""


def create_backup(source: DataDirectory, destination: DataDirectory) -> None:
    """A server may be running on `source`, which is not written to."""
    # The copy gets its final name last, so that an incomplete backup never looks like a complete one.
    copy_path, scrubbed_path = (destination.database_path.with_suffix(suffix) for suffix in (".partial", ".scrubbed"))
    try:
        with closing(source.open_database(read_only=True)) as database:
            _wait_for_mqtt_checkpoints(database)
            _copy_database(database, copy_path)
        with closing(SqliteDatabase(copy_path, read_only=True)) as database:
            last_purges, forwarding_domains = _find_last_purges(database), _find_forwarding_domains(database)
        if last_purges or forwarding_domains:
            with closing(SqliteDatabase(copy_path)) as database:
                if last_purges:
                    _trim_journals(database, last_purges)
                if forwarding_domains:
                    _clear_forward_keys(database, forwarding_domains)
                _copy_database(database, scrubbed_path)  # the free pages still hold the values
            scrubbed_path.replace(copy_path)
        with copy_path.open("rb+") as file:
            os.fsync(file.fileno())
        copy_path.rename(destination.database_path)
    finally:
        copy_path.unlink(missing_ok=True)
        scrubbed_path.unlink(missing_ok=True)
    destination.sync()


def _copy_database(database: SqliteDatabase, path: Path) -> None:
    path.touch(mode=0o600)
    database.copy_to(path)


def _find_last_purges(database: SqliteDatabase) -> list[tuple[str, int, int]]:
    """Return each Domain with a purge in its journal, with the seq and position of the last one."""
    sql = "SELECT name, max(seq), max(position) FROM journal JOIN domains ON id = domain WHERE kind = ? GROUP BY name"
    return database.query(sql, _PURGE_KIND)


def _find_forwarding_domains(database: SqliteDatabase) -> list[str]:
    sql = "SELECT name FROM domains WHERE EXISTS (SELECT 1 FROM documents WHERE domain = id AND kind = ?)"
    return [name for (name,) in database.query(sql, FORWARDS.name)]


def _clear_forward_keys(database: SqliteDatabase, domain_names: list[str]) -> None:
    """The forwards keep their progress, and go on from there once `forward add` has given them a key."""
    from metric_broker.store.metadata.registry import Registry

    registry = Registry(database, time.time_ns, is_lazy=True)
    for domain_name in domain_names:
        with registry.edit_domain(domain_name) as edit:
            for name, forward in edit.domain.get_documents(FORWARDS).items():
                edit.put_document(FORWARDS, name, replace(forward, key=""))


def _wait_for_mqtt_checkpoints(database: SqliteDatabase) -> None:
    """A journal cannot be trimmed past its MQTT checkpoint, which a running server advances every few seconds."""
    sql = "SELECT 1 FROM mqtt_checkpoints JOIN domains ON id = domain WHERE name = ? AND position < ?"
    deadline = time.monotonic() + _MQTT_CHECKPOINT_TIMEOUT_SECONDS
    for domain_name, _, position in _find_last_purges(database) if database.format_version > 1 else ():
        while database.query(sql, domain_name, position):
            if time.monotonic() > deadline:
                log.warning(
                    "Domain %s: the backup may hold the values of its last purge, because the server stopped before "
                    "its next MQTT checkpoint. Start the server, and make another backup",
                    domain_name,
                )
                break
            time.sleep(0.1)


def _trim_journals(database: SqliteDatabase, last_purges: list[tuple[str, int, int]]) -> None:
    """Execute pending purges, and delete the journal records before them, which may hold the purged values."""
    from metric_broker.store.domain_store import DomainStore
    from metric_broker.store.journal.journal import JournalPosition
    from metric_broker.store.metadata.registry import Registry

    registry = Registry(database, time.time_ns)
    for domain_name, seq, position in last_purges:
        domain_store = DomainStore(database, registry.get_domain(domain_name), time.time_ns, _UNLIMITED_WINDOW_BYTES)
        domain_store.seal_all()
        domain_store.journal.trim_until(JournalPosition(seq, position))

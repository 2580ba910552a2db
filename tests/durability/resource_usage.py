"""A running server's health and resource usage, as an operator would see them."""

import sqlite3
from contextlib import closing
from typing import NamedTuple

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from metric_broker.model.limits import MIB


def is_healthy(server):
    status = httpx.get(f"{server.url}/health", timeout=60).status_code
    assert status in (200, 503)
    return status == 200


def read_metrics(server):
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics", timeout=60).text)
    return {
        sample.name.removeprefix("metric_broker_"): sample.value for family in families for sample in family.samples
    }


def _read_journal_bytes(server):
    with closing(sqlite3.connect(f"file:{server.data / 'broker.db'}?mode=ro", uri=True)) as connection:
        return connection.execute("SELECT total(length(data)) FROM journal").fetchone()[0]


class ResourceUsage(NamedTuple):
    memory_mib: float
    wal_mib: float
    open_files: int
    thread_count: int
    journal_mib: float
    database_mib: float
    """The size of the database file, which includes the journal."""

    @classmethod
    def measure(cls, server):
        metrics, wal = read_metrics(server), server.data / "broker.db-wal"
        return cls(
            metrics["process_resident_memory_bytes"] / MIB,
            wal.stat().st_size / MIB,
            int(metrics["process_open_fds"]),
            psutil.Process(server.process.pid).num_threads(),
            _read_journal_bytes(server) / MIB,
            (server.data / "broker.db").stat().st_size / MIB,
        )

    @classmethod
    def find_max(cls, samples):
        return cls(*map(max, zip(*samples, strict=True)))

    def __str__(self):
        return (
            f"memory {self.memory_mib:.0f} MiB, {self.open_files} open files, {self.thread_count} threads, "
            f"WAL {self.wal_mib:.1f} MiB, journal {self.journal_mib:.1f} MiB, database {self.database_mib:.1f} MiB"
        )

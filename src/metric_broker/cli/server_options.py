"""The options of the commands that open a broker's data themselves."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from metric_broker.model.claims import SANDBOX_DOMAIN
from metric_broker.model.errors import BrokerError, ConflictError

if TYPE_CHECKING:
    from metric_broker.store.database.postgres import PostgresDatabase
    from metric_broker.store.metadata.registry import Registry


def build_server_option(name: str, text: str, **options: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"METRIC_BROKER_{name.upper().replace('-', '_')}", help=text, **options)


DEFAULT_DATA = Path("data")
DEFAULT_REPLAY_MB = 64

Data = Annotated[Path, build_server_option("data", "The data directory.")]
ReplayMb = Annotated[
    int, build_server_option("replay-mb", "How many MiB of each Domain's journal clients can resume from.", min=0)
]
DatabaseUrl = Annotated[
    str | None,
    build_server_option(
        "database", "A PostgreSQL URL, for a broker whose nodes share it in place of the data directory."
    ),
]


def open_postgres(url: str) -> PostgresDatabase:
    try:
        from metric_broker.store.database.postgres import PostgresDatabase
    except ImportError:
        raise BrokerError(
            "--database needs the PostgreSQL driver: install this package with its `postgres` extra"
        ) from None
    return PostgresDatabase(url)


@contextmanager
def open_registry(data: Path, url: str | None) -> Iterator[Registry]:
    """Open the Domains of a broker, which may be running."""
    from metric_broker.store.database.data_directory import DataDirectory
    from metric_broker.store.metadata.registry import Registry

    with closing(open_postgres(url) if url else DataDirectory(data).require_existing().open_database()) as database:
        yield Registry(database, time.time_ns)


def reject_reserved_domain(name: str) -> None:
    if name == SANDBOX_DOMAIN:
        raise ConflictError(f'The Domain "{name}" is reserved for the Playground\'s sandboxes')

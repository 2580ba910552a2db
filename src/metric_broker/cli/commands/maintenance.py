"""The commands that work on a broker's data: `domain`, `backup`, `verify`, `compact` and `migrate`."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from metric_broker.cli.output import print_diagnostic
from metric_broker.cli.server_options import (
    DEFAULT_DATA,
    DEFAULT_REPLAY_MB,
    Data,
    DatabaseUrl,
    ReplayMb,
    build_server_option,
    open_postgres,
    reject_reserved_domain,
)
from metric_broker.model.errors import ConflictError, CorruptionError
from metric_broker.model.limits import MIB

if TYPE_CHECKING:
    from metric_broker.broker.auth.credentials import Credentials

commands = typer.Typer()
domains = typer.Typer(no_args_is_help=True, help="Create a Domain, or replace its admin key. A server may be running.")
commands.add_typer(domains, name="domain", rich_help_panel="Server")


@contextmanager
def _open_credentials(data: Path, url: str | None) -> Iterator[Credentials]:
    from metric_broker.broker.auth.credentials import Credentials
    from metric_broker.store.database.data_directory import DataDirectory
    from metric_broker.store.metadata.registry import Registry

    with closing(open_postgres(url) if url else DataDirectory(data).create().open_database()) as database:
        yield Credentials(Registry(database, time.time_ns))


@domains.command(epilog="Example: metric-broker domain create plant-b > plant-b.key")
def create(name: str, data: Data = DEFAULT_DATA, database: DatabaseUrl = None) -> None:
    """Create a Domain, and print its admin key."""
    reject_reserved_domain(name)
    with _open_credentials(data, database) as credentials:
        print(credentials.create_domain(name))


@domains.command(epilog="Example: metric-broker domain reset-key default")
def reset_key(name: str, data: Data = DEFAULT_DATA, database: DatabaseUrl = None) -> None:
    """Print a new admin key, and revoke the Domain's other admin keys."""
    from metric_broker.store.database.data_directory import DataDirectory

    reject_reserved_domain(name)
    directory = DataDirectory(data) if database else DataDirectory(data).require_existing()
    with _open_credentials(data, database) as credentials:
        was_saved = directory.admin_key_path.exists() and credentials.is_domain_key(
            name, directory.admin_key_path.read_text().strip()
        )
        print(key := credentials.reset_admin_key(name))
    if was_saved:
        directory.save_admin_key(key)


@commands.command(rich_help_panel="Server", epilog="Example: metric-broker backup /mnt/backups/monday")
def backup(
    destination: Annotated[Path, typer.Argument(help="A new or empty directory.")], data: Data = DEFAULT_DATA
) -> None:
    """Make a consistent copy, which `serve --data DESTINATION` opens. It has no admin.key. A server may be running."""
    from metric_broker.store.backup import create_backup
    from metric_broker.store.database.data_directory import DataDirectory

    source = DataDirectory(data).require_existing()
    if destination.exists() and any(destination.iterdir()):
        raise ConflictError(f"{destination} is not empty: name a new directory")
    create_backup(source, copy := DataDirectory(destination).create())
    print_diagnostic(f"Copied {copy.database_path.stat().st_size:,} bytes to {destination}")


@commands.command(rich_help_panel="Server", epilog="Example: metric-broker verify --data /mnt/backups/monday")
def verify(
    data: Data = DEFAULT_DATA,
    database: DatabaseUrl = None,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="First let queries succeed without the corrupt points.")
    ] = False,
) -> None:
    """Check every checksum, and report any corruption. A server may be running."""
    from metric_broker.store.database.data_directory import DataDirectory
    from metric_broker.store.database.sqlite import SqliteDatabase
    from metric_broker.store.integrity.verification import accept_losses, find_corruption

    directory, count = DataDirectory(data), 0
    with closing(
        open_postgres(database) if database else directory.require_existing().open_database(read_only=not accept_loss)
    ) as opened:
        if accept_loss:
            print_diagnostic(f"Losses accepted: {accept_losses(opened)}")
        if isinstance(opened, SqliteDatabase):
            messages = chain(opened.find_corruption(), find_corruption(opened, opened.format_version))
        else:
            messages = chain(find_corruption(opened))
        for message in messages:
            print(message)
            count += 1
    if count:
        raise CorruptionError(f"Found {count} corruption error{'s' if count > 1 else ''}")
    print("No corruption found")


@commands.command(rich_help_panel="Server", epilog="Example: metric-broker compact --replay-mb 0")
def compact(data: Data = DEFAULT_DATA, replay_mb: ReplayMb = DEFAULT_REPLAY_MB) -> None:
    """Minimize the size of the data directory. The server must be stopped."""
    from metric_broker.store.database.data_directory import DataDirectory

    directory = DataDirectory(data).require_existing()
    with directory.lock(), closing(directory.open_database()) as database:
        from metric_broker.store.store import Store

        directory.ballast_path.unlink(missing_ok=True)
        for domain_store in Store(database, time.time_ns, replay_mb * MIB).domain_stores.values():
            domain_store.compact()
        database.shrink()
    print_diagnostic(f"{directory.database_path} now takes {directory.database_path.stat().st_size:,} bytes")


@commands.command(rich_help_panel="Server", epilog="Example: metric-broker migrate --database postgresql://db/broker")
def migrate(
    database: Annotated[str, build_server_option("database", "An empty PostgreSQL database.")],
    data: Data = DEFAULT_DATA,
) -> None:
    """Copy Domains, keys and history to PostgreSQL, and check the copy. The server must be stopped."""
    from metric_broker.store.database import transfer
    from metric_broker.store.database.data_directory import DataDirectory

    directory = DataDirectory(data).require_existing()
    with directory.lock(), closing(directory.open_database()) as source, closing(open_postgres(database)) as target:
        counts = transfer.transfer_database(source, target)
    print_diagnostic(
        f"Copied and checked {sum(counts.values()):,} rows of {counts['domains']} Domains. {data} is left as it was."
    )

"""`verify` writes nothing, so it also works on a read-only backup."""

import gzip
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from metric_broker.cli.main import app
from tests.store.modeled_store import ModeledStore
from tests.support.requirements import require


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def describe_files(directory):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.iterdir()}


@pytest.fixture(params=["format 1", "format 2"])
def backup(request, sqlite_database, tmp_path):
    directory = tmp_path / "backup"
    if request.param == "format 1":
        directory.mkdir()
        released = Path(__file__).with_name("format1") / "broker.db.gz"
        (tmp_path / "released.db").write_bytes(gzip.decompress(released.read_bytes()))
        with closing(sqlite3.connect(tmp_path / "released.db")) as connection:
            connection.execute("VACUUM INTO ?", [str(directory / "broker.db")])  # as that release's `backup` does
    else:
        modeled = ModeledStore(sqlite_database)
        modeled.publish([0x14B00, 0x14B01], [1, 2], [3, 4])
        modeled.seal()
        run_command("backup", directory, "--data", tmp_path)
    return directory


def test_verify_changes_no_file_of_a_backup(backup):
    before = describe_files(backup)
    assert "No corruption found" in run_command("verify", "--data", backup)
    assert describe_files(backup) == before


def test_verify_reads_a_backup_on_a_read_only_file_system(backup):
    mount = subprocess.run(["mount", "--bind", "-o", "ro", backup, backup], capture_output=True)
    require(mount.returncode == 0, "permission to make a bind mount")
    try:
        with pytest.raises(OSError, match="Read-only"):
            (backup / "probe").touch()
        assert "No corruption found" in run_command("verify", "--data", backup)
    finally:
        subprocess.run(["umount", "--lazy", backup], check=True)

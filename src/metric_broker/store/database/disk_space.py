"""Reserves enough free disk space for seals and purges to keep working."""

import logging
import os
import shutil
from contextlib import suppress

from metric_broker.model.limits import MIB
from metric_broker.store.database.data_directory import DataDirectory

log = logging.getLogger(__name__)


class DiskSpaceMonitor:
    """Pubs are rejected below `reserve_bytes`. If another program uses the reserve too, the ballast file is deleted."""

    def __init__(self, directory: DataDirectory) -> None:
        self._directory = directory
        total_bytes = shutil.disk_usage(directory.path).total
        # A seal can need as much space again as the journal takes. On a tiny disk that is half of the capacity.
        self.reserve_bytes = min(max(total_bytes // 100, 64 * MIB), 512 * MIB, total_bytes // 2)
        self._ballast_bytes = min(32 * MIB, total_bytes // 8)
        self._was_below_reserve = False

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self._directory.path).free

    def get_shortage_message(self) -> str | None:
        free_bytes = self.get_free_bytes()
        if free_bytes >= self.reserve_bytes:
            return None
        return f"The disk has {free_bytes // MIB} MiB free, under the reserve of {self.reserve_bytes // MIB} MiB"

    def log_shortage_changes(self) -> None:
        shortage = self.get_shortage_message()
        if shortage and not self._was_below_reserve:
            log.error("%s: pubs are rejected until space is freed", shortage)
        elif self._was_below_reserve and not shortage:
            log.info("Free disk space is above the reserve again")
        self._was_below_reserve = bool(shortage)

    def maintain_ballast(self) -> None:
        free_bytes = self.get_free_bytes()
        if free_bytes < self.reserve_bytes // 2 and self._directory.ballast_path.exists():
            log.warning("The disk is nearly full: deleting the ballast file, to free space for maintenance")
            self.release_ballast()
        elif free_bytes > self.reserve_bytes + 2 * self._ballast_bytes and not self._has_complete_ballast():
            with suppress(OSError):  # the next call retries
                self._allocate_ballast()

    def _has_complete_ballast(self) -> bool:
        """A crash or an error during allocation leaves a shorter file."""
        path = self._directory.ballast_path
        return path.exists() and path.stat().st_size >= self._ballast_bytes

    def _allocate_ballast(self) -> None:
        self._directory.ballast_path.touch(mode=0o600)
        with self._directory.ballast_path.open("wb") as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, self._ballast_bytes)
            else:
                file.write(os.urandom(self._ballast_bytes))

    def release_ballast(self) -> None:
        self._directory.ballast_path.unlink(missing_ok=True)

"""Makes glibc's allocator keep the buffers that every batch and every query needs again at once."""

import ctypes
import platform

from metric_broker.model.limits import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def configure_allocator(retained_bytes: int = 32 * MIB) -> None:
    """By default it returns them to the operating system, and faulting them in again costs a fifth of JSON ingest.

    One arena for all threads, as each arena would keep memory of its own.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((_M_TRIM_THRESHOLD, retained_bytes), (_M_MMAP_THRESHOLD, 16 * MIB), (_M_ARENA_MAX, 1)):
            mallopt(option, value)

"""How much memory this process may use."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

from handrail.system.cgroups import cgroup_folders

SHARE_FOR_WEIGHTS = 0.9  # a model also needs room to run


def memory_limit_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of a cgroup that holds this process."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in cgroup_folders("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):  # version 2, version 1
            with suppress(OSError, ValueError):  # no limit is written as "max"
                limits.append(int((folder / name).read_text()))
    return min(limits)


def resident_bytes() -> int:
    """What this process holds already, or 0 where the system does not say."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


def trim_heap() -> None:
    """Packing weights leaves holes in glibc's heap that can be more than half as large as they are."""
    if hasattr(process := ctypes.CDLL(None), "malloc_trim"):
        process.malloc_trim(0)

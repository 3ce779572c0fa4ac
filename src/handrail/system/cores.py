"""How many threads this process can keep busy."""

import os
from contextlib import suppress
from pathlib import Path

from handrail.system.cgroups import cgroup_folders

# For a process that runs the engine. An idle OpenMP thread spins 300,000 times by default, and beside one
# busy process it then takes the core from the thread that it waits for, at every kernel.
ENGINE_VARIABLES = {"GOMP_SPINCOUNT": "300"}

_QUOTA_FILES = [("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")]  # version 2, version 1


def usable_cores(root: Path = Path("/")) -> int:
    """The CPUs that it may run on, or the lowest quota of a cgroup that holds it.

    A quota is rounded down: threads that overspend it are all stopped until the next period.
    """
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in cgroup_folders("cpu", root):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # no quota is written as "max", or as -1
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    counts.append(max(quota // period, 1))
    return min(counts)


def physical_cores() -> int:
    """As `usable_cores`, but at most one thread for each core of the machine."""
    files = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    usable = usable_cores()
    return min(len({file.read_text() for file in files}) or usable, usable)

"""How much memory this process may use."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

SHARE_FOR_WEIGHTS = 0.9  # a model also needs room to run


def memory_limit_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of a cgroup that holds this process."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            # A container sees its own group at the top, under whatever name the host gives it.
            for level in (path := PurePosixPath(group.lstrip("/")), *path.parents):
                with suppress(OSError, ValueError):  # no limit is written as "max"
                    limits.append(int((root / "sys/fs/cgroup" / controllers / level / name).read_text()))
    return min(limits)


def resident_bytes() -> int:
    """What this process holds already, or 0 where the system does not say."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0

"""Where the limits of this process's control groups are written, in version 1 and version 2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Those of its own group and of every group above it. Some of them may not exist."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            # A container sees its own group at the top, under whatever name the host gives it.
            for level in (path := PurePosixPath(group.lstrip("/")), *path.parents):
                yield root / "sys/fs/cgroup" / controllers / level

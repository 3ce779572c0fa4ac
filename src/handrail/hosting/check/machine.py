"""What the code would run on. Nothing here imports torch."""

import ctypes.util
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

_SHARE_FOR_WEIGHTS = 0.9  # a model also needs room to run


@dataclass(frozen=True, slots=True)
class Machine:
    memory_bytes: int
    has_cuda: bool = False
    has_ffmpeg: bool = True
    variables: Mapping[str, str] = field(default_factory=dict)

    def holds(self, weight_bytes: float) -> bool:
        return weight_bytes <= self.memory_bytes * _SHARE_FOR_WEIGHTS


@dataclass(frozen=True, slots=True)
class Conditions:
    """The machine, and the flags that the model would be served with."""

    machine: Machine
    aliases: Mapping[str, str] = field(default_factory=dict)  # Hub id -> folder
    compat: bool = False


def this_machine() -> Machine:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    has_gpu = any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so").exists()
    has_ffmpeg = bool(ctypes.util.find_library("avcodec"))
    return Machine(memory_limit_bytes(), has_gpu and not is_hidden, has_ffmpeg, dict(os.environ))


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

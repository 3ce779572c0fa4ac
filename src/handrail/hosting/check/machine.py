"""What the code would run on. Nothing here imports torch."""

import ctypes.util
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from handrail.core.memory import SHARE_FOR_WEIGHTS, memory_limit_bytes


@dataclass(frozen=True, slots=True)
class Machine:
    memory_bytes: int
    has_cuda: bool = False
    has_ffmpeg: bool = True
    variables: Mapping[str, str] = field(default_factory=dict)

    def holds(self, weight_bytes: float) -> bool:
        return weight_bytes <= self.memory_bytes * SHARE_FOR_WEIGHTS


@dataclass(frozen=True, slots=True)
class Conditions:
    """The machine, and the flags that the model would be served with."""

    machine: Machine
    aliases: Mapping[str, str] = field(default_factory=dict)  # Hub id -> folder
    compat: bool = False
    accelerate: bool = False
    overlap: bool = False


def this_machine() -> Machine:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    has_gpu = any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so").exists()
    has_ffmpeg = bool(ctypes.util.find_library("avcodec"))
    return Machine(memory_limit_bytes(), has_gpu and not is_hidden, has_ffmpeg, dict(os.environ))

"""What the code would run on. Nothing here imports torch."""

import ctypes.util
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from handrail.core.specs import Weights
from handrail.system.memory import SHARE_FOR_WEIGHTS, memory_limit_bytes


@dataclass(frozen=True, slots=True)
class Machine:
    memory_bytes: int
    has_cuda: bool = False
    has_ffmpeg: bool = True
    variables: Mapping[str, str] = field(default_factory=dict)
    has_x86_kernels: bool = True  # they hold any float checkpoint in 16 bits

    @property
    def room_bytes(self) -> float:
        return self.memory_bytes * SHARE_FOR_WEIGHTS

    def holds(self, weight_bytes: float) -> bool:
        return weight_bytes <= self.room_bytes


@dataclass(frozen=True, slots=True)
class Conditions:
    """The machine, and the flags that the model would be served with."""

    machine: Machine
    aliases: Mapping[str, str] = field(default_factory=dict)  # Hub id -> folder
    compat: bool = False
    accelerate: bool = False
    overlap: bool = False
    weights: Weights = Weights.AUTO


def this_machine() -> Machine:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    has_gpu = any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so").exists()
    has_ffmpeg = bool(ctypes.util.find_library("avcodec"))
    has_kernels = platform.machine() == "x86_64" and any(
        Path(__file__).parents[1].glob("engine/ops/_kernels*.so")
    )
    return Machine(memory_limit_bytes(), has_gpu and not is_hidden, has_ffmpeg, dict(os.environ), has_kernels)

"""Settles where each instance group runs."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from handrail.core.errors import HandrailError
from handrail.schemas.model_config import Config

logger = logging.getLogger("handrail")

# The driver applies CUDA_VISIBLE_DEVICES itself, with its UUIDs and MIG names. It is asked in another
# process, as it reads that variable only once and would stay in the front's memory.
_COUNT_GPUS = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""
_PROBE_TIMEOUT_S = 60

Place = Callable[[Config], Config]  # `Devices.place`, of the devices that the config's model may use


@dataclass(frozen=True)
class Devices:
    variables: Mapping[str, str] = field(default_factory=dict)  # the workers', over the server's own
    falls_back: bool = False  # with no GPU, groups that ask for one run on the CPU

    @cached_property
    def gpu_count(self) -> int:
        command, variables = [sys.executable, "-I", "-S", "-c", _COUNT_GPUS], {**os.environ, **self.variables}
        try:
            return int(
                subprocess.check_output(
                    command, env=variables, stderr=subprocess.DEVNULL, timeout=_PROBE_TIMEOUT_S
                )
            )
        except (OSError, ValueError, subprocess.SubprocessError):
            return 0

    def place(self, config: Config) -> Config:
        """Afterwards no group is KIND_AUTO, and each of KIND_GPU lists its GPUs."""
        return config | {"instance_group": [self._place(group) for group in config["instance_group"]]}

    def _place(self, group: Config) -> Config:
        kind, listed, subject = group["kind"], group["gpus"], f"the instance_group '{group['name']}'"
        if kind in ("KIND_CPU", "KIND_MODEL"):
            if listed:
                raise HandrailError(f"{subject} is {kind}, so it cannot list gpus")
            return group
        visible = range(self.gpu_count)
        missing = [gpu for gpu in listed if gpu not in visible]
        if visible and not missing:
            return group | {"kind": "KIND_GPU", "gpus": listed or list(visible)}
        if kind == "KIND_GPU":
            if visible:
                raise HandrailError(f"{subject} lists GPU {missing[0]}, and the last one is {visible[-1]}")
            if not self.falls_back:
                raise HandrailError(f"{subject} is KIND_GPU, and no GPU is visible; --compat uses the CPU")
            logger.warning("No GPU is visible, so --compat runs %s on the CPU.", subject)
        return group | {"kind": "KIND_CPU", "gpus": []}

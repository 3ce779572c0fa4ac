"""Which device stands in for CUDA, and the spellings that mean CUDA."""

import re
from typing import Any

from handrail.patches.compat.fixes import FixLog

_CUDA = re.compile(r"cuda(:\d+)?")


class DeviceMapper:
    def __init__(self, fixes: FixLog) -> None:
        self.stand_in: str | None = None  # None: there is CUDA, or torch has not been imported
        self._fixes = fixes
        self._device_type: Any = None

    def find_stand_in(self, torch: Any) -> str | None:
        # is_available() would start the driver, which then ignores a later CUDA_VISIBLE_DEVICES.
        if not torch.cuda.device_count():
            mps = getattr(torch.backends, "mps", None)
            self._device_type = torch.device
            self.stand_in = "mps" if mps and mps.is_available() else "cpu"
        return self.stand_in

    def is_missing(self, device: Any) -> bool:
        """Takes any value, and is on the path of every `Tensor.to`."""
        kind = type(device)
        if kind is self._device_type:
            return bool(device.type == "cuda")
        if kind is int:
            return bool(self.stand_in and device >= 0)  # a pipeline takes -1 for the CPU
        return bool(self.stand_in and isinstance(device, str) and _CUDA.fullmatch(device))

    def place(self, device: Any) -> Any:
        """The stand-in for a CUDA device. Anything else comes back as it is."""
        if not self.is_missing(device):
            return device
        self.note()
        return self._device_type(self.stand_in) if type(device) is self._device_type else self.stand_in

    def note(self) -> None:
        self._fixes.note(f"there is no CUDA, so the device is '{self.stand_in}'")

"""Stands in for the calls of `torch.cuda` that fail without a GPU.

`is_available` and `device_count` keep telling the truth, so code that asks still takes its own CPU path.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

from handrail.patches.aliases import Function
from handrail.patches.compat.devices import DeviceMapper
from handrail.system.memory import memory_limit_bytes, resident_bytes

_WITHOUT_EFFECT = (
    "init",
    "ipc_collect",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_device",
    "set_per_process_memory_fraction",
    "set_stream",
)
_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


def patch_cuda_module(torch: Any, devices: DeviceMapper) -> None:
    synchronize = torch.mps.synchronize if devices.stand_in == "mps" else lambda: None
    event, stream = _event_class(synchronize, devices), _stream_class(synchronize, devices)
    answers: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(_WITHOUT_EFFECT, lambda: None),
        "synchronize": synchronize,
        "current_device": lambda: 0,
        "current_stream": stream,
        "default_stream": stream,
        "stream": nullcontext,
        "get_device_name": lambda: devices.stand_in,
        "get_device_capability": lambda: (0, 0),  # below whatever a fast path asks for
        "get_device_properties": lambda: SimpleNamespace(
            name=devices.stand_in, major=0, minor=0, total_memory=memory_limit_bytes()
        ),
        "mem_get_info": lambda: (max(memory_limit_bytes() - resident_bytes(), 0), memory_limit_bytes()),
        "memory_summary": lambda: "There is no CUDA device.",
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _answering(name, answer, devices))
    torch.cuda.Event, torch.cuda.Stream = event, stream
    torch.cuda.device = _device_class(devices)
    _patch_tensor_types(torch, devices)


def _answering(name: str, answer: Callable[[], Any], devices: DeviceMapper) -> Function:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        devices.note()
        return answer()

    stand_in.__name__ = stand_in.__qualname__ = name
    return stand_in


def _event_class(synchronize: Callable[[], None], devices: DeviceMapper) -> type:
    class Event:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            devices.note()
            self._time_s = time.perf_counter()

        def record(self, stream: Any = None) -> None:
            synchronize()
            self._time_s = time.perf_counter()

        def elapsed_time(self, end_event: "Event") -> float:
            return (end_event._time_s - self._time_s) * 1000

        def query(self) -> bool:
            return True

        def wait(self, stream: Any = None) -> None:
            """Recording has already waited."""

        synchronize = wait

    return Event


def _stream_class(synchronize: Callable[[], None], devices: DeviceMapper) -> type:
    class Stream(nullcontext[None]):
        """All work is in one queue, so no stream has another to wait for."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__()
            devices.note()

        def synchronize(self, other: Any = None) -> None:
            synchronize()

        wait_event = wait_stream = synchronize

    return Stream


def _device_class(devices: DeviceMapper) -> type:
    class DeviceScope(nullcontext[None]):
        def __init__(self, device: Any) -> None:
            super().__init__()
            devices.place(device)

    return DeviceScope


def _patch_tensor_types(torch: Any, devices: DeviceMapper) -> None:
    """`torch.cuda.FloatTensor` and its kin are looked up late, so that their use can be logged."""
    members = vars(torch.cuda)
    names = {f"{kind}Tensor" for kind in _TENSOR_TYPES}
    earlier = members.get("__getattr__")

    def look_up(name: str) -> Any:
        if name in names:
            devices.note()
            return getattr(torch, name)
        if earlier:
            return earlier(name)
        raise AttributeError(f"module 'torch.cuda' has no attribute '{name}'")

    for name in names:
        members.pop(name, None)
    members["__getattr__"] = look_up

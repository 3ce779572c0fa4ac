"""Makes torch's calls take "cuda" where there is none.

Only the calls that name a device are wrapped. A function mode would catch them all, but holds on one thread
only and slows every operation. `torch.device` stays as it is, because pickles and type checks need the real
class; its objects are translated where they are used.
"""

import functools
import importlib
from contextlib import suppress
from typing import Any

from handrail.patches.aliases import Function
from handrail.patches.compat.devices import DeviceMapper

_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye full full_like
    hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand rand_like randint
    randint_like randn randn_like randperm scalar_tensor sparse_coo_tensor sparse_csr_tensor tensor
    tril_indices triu_indices zeros zeros_like
"""
_TENSOR_FACTORIES = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")
_BEFORE_CUDA_STORAGES = 15  # torch restores CPU storages at priority 10, and CUDA's at 20


def patch_torch(torch: Any, devices: DeviceMapper) -> None:
    _patch_default_device(devices)
    _patch_factories(torch, devices)
    _patch_moves(torch, devices)
    _patch_loading(torch, devices)
    _patch_autocast(torch, devices)
    torch.Generator = _generator_class(torch.Generator, devices)


def _placing(function: Function, devices: DeviceMapper, position: int, keyword: str = "device") -> Function:
    """For a function whose device comes at `position`, or by `keyword`."""

    @functools.wraps(function)
    def placed(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position and devices.is_missing(args[position]):
            args = (*args[:position], devices.place(args[position]), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = devices.place(kwargs[keyword])
        return function(*args, **kwargs)

    return placed


def _creating(factory: Function, devices: DeviceMapper) -> Function:
    @functools.wraps(factory)
    def placed(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs and devices.is_missing(kwargs["device"]):
            kwargs["device"] = devices.place(kwargs["device"])
        if "pin_memory" in kwargs and kwargs.pop("pin_memory"):
            devices.note()
        return factory(*args, **kwargs)

    return placed


def _patch_default_device(devices: DeviceMapper) -> None:
    """`with torch.device("cuda")` and `set_default_device`, both from torch 2."""
    with suppress(ImportError):
        module = importlib.import_module("torch.utils._device")
        # This fills a cache with the real factories. With ours in it, `with torch.device("meta")` would
        # match no call, and transformers would allocate every model twice.
        module._device_constructors()
        module.DeviceContext.__init__ = _placing(module.DeviceContext.__init__, devices, 1)


def _patch_factories(torch: Any, devices: DeviceMapper) -> None:
    builtins = torch.jit._builtins
    for name in filter(vars(torch).__contains__, _FACTORIES.split()):
        real = getattr(torch, name)
        factory = _creating(real, devices)
        factory.__module__, factory.__qualname__ = "torch", name  # where pickle looks for it
        # TorchScript knows its operators by identity, and would try to compile the wrapper.
        if operator := builtins._find_builtin(real):
            builtins._register_builtin(factory, operator)
        setattr(torch, name, factory)
    for name in _TENSOR_FACTORIES:
        setattr(torch.Tensor, name, _creating(getattr(torch.Tensor, name), devices))


def _patch_moves(torch: Any, devices: DeviceMapper) -> None:
    def cuda(self: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        return self.to(devices.place("cuda"), **options)

    def pin_memory(self: Any, device: Any = None) -> Any:
        devices.note()
        return self

    for cls in (torch.Tensor, torch.nn.Module):
        cls.to = _placing(cls.to, devices, 1)
        cls.cuda = cuda
    torch.Tensor.pin_memory = pin_memory


def _patch_loading(torch: Any, devices: DeviceMapper) -> None:
    def restore(storage: Any, location: str) -> Any:
        """The location is `map_location`, or else the device that the tensor was saved from."""
        if not devices.is_missing(location):
            return None
        return torch.serialization.default_restore_location(storage, devices.place(location))

    torch.serialization.register_package(_BEFORE_CUDA_STORAGES, lambda storage: None, restore)
    torch.jit.load = _placing(torch.jit.load, devices, 1, "map_location")
    # For the idiom map_location=lambda storage, _: storage.cuda().
    for cls in filter(None, map(vars(torch).get, ("TypedStorage", "UntypedStorage"))):
        cls.cuda = lambda storage, *args, **kwargs: restore(storage, "cuda")


def _patch_autocast(torch: Any, devices: DeviceMapper) -> None:
    real = torch.autocast.__init__

    @functools.wraps(real)
    def __init__(  # noqa: N807
        self: Any, device_type: Any, dtype: Any = None, enabled: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        if devices.is_missing(device_type):
            # Libraries switch it off in decorators as they are imported, which is not worth a line of log.
            device_type = devices.place(device_type) if enabled else devices.stand_in
            dtype = dtype or torch.float16  # CUDA's default; the CPU's is bfloat16, which NumPy lacks
        real(self, device_type, dtype, enabled, *args, **kwargs)

    torch.autocast.__init__ = __init__


def _generator_class(real: Any, devices: DeviceMapper) -> type:
    """A class that C defines cannot be edited, so this one makes its objects and claims them."""

    def new(cls: type, device: Any = "cpu") -> Any:
        return real.__new__(real if cls is stand_in else cls, devices.place(device))

    def is_instance(cls: type, value: object) -> bool:
        return isinstance(value, real) if cls is stand_in else cls in type(value).__mro__

    metaclass = type("GeneratorType", (type(real),), {"__instancecheck__": is_instance})
    stand_in: type = metaclass("Generator", (real,), {"__new__": new, "__module__": "torch"})
    return stand_in

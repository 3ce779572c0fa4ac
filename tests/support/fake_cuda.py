"""A GPU that computes only shapes. It refuses what a real one would refuse, or make the host wait for."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from handrail.engine.ops.cuda import ops
from handrail.engine.ops.cuda.launch import Card, card_of
from tests.support.launches import Launch

CUDA = torch.device("cuda:0")
CARDS = {
    "T4": Card((7, 5), 40, 64 * 2**10),
    "A100": Card((8, 0), 108, 163 * 2**10),
    "L4": Card((8, 9), 58, 99 * 2**10),
    "H100": Card((9, 0), 132, 227 * 2**10),
}
_MAX_GRID = (2**31 - 1, 65535, 65535)
_aten = torch.ops.aten
_COPIES = (_aten._to_copy, _aten.copy_, _aten.to)


class WrongDeviceError(AssertionError):
    pass


class HostWaitError(AssertionError):
    pass


class FakeGpu(TorchDispatchMode):
    """Tensors on the CPU stay real, since the engine plans with them. What is read from the GPU is zero."""

    def __init__(self):
        super().__init__()
        self.launches = set()
        self.host_copies = 0
        self.replays = 0
        self._may_wait = True
        self._is_capturing = False

    @contextmanager
    def without_waiting(self):
        before, self._may_wait = self._may_wait, False
        try:
            yield
        finally:
            self._may_wait = before

    def capture(self, run):
        """A graph would replay an upload from memory that the host has since reused."""
        self._is_capturing = True
        try:
            with self.without_waiting():
                run()
        finally:
            self._is_capturing = False
        return self._replay

    def launch(self, kernel, grid, arguments, options):
        name = kernel.fn.__name__
        if any(_is_on_host(one) for one in (*arguments, *options.values())):
            raise WrongDeviceError(f"{name} is given a tensor on the CPU")
        assert all(size <= most for size, most in zip(grid, _MAX_GRID, strict=False)), (name, grid)
        self.launches.add(Launch.of(kernel, arguments, options))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = tree_leaves((args, kwargs))
        devices = {
            getattr(one, "device", one) for one in given if isinstance(one, torch.Tensor | torch.device)
        }
        if all(device.type != "cuda" for device in devices):
            with fake_tensor.unset_fake_temporarily():
                return function(*args, **kwargs)
        is_copy = function.overloadpacket in _COPIES
        if function.overloadpacket is _aten.to:  # inference mode does not take it apart
            with self:
                return function.decompose(*args, **kwargs)
        if is_copy and len({device.type for device in devices}) > 1:
            return self._copy(function, args, kwargs)
        if any(_is_on_host(one) and one.dim() for one in given):
            if "index" not in function.__name__:
                raise WrongDeviceError(f"{function} is given tensors on both devices")
            self._wait(f"{function} takes indices from the host")
        try:
            return function(*args, **kwargs)
        except fake_tensor.DataDependentOutputException:
            self._wait(f"{function} reads a value")
            return 0
        except fake_tensor.DynamicOutputShapeException:
            raise HostWaitError(f"the shape that {function} gives depends on values") from None

    def _copy(self, function, args, kwargs):
        is_in_place = function.overloadpacket is _aten.copy_
        source = args[is_in_place]
        if self._is_capturing or not (kwargs.get("non_blocking") or any(args[2:])):
            self._wait(f"a tensor is copied from {source.device}")
        if source.is_cpu:
            return function(*args, **kwargs)
        self.host_copies += 1
        with fake_tensor.unset_fake_temporarily():
            if is_in_place:
                return args[0].zero_()
            return torch.zeros(source.shape, dtype=kwargs.get("dtype") or source.dtype)

    def _wait(self, reason):
        if not self._may_wait:
            raise HostWaitError(reason)

    def _replay(self):
        self.replays += 1


@contextmanager
def fake_gpu(monkeypatch, card):
    gpu = FakeGpu()
    properties = SimpleNamespace(
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.processors,
        shared_memory_per_block_optin=card.shared_bytes,
        total_memory=2**34,
    )
    with monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "get_device_properties", lambda device=None: properties)
        patches.setattr(torch.cuda, "device_of", nullcontext)
        patches.setattr(torch.cuda, "current_stream", Mock())
        patches.setattr(torch.cuda, "synchronize", lambda device=None: gpu._wait("it synchronizes"))
        patches.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        patches.setattr(fake_tensor.FakeTensor, "data_ptr", lambda one: one.storage_offset() * one.itemsize)
        patches.setattr(ops, "GraphCapture", lambda device: gpu.capture)
        patches.setattr(
            KernelInterface,
            "__getitem__",
            lambda kernel, grid: lambda *arguments, **options: gpu.launch(kernel, grid, arguments, options),
        )
        try:
            with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True), gpu:
                yield gpu
        finally:
            card_of.cache_clear()


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and value.is_cpu

"""Records work as a CUDA graph, and finds out beforehand whether that can be done."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Replay = Callable[[], None]
Capture = Callable[[Callable[[], None]], Replay]

_aten = torch.ops.aten


class GraphCapture:
    """Its graphs share their memory, so they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], None]) -> Replay:
        # Compiles and loads the kernels. Not on the capture's stream: cuBLAS then makes that stream's
        # workspace in the graphs' own memory, where torch.compile cannot free it.
        run()
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another graph would end the capture
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        return graph.replay


class RefusingTheHost(TorchDispatchMode):
    """Raises where work needs the host. A capture would too, but may leave torch unable to use the GPU."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In inference mode, operations such as `to` and `is_nonzero` arrive whole, which hides their waits.
        if function.namespace == "aten":
            with self:
                if (result := function.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        result = function(*args, **(kwargs or {}))
        given = [one for some in args for one in (some if isinstance(some, list) else [some])]
        tensors = [one for one in (*given, result) if isinstance(one, Tensor)]
        if any(one.is_cuda for one in tensors) and _needs_host(function, tensors):
            raise RuntimeError(f"the model's code waits for the host in {function}")
        return result


def _needs_host(function: Any, tensors: list[Tensor]) -> bool:
    if function.overloadpacket in (_aten.index, _aten.index_put_, _aten.index_put):
        return any(one.is_cpu or one.dtype is torch.bool for one in tensors[1:])
    return (
        function.overloadpacket is _aten.lift_fresh  # torch.tensor()
        or bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags})
        or (function.overloadpacket in (_aten._to_copy, _aten.copy_) and any(one.is_cpu for one in tensors))
    )

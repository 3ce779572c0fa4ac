"""Three implementations of one interface: `native` kernels for CPUs, `cuda` for GPUs, and plain `torch`."""

import os

import torch

from handrail.core.specs import Weights
from handrail.engine.ops.devices import find_device, half_type, triton_problem
from handrail.engine.ops.interface import Ops
from handrail.engine.ops.reference import TorchOps

# torch's variable for leaving a CPU's newer instructions unused, as for equal answers on unlike machines.
_CAPPED_SETS = {"avx2": "avx2", "default": "portable"}


def choose_ops(weights: Weights, device: str = "auto", *, stored_quantised: bool = False) -> Ops:
    """AUTO stays, and means 16-bit integers, where those are faster. Elsewhere it is exact."""
    place = find_device(device)
    unless_faster = Weights.EXACT if weights is Weights.AUTO else weights
    if place.type != "cpu":
        return choose_gpu_ops(unless_faster, place, half_type(place))
    try:
        from handrail.engine.ops._kernels import instruction_sets
    except ImportError:
        remedy = "the faster kernels were not built; reinstall with a C compiler that has OpenMP"
        return TorchOps(unless_faster, f"torch ({remedy})")
    from handrail.engine.ops.native import NativeOps, has_fast_int16

    usable, capped = instruction_sets(), _CAPPED_SETS.get(os.environ.get("ATEN_CPU_CAPABILITY", ""))
    best = capped if capped in usable else usable[0]
    is_faster = has_fast_int16(best) and not stored_quantised
    return NativeOps(weights if is_faster else unless_faster, best, torch.get_num_threads())


def choose_gpu_ops(weights: Weights, gpu: torch.device, dtype: torch.dtype) -> TorchOps:
    place = f"{gpu}, {str(dtype).removeprefix('torch.')}"
    if gpu.type != "cuda":
        return TorchOps(weights, f"torch ({place})", gpu, dtype)
    if problem := triton_problem(gpu):
        return TorchOps(
            weights, f"torch ({place}; Triton's faster kernels cannot run: {problem})", gpu, dtype
        )
    from handrail.engine.ops.cuda.ops import TritonOps

    return TritonOps(weights, f"triton ({place})", gpu, dtype)


def describe_ops(ops: Ops, *, stored_quantised: bool) -> dict[str, str]:
    """The lines of the start-up summary."""
    if ops.weights not in (Weights.AUTO, Weights.EXACT):
        accuracy = "rounded, so some answers differ from the checkpoint's; --weights auto keeps them"
    elif stored_quantised or not ops.description.startswith("native"):
        accuracy = "the checkpoint's own values"
    else:
        accuracy = "the checkpoint's own; --weights int8 is faster in half the memory, but changes answers"
    return {"weights": ops.weights.value, "ops": ops.description, "accuracy": accuracy}

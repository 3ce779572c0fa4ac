"""Two implementations of one interface: `native` kernels for CPUs, and plain `torch` for any device."""

import torch

from handrail.core.specs import Weights
from handrail.engine.ops.devices import find_device, half_type
from handrail.engine.ops.interface import Ops
from handrail.engine.ops.reference import TorchOps


def choose_ops(weights: Weights, device: str = "auto", *, stored_quantised: bool = False) -> Ops:
    """AUTO is int8 where kernels make it faster, and exact elsewhere and for a quantised checkpoint."""
    place = find_device(device)
    unless_faster = Weights.EXACT if weights is Weights.AUTO else weights
    if place.type != "cpu":
        dtype = half_type(place)
        description = f"torch ({place}, {str(dtype).removeprefix('torch.')})"
        return TorchOps(unless_faster, description, place, dtype, uses_bitsandbytes=place.type == "cuda")
    try:
        from handrail.engine.ops._kernels import instruction_sets
    except ImportError:
        remedy = "the faster kernels were not built; reinstall with a C compiler that has OpenMP"
        return TorchOps(unless_faster, f"torch ({remedy})")
    from handrail.engine.ops.native import NativeOps

    best = instruction_sets()[0]
    int8_pays = weights is Weights.AUTO and best != "portable" and not stored_quantised
    return NativeOps(Weights.INT8 if int8_pays else unless_faster, best, torch.get_num_threads())

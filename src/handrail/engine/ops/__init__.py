"""Two implementations of one interface: `native` kernels for CPUs, and plain `torch`."""

import torch

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.ops.interface import Ops
from handrail.engine.ops.reference import TorchOps


def choose_ops(weights: Weights, device: str = "auto", *, stored_quantised: bool = False) -> Ops:
    """AUTO is int8 where kernels make it faster, and exact elsewhere and for a quantised checkpoint."""
    if device not in ("auto", "cpu"):
        raise HandrailError(f"The device '{device}' is not supported; use 'cpu'.", ErrorCode.UNSUPPORTED)
    if weights is Weights.AUTO and stored_quantised:
        weights = Weights.EXACT
    try:
        from handrail.engine.ops._kernels import instruction_sets
    except ImportError:
        remedy = "the faster kernels were not built; reinstall with a C compiler that has OpenMP"
        return TorchOps(Weights.EXACT if weights is Weights.AUTO else weights, f"torch ({remedy})")
    from handrail.engine.ops.native import NativeOps

    best = instruction_sets()[0]
    if weights is Weights.AUTO:
        weights = Weights.EXACT if best == "portable" else Weights.INT8
    return NativeOps(weights, best, torch.get_num_threads())

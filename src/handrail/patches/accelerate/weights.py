"""A live model's tensors as the engine reads a checkpoint's, and the operations that suit them."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from handrail.core.specs import Weights
from handrail.engine.checkpoint_files import LazyTensors
from handrail.engine.models.quantised.bitsandbytes import with_plain_codes, with_plain_scales
from handrail.engine.ops import choose_gpu_ops, choose_ops
from handrail.engine.ops.interface import Ops
from handrail.engine.ops.reference import TorchOps
from handrail.patches.accelerate.fallback import FallbackError
from handrail.patches.accelerate.snapshot import ModelSnapshot
from handrail.system import memory
from handrail.targets.weight_sizes import QUANTISED_BYTES


def live_tensors(snapshot: ModelSnapshot, *, copies: bool) -> LazyTensors:
    """They hold no module, so they do not keep the model alive."""
    tensors = {name: tensor.data for name, tensor in snapshot.tensors.items()}
    tables = snapshot.tables
    rearranged: dict[str, Any] = {}
    for name, state in snapshot.quant_states.items():
        if getattr(state, "packing_format_for_cpu", False):
            state = rearranged[name] = with_plain_scales(state)
        tensors.update({f"{name}.{key}": one for key, one in state.as_dict(packed=True).items()})

    def read(name: str) -> Tensor:
        tensor = tensors[name]
        if name in rearranged:
            return with_plain_codes(tensor, rearranged[name])[0]
        if copies and name in tables:
            halved = tensor.to(torch.bfloat16, copy=True)
            if all(map(torch.equal, halved.split(4096), tensor.split(4096))):
                return halved
        # A model's code may update a small tensor in place, and the engine runs that code too.
        return tensor.clone() if copies or tensor.dim() < 2 else tensor

    return LazyTensors({name: partial(read, name) for name in tensors})


def find_device(snapshot: ModelSnapshot) -> torch.device:
    device, *others = {tensor.device for tensor in snapshot.tensors.values()}
    if others:
        raise FallbackError("its weights are on more than one device")
    if device.type not in ("cpu", "cuda"):
        raise FallbackError(f"its weights are on the device '{device.type}'")
    return device


def choose_live_ops(weights: Weights, device: torch.device, dtype: torch.dtype, *, is_quantised: bool) -> Ops:
    """On a GPU, or without the kernels, the products are by the model's own tensors and in their type."""
    if weights is Weights.AUTO and dtype not in (torch.bfloat16, torch.float16):
        weights = Weights.EXACT  # AUTO may compute in 16 bits
    ops = choose_ops(weights, str(device), stored_quantised=is_quantised)
    if device.type == "cuda":
        ops = choose_gpu_ops(ops.weights, device, dtype)
    return replace(ops, dtype=dtype, borrows=True) if isinstance(ops, TorchOps) else ops


def check_float32(model: Any) -> None:
    """By one weight, which spares a look at the whole model. Packing checks the others."""
    weight = next(model.parameters())
    if not (weight.is_cpu and weight.dtype is torch.float32):
        raise FallbackError("the engine takes this architecture only in float32, on a CPU")


def choose_copying_ops(weights: Weights, snapshot: ModelSnapshot) -> Ops:
    """For an encoder or an encoder-decoder, whose matrices the engine copies out of its modules."""
    ops = choose_live_ops(weights, torch.device("cpu"), torch.float32, is_quantised=False)
    check_room(snapshot, ops.weights)
    return ops


def check_room(snapshot: ModelSnapshot, weights: Weights) -> None:
    """A CPU's packed copy must not get the worker killed."""
    needed = 0.0
    for name, tensor in snapshot.tensors.items():
        if name in snapshot.quant_states:
            needed += 2 * tensor.nbytes * QUANTISED_BYTES.get(weights, 5 / 8)
        elif name not in snapshot.tables:
            is_halved = weights is Weights.AUTO or tensor.dtype is torch.bfloat16
            needed += tensor.numel() * QUANTISED_BYTES.get(weights, 2 if is_halved else 4)
    if needed > memory.memory_limit_bytes() * memory.SHARE_FOR_WEIGHTS - memory.resident_bytes():
        raise FallbackError(f"there is no room for a packed copy of {needed / 2**20:,.0f} MiB")

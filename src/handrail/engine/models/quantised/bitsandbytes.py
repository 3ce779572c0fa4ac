"""Checkpoints that bitsandbytes saved in four bits.

`NAME.weight` holds the codes of the flattened matrix, and the tensors under `NAME.weight.` describe them.
"""

import copy
import json
from collections.abc import Mapping
from math import gcd
from typing import Any

import torch
from torch import Tensor

from handrail.engine.ops.matrices import Codebook, FourBitMatrix, Matrix, look_up
from handrail.engine.ops.quantise import GROUP
from handrail.targets.quantisation import Quantisation

_CODES = {".quant_state.bitsandbytes__nf4": Codebook.NF4, ".quant_state.bitsandbytes__fp4": Codebook.FP4}
MARKERS = tuple(_CODES)
PARTS = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def read_four_bits(parts: Mapping[str, Tensor], _: Quantisation) -> Matrix:
    marker = next(one for one in MARKERS if one in parts)
    state = json.loads(bytes(parts[marker].tolist()))
    return _assemble(_CODES[marker], parts[""], _read_scales(parts, state), state)


def with_plain_scales(state: Any) -> Any:
    """On a CPU with AVX-512, bitsandbytes rearranges a layer for its own kernel when it first runs it."""
    state = copy.copy(state)
    state.absmax, state.original_nested = state.absmax.T.float().flatten(), False
    return state


def with_plain_codes(codes: Tensor, state: Any) -> tuple[Tensor, Any]:
    """The rest of the way back, for a `state` from `with_plain_scales`."""
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse

    return _convert_weight_packed_for_cpu_inverse(codes, copy.copy(state))


def _read_scales(parts: Mapping[str, Tensor], state: Mapping[str, Any]) -> Tensor:
    scales = parts[".absmax"].flatten()
    if "nested_blocksize" not in state:
        if not scales.is_floating_point():
            raise ValueError("its scales are not floats")
        return scales.float()
    # Double quantisation: each scale is itself a byte's level, times a scale of scales, plus their mean.
    levels = parts[".nested_quant_map"].float().flatten()
    outer = parts[".nested_absmax"].float().flatten()
    block_size = state["nested_blocksize"]
    _check_blocks(len(scales), block_size, outer)
    if scales.dtype != torch.uint8 or len(levels) != 256:
        raise ValueError("its scales are not bytes with 256 levels")
    outer = outer[torch.arange(len(scales), device=outer.device) // block_size]
    return levels[scales.int()] * outer + float(state["nested_offset"])


def _assemble(code: Codebook, stored: Tensor, scales: Tensor, state: Mapping[str, Any]) -> Matrix:
    (outputs, inputs), block_size = state["shape"], state["blocksize"]
    codes = stored.flatten().view(torch.uint8)  # `bnb_4bit_quant_storage` may call the bytes any type
    count = outputs * inputs
    if min(outputs, inputs) < 1 or len(codes) != (count + 1) // 2:
        raise ValueError(f"{len(codes)} bytes are not a matrix of the shape {[outputs, inputs]}")
    _check_blocks(count, block_size, scales)
    # A stored block may run on into the next row. Smaller ones with the same scale do not.
    piece = gcd(block_size, inputs)
    scales = scales.repeat_interleave(block_size // piece)[: count // piece].view(outputs, -1)
    if piece % GROUP == 0:
        return FourBitMatrix(code, codes.view(outputs, -1), scales, inputs)
    # The kernels take one scale for a group of inputs, so only floats can keep these values.
    return look_up(code, codes)[:count].view(outputs, -1, piece).mul_(scales[..., None]).flatten(1)


def _check_blocks(count: int, block_size: int, scales: Tensor) -> None:
    if block_size < 1 or len(scales) != -(-count // block_size):
        raise ValueError(f"{len(scales)} scales do not cover {count} values in blocks of {block_size}")

"""Checkpoints that bitsandbytes saved in four bits. Reading one does not need that library.

`NAME.weight` holds the codes of the flattened matrix, and the tensors under `NAME.weight.` describe them.
"""

import copy
import json
from collections.abc import Mapping
from math import gcd
from typing import Any

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.ops.matrices import Codebook, FourBitMatrix, Matrix, look_up
from handrail.engine.ops.quantise import GROUP

_CODES = {"nf4": Codebook.NF4, "fp4": Codebook.FP4}


def check_quantisation(config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint is quantised. One that `read_matrix` cannot read is refused."""
    settings = config.get("quantization_config")
    if settings is None:
        return False
    # Early versions of transformers wrote no method, as there was only this one.
    is_early = "load_in_4bit" in settings or "load_in_8bit" in settings
    method = settings.get("quant_method", "bitsandbytes" if is_early else "an unnamed method")
    method = getattr(method, "value", method)  # a live model's config holds an enum
    kind = settings.get("bnb_4bit_quant_type", "fp4")
    if method != "bitsandbytes":
        found = str(method)
    elif settings.get("load_in_8bit"):
        # Its results depend on how it splits outliers from each batch, not on its weights alone.
        found = "bitsandbytes' LLM.int8"
    elif not settings.get("load_in_4bit"):
        found = "bitsandbytes with neither load_in_4bit nor load_in_8bit"
    elif kind not in _CODES:
        found = f"bitsandbytes' {kind}"
    else:
        return True
    message = f"This model's quantization_config names {found}; the engine reads bitsandbytes' NF4 and FP4."
    raise HandrailError(message, ErrorCode.UNSUPPORTED)


def read_matrix(tensors: Mapping[str, Tensor], name: str) -> Matrix:
    """name: ends in ".weight". Raises KeyError if there is no such weight."""
    stored = tensors[name]
    for kind, code in _CODES.items():
        if (description := tensors.get(f"{name}.quant_state.bitsandbytes__{kind}")) is None:
            continue
        try:
            state = json.loads(bytes(description.tolist()))
            return _assemble(code, stored, _read_scales(tensors, name, state), state)
        except KeyError as error:
            raise HandrailError(f"The quantised weight '{name}' lacks its {error}.") from None
        except (ValueError, TypeError) as error:
            raise HandrailError(f"The quantised weight '{name}' is damaged: {error}.") from None
    return stored


def with_plain_scales(state: Any) -> Any:
    """On a CPU with AVX-512, bitsandbytes rearranges a layer for its own kernel when it first runs it."""
    state = copy.copy(state)
    state.absmax, state.original_nested = state.absmax.T.float().flatten(), False
    return state


def with_plain_codes(codes: Tensor, state: Any) -> tuple[Tensor, Any]:
    """The rest of the way back, for a `state` from `with_plain_scales`."""
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse

    return _convert_weight_packed_for_cpu_inverse(codes, copy.copy(state))


def _read_scales(tensors: Mapping[str, Tensor], name: str, state: Mapping[str, Any]) -> Tensor:
    scales = tensors[f"{name}.absmax"].flatten()
    if "nested_blocksize" not in state:
        if not scales.is_floating_point():
            raise ValueError("its scales are not floats")
        return scales.float()
    # Double quantisation: each scale is itself a byte's level, times a scale of scales, plus their mean.
    levels = tensors[f"{name}.nested_quant_map"].float().flatten()
    outer = tensors[f"{name}.nested_absmax"].float().flatten()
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

"""How each method stores one layer. `parts` holds its tensors, by what follows the layer's name."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from handrail.engine.models.quantised.codes import (
    float_scales,
    scale_codes,
    scale_e2m1,
    scale_groups,
    unpack_words,
)
from handrail.engine.ops.matrices import Matrix
from handrail.targets.quantisation import Quantisation

Parts = Mapping[str, Tensor]


def read_fp8(parts: Parts, quantisation: Quantisation) -> Matrix:
    """`_scale_inv` multiplies too: it is the inverse of what the weights were multiplied by."""
    codes = parts[""]
    if not (codes.is_floating_point() and codes.itemsize == 1):
        raise ValueError(f"it has scales, but is {codes.dtype}")
    scales = parts["_scale_inv" if "_scale_inv" in parts else "_scale"]
    return scale_codes(codes, float_scales(scales), block=quantisation.block)


def read_compressed(parts: Parts, quantisation: Quantisation) -> Matrix:
    """Codes and zero points have signs. Packing adds half their range."""
    scales, zeros = float_scales(parts["_scale"]), parts.get("_zero_point")
    if "_global_scale" in parts:
        scales = scales / float(parts["_global_scale"])
    if "_packed" not in parts:
        if (codes := parts[""]).itemsize != 1:
            raise ValueError(f"it has scales, but is {codes.dtype}")
    elif (packed := parts["_packed"]).dtype == torch.uint8:
        return scale_e2m1(packed, scales)
    else:
        outputs, inputs = parts["_shape"].tolist()
        bits = 4 if packed.shape[-1] == -(-inputs // 8) else 8
        if len(packed) != outputs:
            raise ValueError(f"it has {len(packed)} rows, not {outputs}")
        codes = _signed(_unpack_rows(packed, bits, inputs), bits)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _signed(_unpack_rows(zeros.T, bits, outputs).T, bits)
    groups = parts.get("_g_idx")
    if groups is None or (groups == -1).all():  # its value until calibration sets it
        return scale_codes(codes, scales, zeros, quantisation.block)
    return scale_groups(codes, scales, zeros, groups)


def read_gptq(parts: Parts, quantisation: Quantisation) -> Matrix:
    """qweight: [inputs, outputs] packed along the inputs. qzeros: [groups, outputs] along the outputs."""
    scales, packed_zeros = float_scales(parts[".scales"]).T, parts[".qzeros"]
    # A config's `dynamic` gives some layers their own bits and groups.
    if (bits := packed_zeros.shape[1] * 32 // len(scales)) not in (2, 3, 4, 8):
        raise ValueError(f"zero points of the shape {list(packed_zeros.shape)} do not fit its scales")
    codes = unpack_words(parts[".qweight"].T, bits)
    zeros = (unpack_words(packed_zeros, bits).T + quantisation.zero_offset) & (1 << bits) - 1
    if ".g_idx" in parts:
        return scale_groups(codes, scales, zeros, parts[".g_idx"])
    return scale_codes(codes, scales, zeros, quantisation.block)


def read_awq(parts: Parts, _: Quantisation) -> Matrix:
    """qweight: [inputs, outputs], and qzeros: [groups, outputs]. A word holds its even outputs first."""
    codes, zeros = (
        unpack_words(parts[name], 4).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)
        for name in (".qweight", ".qzeros")
    )
    return scale_codes(codes, float_scales(parts[".scales"]).T, zeros)


def open_mxfp4(parts: Parts) -> tuple[int, Callable[[int], Matrix]]:
    """_blocks: [experts, outputs, groups, 16 bytes]. _scales: [experts, outputs, groups]."""
    blocks, scales = parts["_blocks"], parts["_scales"]
    if (
        blocks.shape != (*scales.shape, 16)
        or scales.dim() != 3
        or {blocks.dtype, scales.dtype} != {torch.uint8}
    ):
        raise ValueError(f"scales of the shape {list(scales.shape)} do not cover {list(blocks.shape)} bytes")
    return len(blocks), lambda index: scale_e2m1(blocks[index].flatten(1), float_scales(scales[index]))


def _unpack_rows(words: Tensor, bits: int, length: int) -> Tensor:
    if words.shape[-1] != -(-length * bits // 32):
        raise ValueError(f"{words.shape[-1]} words do not hold {length} codes")
    return unpack_words(words, bits)[:, :length]


def _signed(codes: Tensor, bits: int) -> Tensor:
    return (codes - (1 << bits - 1)).view(torch.int8)

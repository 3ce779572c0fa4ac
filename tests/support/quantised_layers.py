"""One linear layer in each published layout, as its makers' own code packs it and multiplies by it.

The suite needs none of their libraries. To record the file again:

    pip install --no-deps --target /tmp/makers compressed-tensors==0.17.0 loguru \\
        autoawq==0.2.9 auto-gptq==0.7.1
    PYTHONPATH=/tmp/makers python -P tests/support/quantised_layers.py
"""

import importlib.util
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

FILE = Path(__file__).with_suffix(".safetensors")
OUTPUTS, INPUTS, GROUP = 32, 64, 32
PROBE = torch.arange(INPUTS * 3.0).view(3, INPUTS).sin()


@dataclass
class RecordedLayer:
    settings: dict  # its quantization_config
    tensors: dict  # by their names within the layer
    product: torch.Tensor  # of PROBE


def recorded_layers():
    with safe_open(FILE, "pt") as file:
        layers = {name: RecordedLayer(json.loads(text), {}, None) for name, text in file.metadata().items()}
        for key in list(file.keys()):
            name, _, part = key.partition("/")
            layers[name].tensors[part] = file.get_tensor(key)
    for layer in layers.values():
        layer.product = layer.tensors.pop("product")
    return dict(sorted(layers.items()))


def _on_a_grid(bits, *, symmetric, groups):
    """A layer that rounding does not change, with its scales and zero points [outputs, groups]."""
    shape = (OUTPUTS, int(groups.max()) + 1)
    scales = ((torch.rand(shape) + 0.5) / 2**bits).half().float()
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, shape)
    linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    linear.weight.data = (torch.randint(2**bits, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def _gptq(bits, *, sym, desc_act=False, group_size=GROUP):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    groups = (torch.randperm(INPUTS) if desc_act else torch.arange(INPUTS)) // (group_size % (INPUTS + 1))
    layer = QuantLinear(bits, group_size, INPUTS, OUTPUTS, bias=False)
    layer.pack(*_on_a_grid(bits, symmetric=sym, groups=groups), groups.int())
    product = layer(PROBE)
    settings = {
        "quant_method": "gptq",
        "bits": bits,
        "sym": sym,
        "desc_act": desc_act,
        "group_size": group_size,
    }
    return settings, layer.half().state_dict(), product


def _awq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = _on_a_grid(4, symmetric=False, groups=torch.arange(INPUTS) // GROUP)
    layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    product = PROBE @ dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP)
    return (
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
        layer.state_dict(),
        product,
    )


def _compressed(layout, scales_shape, **options):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**options))
    weights, compressor = scheme.weights, BaseCompressor.get_value_from_registry(layout)
    # Few digits, as it restores 4-bit floats in bfloat16.
    scales = (
        torch.randint(4, 8, scales_shape) * 2.0 ** torch.randint(-2, 0, scales_shape) / 2**weights.num_bits
    )
    state = {"weight": torch.randn(OUTPUTS, INPUTS) / 4, "weight_scale": scales}
    if not weights.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, scales_shape, dtype=torch.int8)
    if weights.actorder == "group":
        state["weight_g_idx"] = (torch.randperm(INPUTS) // GROUP).int()
    if layout.startswith("nvfp4"):
        state |= {"weight_global_scale": torch.tensor([64.0]), "weight_scale": 64 * scales}
    tensors = compressor.compress(state, scheme)
    if weights.strategy == "block":  # this version's `decompress` takes all blocks to be whole
        product = PROBE @ dequantize(tensors["weight"], scales, args=weights).T
    else:
        product = PROBE @ compressor.decompress(tensors, scheme)["weight"].float().T
    groups = {"group_0": {"targets": ["Linear"], "weights": options}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, tensors, product


def _fp8(block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = (torch.randn(OUTPUTS, INPUTS) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand((OUTPUTS // block[0], INPUTS // block[1]) if block else ()) + 0.5) / 500
    weight = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    settings = FineGrainedFP8Config(weight_block_size=block).to_dict()
    return settings, {"weight": codes, "weight_scale_inv": scales}, PROBE @ weight.T


def _record():
    for name in ("auto_gptq", "awq"):  # their __init__ imports models that transformers no longer has
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    torch.manual_seed(0)
    fp8, fp4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float"}
    grouped, rows, groups = {"strategy": "group", "group_size": GROUP}, (OUTPUTS, 1), (OUTPUTS, 2)
    layers = {
        "awq": _awq(),
        "gptq-2": _gptq(2, sym=False),
        "gptq-3": _gptq(3, sym=False),
        "gptq-4": _gptq(4, sym=True),
        "gptq-4-rows": _gptq(4, sym=True, group_size=-1),
        "gptq-4-zeros": _gptq(4, sym=False),
        "gptq-4-reordered": _gptq(4, sym=False, desc_act=True),
        "gptq-8": _gptq(8, sym=True),
        "fp8-tensor": _fp8(None),
        "fp8-blocks": _fp8((16, 32)),
        "ct-fp8-tensor": _compressed("float-quantized", (1,), strategy="tensor", **fp8),
        "ct-fp8-rows": _compressed("float-quantized", rows, strategy="channel", **fp8),
        "ct-fp8-blocks": _compressed(
            "float-quantized", (2, 2), strategy="block", block_structure=[24, 48], **fp8
        ),
        "ct-int8-zeros": _compressed("int-quantized", rows, strategy="channel", symmetric=False),
        "ct-int8-packed": _compressed("pack-quantized", groups, num_bits=8, **grouped),
        "ct-int4": _compressed("pack-quantized", groups, num_bits=4, **grouped),
        "ct-int4-zeros": _compressed("pack-quantized", groups, num_bits=4, symmetric=False, **grouped),
        "ct-int4-reordered": _compressed("pack-quantized", groups, num_bits=4, actorder="group", **grouped),
        "ct-mxfp4": _compressed("mxfp4-pack-quantized", groups, scale_dtype="uint8", **grouped, **fp4),
        "ct-nvfp4": _compressed(
            "nvfp4-pack-quantized", (OUTPUTS, 4), strategy="tensor_group", group_size=16, **fp4
        ),
    }
    tensors = {
        f"{name}/{part}": tensor.detach().contiguous()
        for name, (_, parts, product) in layers.items()
        for part, tensor in (*parts.items(), ("product", product))
    }
    save_file(tensors, FILE, {name: json.dumps(settings) for name, (settings, *_) in layers.items()})


if __name__ == "__main__":
    _record()

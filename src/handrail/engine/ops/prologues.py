"""Norms and activations in torch. In a half type they round where transformers does."""

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.ops.interface import Activation, LayerNorm, Prologue, RmsNorm


def apply_prologue(prologue: Prologue, rows: Tensor) -> Tensor:
    match prologue:
        case RmsNorm(weight, epsilon):
            return weight * functional.rms_norm(rows.float(), rows.shape[-1:], None, epsilon).to(rows.dtype)
        case LayerNorm(weight, bias, epsilon):
            return functional.layer_norm(rows, weight.shape, weight, bias, epsilon)
        case Activation.GELU:
            return functional.gelu(rows)
        case Activation.QUICK_GELU:
            return rows * torch.sigmoid(1.702 * rows)
        case Activation.GELU_TANH:
            return functional.gelu(rows, approximate="tanh")
        case Activation.SILU_GATE:
            gate, gated = rows.chunk(2, dim=1)
            return functional.silu(gate) * gated
        case Activation.GELU_TANH_GATE:
            gate, gated = rows.chunk(2, dim=1)
            return functional.gelu(gate, approximate="tanh") * gated
        case Activation.RELU:
            return functional.relu(rows)
        case Activation.SILU:
            return functional.silu(rows)
        case None:
            return rows


def place_prologue(prologue: Prologue, device: torch.device, dtype: torch.dtype) -> Prologue:
    match prologue:
        case RmsNorm(weight, epsilon):
            return RmsNorm(weight.detach().to(device, dtype), epsilon)
        case LayerNorm(weight, bias, epsilon):
            return LayerNorm(weight.detach().to(device, dtype), bias.detach().to(device, dtype), epsilon)
        case _:
            return prologue

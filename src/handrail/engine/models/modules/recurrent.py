"""Recurrent layers. transformers mixes their tokens in a few named functions, which are exchanged here.

A layer gets a copy of its `forward` that finds ours under those names. Its class stays as it is, since the
user's own model may share it. One traced run tells each call's state, and later calls come in the same order.
"""

import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from handrail.engine.blocks import Span
from handrail.engine.models.checkpoint import unsupported
from handrail.engine.models.modules.step import StateStep, step_of
from handrail.engine.ops.interface import Ops
from handrail.engine.ops.recurrence import ScanInputs

Shape = tuple[int, ...]
_KERNEL_ADVICE = logging.getLogger("transformers.integrations.hub_kernels")


def exchange_recurrences(model: nn.Module) -> None:
    """Before the modules are filled."""
    for layer in list(model.modules()):
        forward = inspect.unwrap(type(layer).forward)  # its decorators serve offloading and former names
        if not isinstance(forward, FunctionType) or not (
            names := _EXCHANGES.keys() & forward.__code__.co_names
        ):
            continue
        scope = forward.__globals__ | {name: partial(_EXCHANGES[name], layer) for name in names}
        copy = FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
        copy.__kwdefaults__ = forward.__kwdefaults__
        vars(layer)["forward"] = partial(_forward, layer, copy)
        if "mamba_scan_forward" in names:  # it multiplies by this small matrix itself, so it stays in floats
            layer.dt_proj = nn.ParameterDict(dict(layer.get_submodule("dt_proj")._parameters))


def trace_states(shapes: list[Shape], ops: Ops, spans: Sequence[Span]) -> StateStep:
    """Adds the shape of each call's state to the list."""

    def take(shape: Shape) -> Tensor:
        shapes.append(shape)
        return torch.empty(1, *shape, dtype=torch.float32, device=ops.device)

    return StateStep(ops.recurrence(spans), take)


class ModuleStates:
    """On a CPU, its memory is reserved but not touched until a slot is used."""

    def __init__(self, ops: Ops, shapes: Sequence[Shape], slot_count: int) -> None:
        self._ops = ops
        self._layers = [
            torch.empty(slot_count, *one, dtype=torch.float32, device=ops.device) for one in shapes
        ]

    def step(self, spans: Sequence[Span]) -> StateStep | None:
        layers = iter(self._layers)
        return StateStep(self._ops.recurrence(spans), lambda _: next(layers)) if self._layers else None


def _forward(layer: nn.Module, exchanged: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if step_of(layer).states is not None:
        return exchanged(layer, *arguments, **options)
    # The proof's plain run. transformers would advise installing kernels that no request uses.
    was_disabled, _KERNEL_ADVICE.disabled = _KERNEL_ADVICE.disabled, True
    try:
        return type(layer).forward(layer, *arguments, **options)
    finally:
        _KERNEL_ADVICE.disabled = was_disabled


def _convolve(
    layer: nn.Module,
    convolution: nn.Conv1d,
    hidden: Tensor,
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """hidden: [1, channels, rows]"""
    if (weights := vars(convolution).get("handrail_weights")) is None:
        taps, bias = convolution.weight[:, 0].T.float().contiguous(), convolution.bias
        weights = vars(convolution)["handrail_weights"] = taps, None if bias is None else bias.float()
    rows, is_silu = hidden.squeeze(0).T, activation in ("silu", "swish")
    step = _state_step(layer, rows, 2)
    states = step.take((len(weights[0]) - 1, rows.shape[1]))
    result = step.recurrence.convolve(states, rows, *weights, silu=is_silu).T[None]
    return result if is_silu or activation is None else ACT2FN[activation](result)


def _apply_delta_rule(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """All are [1, rows, heads, ...]. Kimi's `g` has a decay for each number of a key."""
    if not use_qk_l2norm_in_kernel:
        raise unsupported("delta rule", "one whose keys are not normalised")
    log_decay = g.reshape(*value.shape[1:3], -1)
    inputs = ScanInputs(query.squeeze(0), key.squeeze(0), value.squeeze(0), log_decay, beta.squeeze(0))
    return _scan(layer, inputs, is_delta=True)[None], None


def _scan_mamba2(
    layer: Any, module: Any, hidden: Tensor, key: Tensor, query: Tensor, step: Tensor, *_: Any, **__: Any
) -> Tensor:
    """All are [1, rows, width]. The papers call the key B, the query C and the step dt."""
    rows = hidden.shape[1]
    value = hidden.reshape(rows, module.num_heads, -1)
    query, key = (one.reshape(rows, module.n_groups, -1) for one in (query, key))
    step = functional.softplus(step[0].float() + module.dt_bias).clamp(*module.time_step_limit)
    log_decay = (step * -module.A_log.float().exp())[..., None]
    mixed = _scan(layer, ScanInputs(query, key, value, log_decay, step), is_delta=False)
    return mixed.addcmul_(value, module.D[:, None]).view(1, rows, -1)


def _scan_mamba(
    layer: Any,
    module: Any,
    hidden: Tensor,
    step: Tensor,
    key: Tensor,
    query: Tensor,
    gate: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    """The key and the query are [1, rows, size], the rest [1, channels, rows]."""
    rates, bias = -module.A_log.float().exp(), module.dt_proj.bias
    return _scan_channels(layer, hidden, step, rates, key.mT, query.mT, module.D, gate, bias, True)


def _scan_channels(
    layer: nn.Module,
    hidden: Tensor,
    step: Tensor,
    rates: Tensor,
    key: Tensor,
    query: Tensor,
    D: Tensor,  # noqa: N803 - transformers passes it by name
    z: Tensor,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """Mamba-1, in which each channel is a head. The activations are [1, channels or size, rows]."""
    value, step = hidden[0].T, step[0].T.float() + (0 if delta_bias is None else delta_bias)
    step = functional.softplus(step) if delta_softplus else step
    query, key = (one.permute(2, 0, 1) for one in (query, key))
    inputs = ScanInputs(query, key, value[..., None], step[..., None] * rates, step)
    mixed = _scan(layer, inputs, is_delta=False)[..., 0].addcmul_(value, D)
    return mixed.T * functional.silu(z)


def _scan(layer: nn.Module, inputs: ScanInputs, *, is_delta: bool) -> Tensor:
    step, (heads, value_size) = _state_step(layer, inputs.value, 3), inputs.value.shape[-2:]
    return step.recurrence.scan(
        step.take((heads, inputs.key.shape[2], value_size)), inputs, is_delta=is_delta
    )


def _state_step(layer: nn.Module, rows: Tensor, dimensions: int) -> StateStep:
    step = step_of(layer)
    if rows.dim() != dimensions or rows.shape[0] != len(step.batch.tokens):
        raise unsupported("input to a recurrent layer", list(rows.shape))
    assert step.states is not None
    return step.states


# Without a cache of transformers, a layer never calls their twins for single tokens.
_EXCHANGES: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _apply_delta_rule,
    "chunk_kimi_delta_attention": _apply_delta_rule,
    "mamba2_scan_forward": _scan_mamba2,
    "mamba_scan_forward": _scan_mamba,
    "mamba_selective_scan": _scan_channels,
}

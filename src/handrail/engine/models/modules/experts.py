"""`Ops.experts` behind transformers' `ExpertsInterface`. The model's own code still routes the tokens."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import SiLUActivation
from transformers.integrations.moe import ExpertsInterface

from handrail.core.errors import HandrailError
from handrail.engine.models.checkpoint import WeightScope
from handrail.engine.models.modules.layers import HeldWeight, PackedLinear
from handrail.engine.models.modules.step import step_of
from handrail.engine.models.quantised import read_experts
from handrail.engine.ops.interface import Activation, ExpertActivation, Experts, LazyExperts, Matrix, Role

_IMPLEMENTATION = "handrail"


def _run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    experts: Experts = module.handrail_experts
    rows = hidden_states.to(module.down_proj.dtype).contiguous()
    return step_of(module).call(experts, rows, top_k_index.long(), top_k_weights).to(hidden_states.dtype)


ExpertsInterface.register(_IMPLEMENTATION, _run_experts)


def exchange_experts(model: Any, root: WeightScope) -> None:
    """Their matrices and routers. What else they hold, such as a norm, is still to be read."""
    for name, module in find_experts(model):
        vars(module)["handrail_experts"] = pack_experts(module, root / name)
        for part in name_stacks(module):
            shape = getattr(module, part).shape
            delattr(module, part)
            vars(module)[part] = HeldWeight(shape, root.ops.place(torch.empty(0)))
        module.config._experts_implementation = _IMPLEMENTATION
        _exchange_routers(model, name.rpartition(".")[0], shape[0], replace(root, role=Role.ROUTER))


def find_experts(model: nn.Module) -> list[tuple[str, Any]]:
    """The modules that go through the interface, which adds these attributes."""
    modules = model.named_modules()
    return [(name, one) for name, one in modules if hasattr(one, "has_gate") and hasattr(one, "_apply_gate")]


def name_stacks(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def pack_experts(module: Any, scope: WeightScope) -> Experts:
    up, down = (_open_stack(module, scope, part) for part in name_stacks(module))
    norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
    return scope.ops.experts(up, _find_activation(module), down, norm)


def _open_stack(module: Any, scope: WeightScope, part: str) -> LazyExperts:
    name, shape, is_transposed = scope.prefix + part, getattr(module, part).shape, module.is_transposed
    count, (outputs, inputs) = shape[0], shape[:0:-1] if is_transposed else shape[1:]
    if name not in scope.tensors:
        raise HandrailError(f"The checkpoint has no weight '{name}'.")
    read_one = read_experts(scope.tensors, name, transposed=is_transposed)

    def read(index: int) -> Matrix:
        matrix = read_one(index)
        if matrix.shape != (outputs, inputs):
            found = f"An expert of '{name}' has the shape {list(matrix.shape)}"
            raise HandrailError(f"{found}, but the config asks for {[outputs, inputs]}.")
        if isinstance(matrix, Tensor) and not matrix.is_floating_point():
            raise HandrailError(f"The weight '{name}' is {matrix.dtype}, not a floating type.")
        return matrix

    def borrow() -> Tensor:
        stack = scope.read(part, *shape)
        return stack.mT if is_transposed else stack

    bias = scope.read(f"{part}_bias", count, outputs) if module.has_bias else None
    return LazyExperts(name, count, outputs, inputs, read, borrow, bias)


def _find_activation(module: Any) -> ExpertActivation:
    """The commonest is the kernels' own. Any other is the model's code."""
    function = getattr(module, "act_fn", None)
    is_silu = function is functional.silu or type(function) in (nn.SiLU, SiLUActivation)
    if module.has_gate and is_silu and module._apply_gate.__name__ == "_default_apply_gate":
        return Activation.SILU_GATE
    own: ExpertActivation = module._apply_gate if module.has_gate else module.act_fn
    return own


def _exchange_routers(model: Any, block: str, expert_count: int, root: WeightScope) -> None:
    """Most routers are plain parameters. Those that are linear layers have an output for each expert."""
    for name, layer in list(model.get_submodule(block).named_modules(prefix=block)):
        if type(layer) is nn.Linear and layer.out_features == expert_count:
            projection = root.project(
                layer.in_features, None, bias=layer.bias is not None, **{name: expert_count}
            )
            model.set_submodule(name, PackedLinear(projection, root.ops.place(torch.empty(0))))

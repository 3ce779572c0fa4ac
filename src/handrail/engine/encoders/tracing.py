"""Traces a stack of layers, on two rows, while the model around them runs on an example."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from handrail.engine.encoders.attention import AttentionForm
from handrail.engine.encoders.calls import LayerCall, Place, describe_call, list_tensors, name_arguments
from handrail.engine.encoders.fusion import fuse
from handrail.engine.encoders.program import LayerProgram, ProductStage, SequenceStage
from handrail.engine.encoders.stack import LayerStack
from handrail.engine.models.lowering.graph import TRACED_ROWS, LoweringError
from handrail.engine.models.lowering.program import build_program, find_needed
from handrail.engine.models.lowering.stages import InputStage
from handrail.engine.models.lowering.trace import RefusingReads, StepTracer
from handrail.engine.ops.native import NativeOps


class StackTracer(StepTracer):
    """It takes over the layers, which must be a copy's. They leave the model's hidden states as they are."""

    most_weights = 2**62

    def __init__(self, layers: nn.ModuleList, ops: NativeOps) -> None:
        super().__init__(ops)
        self._layers, self._native = layers, ops
        self._calls: list[LayerCall] = []
        self._places: list[tuple[int, Place]] = []  # of the inputs: the number of a call, and where in it
        self._rows: dict[Tensor, Tensor] = {}  # the traced rows for each of the model's own tensors
        self._hidden: Tensor | None = None  # the model's own
        for layer in layers:
            layer.forward = partial(self._run_layer, layer.forward, name_arguments(layer))
        for module in layers.modules():
            vars(module)["handrail_trace"] = self._attend

    def add_product(self, weight: Tensor, bias: Tensor | None, rows: Tensor, result: Tensor) -> None:
        stage = ProductStage((weight.detach(),), torch.zeros(len(weight)) if bias is None else bias.clone())
        self.add_stage(stage, [rows], result, is_pure=True)

    def finish(self, *, is_eager: bool) -> LayerStack:
        """The layers then let go of their weights, and hand their calls to the stack."""
        if self._hidden is None:
            raise LoweringError("has layers that the example does not reach")
        result = self.graph.pack(self.cells(self._rows[self._hidden]))
        fuse(self.graph, result)
        self.graph.nodes = find_needed(self.graph.nodes, result)
        places: list[tuple[int, Place]] = []
        for at, node in enumerate(self.graph.nodes):
            if isinstance(node.work, InputStage):
                self.graph.nodes[at] = replace(node, work=InputStage(len(places)))
                places.append(self._places[node.work.number])
        program = LayerProgram(self._native, build_program(self.graph, result))
        if not program.attentions:
            raise LoweringError("has no attention")
        stack = LayerStack(program, self._calls, places, is_eager=is_eager)
        for layer in self._layers:
            for held in (layer._modules, layer._parameters, layer._forward_hooks, layer._forward_pre_hooks):
                held.clear()
            layer.forward = stack.take_call
            del vars(layer)["handrail_trace"]
        del vars(self._layers)["handrail_trace"]
        return stack

    def _run_layer(self, forward: Any, names: Sequence[str], *args: Any, **kwargs: Any) -> object:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        if self._hidden is None:
            self._hidden = arguments[names[0]]
        if arguments[names[0]] is not self._hidden or self._hidden.dim() != 3:
            raise LoweringError("computes between its layers")
        traced = self._take_rows(arguments, self._hidden.shape[:2])
        with RefusingReads(self), self:
            result = forward(**traced)
        self._rows[self._hidden] = result if isinstance(result, Tensor) else result[0]
        self._calls.append(describe_call(names, arguments, result))
        return self._calls[-1].answer(self._hidden)

    def _take_rows(self, arguments: Mapping[str, Any], shape: torch.Size) -> dict[str, Any]:
        for place, tensor in list_tensors(arguments):
            if tensor.shape[:2] not in (shape, (1, shape[1])):
                raise LoweringError(f"gives its layers a '{place[0]}' that has no row for each token")
            if tensor not in self._rows:
                self._rows[tensor] = tensor[:1, :TRACED_ROWS].clone(memory_format=torch.contiguous_format)
                self.add_stage(InputStage(len(self._places)), [], self._rows[tensor][0], is_pure=True)
                self._places.append((len(self._calls), place))
        return {name: self._exchange(one) for name, one in arguments.items()}

    def _exchange(self, value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(self._exchange, value))
        return self._rows[value] if isinstance(value, Tensor) else value

    def _attend(self, form: AttentionForm, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, heads, rows, size] -> [1, rows, heads, size]"""
        qkv = torch.cat([one[0].transpose(0, 1) for one in (query, key, value)], dim=1)
        with self.paused():
            kernel = self._native.sequence_attention(
                form.heads, form.layer, causal=form.causal, is_exact=True
            )
            mixed = torch.zeros(1, TRACED_ROWS, form.heads.query_count, form.heads.size)
            self.add_stage(SequenceStage(form, kernel), [qkv], mixed[0], is_pure=True)
        return mixed

"""Lowers a step of transformers' modules to one list of tasks for the CPU kernels, with no Python between.

One traced step gives the program, whatever the model's code is called and however it is arranged. A second
step must bear it out. A model for which either fails stays on its modules.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, cast

import torch
from torch import Tensor

from handrail.engine.models.decoder import PackedBatch
from handrail.engine.models.lowering.graph import LoweringError
from handrail.engine.models.lowering.program import StepProgram, build_program
from handrail.engine.models.lowering.stages import (
    ExpertStage,
    InputStage,
    LookUpStage,
    Rows,
    Stage,
    StepArguments,
    TaskQueue,
    as_tensor,
)
from handrail.engine.models.lowering.trace import RefusingReads, StepTracer
from handrail.engine.models.lowering.watch import run_watched, sample_batch
from handrail.engine.models.modules.decoder import ModuleDecoder
from handrail.engine.models.modules.step import StateStep, by_row, forms_of
from handrail.engine.models.projection import among_rows, gather_updates
from handrail.engine.ops.devices import take_rows
from handrail.engine.ops.interface import Attention
from handrail.engine.ops.native import NativeOps
from handrail.engine.ops.native_experts import FusedExperts

_TOLERANCE = 1e-4  # of a row's length


@dataclass(frozen=True, slots=True)
class LoweredStep:
    decoder: ModuleDecoder
    program: StepProgram  # from the model's arguments to the output layer's input
    forms: Mapping[str, torch.Size]  # of the arguments, less the axis of the rows
    after_output: Sequence[Callable[[Tensor], Tensor]]

    def __call__(
        self, batch: PackedBatch, attentions: Sequence[Attention], states: StateStep | None
    ) -> Iterator[Tensor] | None:
        if batch.pictures or forms_of(inputs := self.decoder.describe_step(batch)) != self.forms:
            return None
        hidden = self.compute_hidden(batch, inputs, attentions, states)
        if not batch.wanted:
            return iter(())
        adapted = among_rows(batch.adapted, batch.wanted)
        return map(self.finish, self.decoder.logits_by_row(take_rows(hidden, batch.wanted), adapted))

    def compute_hidden(
        self,
        batch: PackedBatch,
        inputs: Mapping[str, Tensor],
        attentions: Sequence[Attention],
        states: StateStep | None,
    ) -> Tensor:
        decoder = self.decoder
        arguments = StepArguments(
            batch,
            [by_row(inputs[one]) for one in self.forms],
            attentions,
            states and states.recurrence,
            [states.take(shape) for shape in decoder.state_shapes] if states else (),
            gather_updates(batch.adapted, len(batch.tokens)),
        )
        return self.program(cast(NativeOps, decoder.ops).run_tasks, arguments)

    def finish(self, logits: Tensor) -> Tensor:
        """A row at a time, as torch's result may depend on where in a tensor a number stands."""
        return reduce(lambda row, change: change(row), self.after_output, logits)


@torch.inference_mode()
def lower(decoder: ModuleDecoder) -> None:
    """Its description tells the outcome."""
    try:
        if decoder.length_cache is not None:
            raise LoweringError("asks its cache for its length")
        step = _trace(decoder)
        _prove(step)
    except Exception as error:  # a rule may be given arguments that it does not know
        reason = error if isinstance(error, LoweringError) else f"cannot be traced ({type(error).__name__})"
        decoder.description += f" (not lowered: the model {reason})"
        return
    decoder.lowered, decoder.description = step, f"{decoder.description} (lowered)"
    experts = (one.stage.experts for one in step.program.stages if isinstance(one.stage, ExpertStage))
    is_all_ours = decoder.short_tokens is None and all(isinstance(one, FusedExperts) for one in experts)
    decoder.is_batch_invariant = is_all_ours  # LongRoPE and the other experts compute in torch


def _trace(decoder: ModuleDecoder) -> LoweredStep:
    tracer, batch, results = StepTracer(decoder.ops), sample_batch([3, 4], [1, 2]), []
    inputs = decoder.describe_step(batch)
    for number, tensor in enumerate(inputs.values()):
        tracer.add_stage(InputStage(number), [], by_row(tensor), is_pure=True)

    def watch(stage: Stage, sources: Sequence[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        with tracer.paused():
            tracer.add_stage(stage, sources, result := compute(), is_pure=False)
        return result

    def entered_table(module: object, arguments: Any) -> None:
        tracer.is_paused = True

    def left_table(module: object, arguments: Any, hidden: Tensor) -> None:
        if arguments[0].shape != (1, len(batch.tokens)):
            raise LoweringError("embeds other tokens than it is given")
        stage = LookUpStage(lambda batch, ids: decoder.embed_step(batch, ids.T))
        tracer.add_stage(stage, arguments, hidden, is_pure=True)
        tracer.is_paused = False

    def entered_output(module: object, arguments: Any) -> None:
        results.append(tracer.graph.pack(tracer.cells(arguments[0])))
        tracer.is_paused = True

    def left_output(module: object, arguments: Any, logits: Tensor) -> None:
        tracer.is_paused, tracer.logits = False, logits

    with (
        decoder.table.register_forward_pre_hook(entered_table),
        decoder.table.register_forward_hook(left_table),
        decoder.head.register_forward_pre_hook(entered_output),
        decoder.head.register_forward_hook(left_output),
        RefusingReads(tracer),
        tracer,
    ):
        run_watched(decoder, batch, inputs, watch)
    if any(table is decoder.embeddings for table in tracer.tables):  # an adapter's own would be passed by
        raise LoweringError("reads its embeddings in its own code")
    return LoweredStep(decoder, build_program(tracer.graph, *results), forms_of(inputs), tracer.after_output)


def _prove(step: LoweredStep) -> None:
    """Each kernel must get what the modules give it. It then answers as it did them, so no error grows."""
    decoder, calls, outputs = step.decoder, [], []
    last = decoder.context_tokens - 1
    tokens = [decoder.vocabulary_size * share // 7 for share in range(1, 6)]
    batch = sample_batch(tokens, [0, last, last // 2, 1, last // 3])

    def watch(stage: Stage, sources: Sequence[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        calls.append((stage, [one.clone() for one in sources], result := compute()))
        return result.clone()

    with decoder.head.register_forward_hook(lambda _, given, own: outputs.extend([given[0], own[0].clone()])):
        logits = run_watched(decoder, batch, decoder.describe_step(batch), watch)
    stages = [
        one if one.is_pure else one._replace(stage=partial(_compare, one.stage, *calls.pop(0)))
        for one in step.program.stages
    ]
    checked = replace(step, program=replace(step.program, stages=stages))
    _require_close(checked.compute_hidden(batch, decoder.describe_step(batch), (), None), outputs[0])
    _require_close(torch.stack([step.finish(row) for row in outputs[1]]), logits)


def _compare(
    stage: Stage,
    called: Stage,
    expected: list[Tensor],
    answer: Tensor,
    queue: TaskQueue,
    result: Rows,
    *rows: Rows,
) -> None:
    if stage != called:
        raise LoweringError("takes another path in another step")
    queue.finish()
    given = [*map(as_tensor, rows)]
    if isinstance(stage, ExpertStage):  # a router may list its choices in any order
        for sources in (given, expected):
            sources[1], order = sources[1].sort()
            sources[2] = sources[2].gather(1, order)
    for pair in zip(given, expected, strict=True):
        _require_close(*pair)
    as_tensor(result).copy_(answer.reshape(result.shape))


def _require_close(rows: Tensor, expected: Tensor) -> None:
    expected = expected.reshape(rows.shape).float()
    if not ((rows - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all():
        raise LoweringError("computes something else than its trace")

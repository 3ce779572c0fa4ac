"""Puts a pipeline's model on the engine, if that takes it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import EMBEDDING_TASKS
from handrail.core.specs import Weights
from handrail.engine.encoders import build_encoder
from handrail.engine.ops import choose_ops, describe_ops
from handrail.targets.tasks import without_languages
from handrail.worker.runtimes.pipeline.call_threads import CallThreads
from handrail.worker.runtimes.pipeline.checkpoint import Checkpoint
from handrail.worker.runtimes.pipeline.seq2seq_loop import Seq2SeqLoop
from handrail.worker.runtimes.pipeline.steps import Compute, StepLoop

# Their pipelines call the model once for each input, and read only its last hidden states.
_ENCODER_TASKS = {
    *EMBEDDING_TASKS,
    "text-ranking",
    "text-classification",
    "token-classification",
    "fill-mask",
    "zero-shot-classification",
    "feature-extraction",
    "question-answering",
    "image-classification",
    "image-feature-extraction",
    "zero-shot-image-classification",
}
_SEQ2SEQ_TASKS = ("automatic-speech-recognition", "summarization", "translation")


@dataclass(frozen=True, slots=True)
class LoadedPipeline:
    pipeline: Any  # what its task is given
    model: Any  # the module that holds all of its weights
    tokenizer: Any  # None if it reads no text, or any length
    config: Any
    details: dict[str, str]  # for the start-up summary
    stop: Callable[[], None] | None = None  # of its engine. Without one, calls go one at a time.
    never_waits: bool = False  # its task answers every record with a Pending


class SharedEncoder:
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        """Raises an error with the code UNSUPPORTED, with the reason, if the engine does not take it."""
        if checkpoint.task not in _ENCODER_TASKS:
            raise HandrailError(f"The engine does not do {checkpoint.task}.", ErrorCode.UNSUPPORTED)
        if model is None or model.config.is_encoder_decoder:
            raise HandrailError("It is not one encoder.", ErrorCode.UNSUPPORTED)
        ops = choose_ops(checkpoint.weights, str(checkpoint.device))
        self.encoder = build_encoder(model, ops)
        self.steps = StepLoop(torch.get_num_threads())
        self.details = describe_ops(ops, stored_quantised=False) | {"layers": self.encoder.description}

    def start(self, threads: CallThreads) -> None:
        """From now on, a call that reaches the model's layers waits there for a shared step."""
        for stack in self.encoder.stacks:
            stack.run = partial(self._run, threads, stack.compute)
        self.steps.start()

    def _run(self, threads: CallThreads, compute: Compute, sequences: list[Any]) -> Any:
        if threads.call is None:  # this is the step
            return compute(sequences)
        sizes = [sequence.length for sequence in sequences]
        return threads.wait(self.steps.submit(threads.call, compute, sequences, sizes))


def place_pipeline(pipeline: Any, checkpoint: Checkpoint, threads: CallThreads) -> LoadedPipeline:
    """`pipeline` is one of transformers', or stands for one."""
    tokenizer, config = getattr(pipeline, "tokenizer", None), pipeline.model.config
    try:
        if without_languages(checkpoint.task) in _SEQ2SEQ_TASKS:
            ops = choose_ops(checkpoint.weights, str(checkpoint.device))
            (loop := Seq2SeqLoop(pipeline.model, ops, threads)).start()
            details = describe_ops(ops, stored_quantised=False)
            return LoadedPipeline(pipeline, pipeline.model, tokenizer, config, details, loop.stop)
        shared = SharedEncoder(pipeline.model, checkpoint)
    except HandrailError as refusal:
        details = stay_on_transformers(pipeline.model, checkpoint, refusal)
        return LoadedPipeline(pipeline, pipeline.model, tokenizer, config, details)
    pipeline.model = shared.encoder.model
    shared.start(threads)
    return LoadedPipeline(pipeline, pipeline.model, tokenizer, config, shared.details, shared.steps.stop)


def stay_on_transformers(model: Any, checkpoint: Checkpoint, refusal: HandrailError) -> dict[str, str]:
    """The lines of the start-up summary."""
    if refusal.code is not ErrorCode.UNSUPPORTED:
        raise refusal
    if checkpoint.weights not in (Weights.AUTO, Weights.EXACT):
        runs = f"This model runs on transformers, as {refusal.clause}"
        message = f"{runs}; there --weights {checkpoint.weights.value} does not apply."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    details = {"ops": f"transformers, one request at a time, as {refusal.clause}"}
    if (weight := next(model.parameters(), None)) is not None:
        details["weights"] = str(weight.dtype).removeprefix("torch.")
    return details

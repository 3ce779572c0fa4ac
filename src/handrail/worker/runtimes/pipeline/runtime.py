"""A pipeline, run as a built-in handler."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Embeddings, Event
from handrail.core.model import EMBEDDING_TASKS
from handrail.core.requests import EmbeddingRequest
from handrail.core.runtime import Call
from handrail.core.specs import PipelineSpec
from handrail.engine.engine import TooLongError
from handrail.engine.ops.devices import find_device
from handrail.media.decoders import Decoders
from handrail.media.fetching import Fetcher
from handrail.media.network import NetworkAccess
from handrail.targets.remote_code import trusts_remote_code
from handrail.targets.tasks import without_languages
from handrail.worker.runtimes.handler.runtime import HandlerRuntime
from handrail.worker.runtimes.pipeline import (
    audio_tasks,
    question_answering,
    seq2seq_tasks,
    text_tasks,
    vision_tasks,
)
from handrail.worker.runtimes.pipeline.checkpoint import Checkpoint
from handrail.worker.runtimes.pipeline.loading import load_transformers_pipeline
from handrail.worker.runtimes.pipeline.media import MediaReader
from handrail.worker.runtimes.pipeline.queries import Task, read_query

_Embedder = Callable[[EmbeddingRequest], Embeddings]
_TEXT_TASKS = {**text_tasks.TASKS, **question_answering.TASKS, **seq2seq_tasks.TASKS}


class PipelineRuntime(HandlerRuntime):
    def __init__(
        self,
        checkpoint: Checkpoint,
        task: Task,
        pipeline: Any,
        embed: _Embedder | None = None,
        *,
        fetcher: Fetcher,
        is_shortened: bool,
    ) -> None:
        """`is_shortened`: --max-total-tokens is less than the model reads."""
        # Not the task's own name, for which a handler's base64 is decoded before `MediaReader` sees it.
        kind = "audio" if checkpoint.task in audio_tasks.TASKS else ""
        super().__init__(self._run_task, checkpoint.limits, task=kind, decodes_images=False)
        self.details = {"task": checkpoint.task, "device": str(checkpoint.device)}
        self._pipeline_task = task
        self._pipeline = pipeline
        self._embed = embed
        self._is_shortened = is_shortened
        self._decoders = Decoders(checkpoint.limits, max_children=1)
        self._fetcher = fetcher
        self._call: Call | None = None

    def close(self) -> None:
        self._decoders.close()
        super().close()

    def _answer(self, call: Call) -> Event | None:
        self._call = call
        try:
            if isinstance(call.request, EmbeddingRequest):
                assert self._embed
                embeddings = self._embed(call.request)
                call.count_tokens(prompt=embeddings.prompt_tokens)
                return embeddings
            return super()._answer(call)
        except TooLongError as error:
            remedy = " That limit is --max-total-tokens." if self._is_shortened else ""
            raise HandrailError(error.message + remedy, ErrorCode.TOO_LONG) from error
        finally:
            self._call = None

    def _run_task(self, data: dict[str, Any]) -> Any:
        assert self._call
        media = MediaReader(self._decoders, self._fetcher, self._call)
        return self._pipeline_task.answer(self._pipeline, read_query(self._pipeline_task, data, media))


def load_pipeline(spec: PipelineSpec) -> PipelineRuntime:
    checkpoint = Checkpoint(
        Path(spec.folder), spec.task, find_device(spec.options.device), trusts_remote_code(), spec.limits
    )
    max_tokens = spec.limits.max_total_tokens
    transformers.logging.disable_progress_bar()
    fetcher, name = Fetcher(spec.options.fetching, NetworkAccess()), without_languages(spec.task)
    if task := {**_TEXT_TASKS, **vision_tasks.TASKS, **audio_tasks.TASKS}.get(name):
        with checkpoint.loading():
            pipeline = load_transformers_pipeline(checkpoint)
        is_shortened = name in _TEXT_TASKS and text_tasks.shorten_context(pipeline, max_tokens)
        return PipelineRuntime(checkpoint, task, pipeline, fetcher=fetcher, is_shortened=is_shortened)
    from handrail.worker.runtimes.pipeline import sentence_tasks  # its library takes seconds to import

    with checkpoint.loading():
        model = sentence_tasks.load_sentence_model(checkpoint)
    embed = partial(sentence_tasks.embed, model) if spec.task in EMBEDDING_TASKS else None
    is_shortened = sentence_tasks.shorten_context(model, max_tokens)
    return PipelineRuntime(
        checkpoint, sentence_tasks.TASKS[spec.task], model, embed, fetcher=fetcher, is_shortened=is_shortened
    )

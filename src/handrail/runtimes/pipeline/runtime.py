"""A pipeline, run as a built-in handler."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from handrail.core.errors import HandrailError
from handrail.core.events import Embeddings
from handrail.core.model import EMBEDDING_TASKS
from handrail.core.requests import EmbeddingRequest, HandlerRequest
from handrail.core.runtime import Call
from handrail.core.specs import PipelineSpec
from handrail.engine.ops.devices import find_device
from handrail.media.decoders import Decoders
from handrail.runtimes.handler.runtime import HandlerRuntime
from handrail.runtimes.handler.signatures import detect_media_type
from handrail.runtimes.pipeline import pictures, sounds, texts
from handrail.runtimes.pipeline.checkpoint import Checkpoint, read_trust
from handrail.runtimes.pipeline.loading import load_transformers_pipeline
from handrail.runtimes.pipeline.media import MediaReader
from handrail.runtimes.pipeline.queries import Task, read_query

_Embedder = Callable[[EmbeddingRequest], Embeddings]


class PipelineRuntime:
    def __init__(
        self, checkpoint: Checkpoint, task: Task, pipeline: Any, embed: _Embedder | None = None
    ) -> None:
        self.details = {"task": checkpoint.task, "device": str(checkpoint.device)}
        self._task = task
        self._pipeline = pipeline
        self._embed = embed
        self._sees = checkpoint.task in pictures.TASKS
        self._decoders = Decoders(max_children=1)
        self._call: Call | None = None
        # Not the task's own name, for which a handler's audio must be bare base64 and a data URL is refused.
        self._handler = HandlerRuntime(self._answer, task="audio" if checkpoint.task in sounds.TASKS else "")

    def execute(self, calls: Sequence[Call]) -> None:
        for call in calls:
            if isinstance(call.request, HandlerRequest):
                if self._sees:
                    call.request = _keep_image_encoded(call.request)
                self._call = call
                self._handler.execute([call])
                self._call = None
                continue
            assert isinstance(call.request, EmbeddingRequest)
            assert self._embed
            try:
                call.finish(self._embed(call.request))
            except HandrailError as error:
                call.fail(error)

    def close(self) -> None:
        self._decoders.close()
        self._handler.close()

    def _answer(self, data: dict[str, Any]) -> Any:
        media = MediaReader(self._decoders, lambda: bool(self._call and self._call.cancelled))
        return self._task.answer(self._pipeline, read_query(self._task, data, media))


def load_pipeline(spec: PipelineSpec) -> PipelineRuntime:
    checkpoint = Checkpoint(Path(spec.folder), spec.task, find_device(spec.device), read_trust())
    transformers.logging.disable_progress_bar()
    if task := {**texts.TASKS, **pictures.TASKS, **sounds.TASKS}.get(spec.task):
        with checkpoint.loading():
            return PipelineRuntime(checkpoint, task, load_transformers_pipeline(checkpoint))
    from handrail.runtimes.pipeline import sentences  # its library takes seconds to import

    with checkpoint.loading():
        model = sentences.load_sentence_model(checkpoint)
    embed = partial(sentences.embed, model) if spec.task in EMBEDDING_TASKS else None
    return PipelineRuntime(checkpoint, sentences.TASKS[spec.task], model, embed)


def _keep_image_encoded(request: HandlerRequest) -> HandlerRequest:
    """A handler's image body is decoded in the worker itself; as base64, it reaches the guarded decoder."""
    label = request.content_type.strip().lower()
    if not (label.startswith("image/") or (detect_media_type(request.body) or "").startswith("image/")):
        return request
    body = b'{"inputs":"%s"}' % base64.b64encode(request.body)
    return replace(request, body=body, content_type="application/json")

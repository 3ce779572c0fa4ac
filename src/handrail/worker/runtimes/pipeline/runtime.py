"""A pipeline, run as a built-in handler. On the engine it holds many calls open, and otherwise one."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event, HandlerResult
from handrail.core.requests import (
    ClassifyRequest,
    EmbeddingRequest,
    HandlerRequest,
    RankRequest,
    Request,
    TranscriptionRequest,
)
from handrail.core.runtime import Call
from handrail.core.specs import PipelineSpec
from handrail.engine.engine import TooLongError
from handrail.engine.ops.devices import find_device
from handrail.media.decoders import Decoders
from handrail.media.fetching import Fetcher
from handrail.media.network import NetworkAccess
from handrail.targets.remote_code import trusts_remote_code
from handrail.targets.tasks import without_languages
from handrail.worker.faults import failure_for
from handrail.worker.runtimes.generate.loaded_weights import unmap_weights
from handrail.worker.runtimes.handler.runtime import HandlerRuntime
from handrail.worker.runtimes.pipeline import (
    audio_tasks,
    question_answering,
    seq2seq_tasks,
    text_tasks,
    vision_tasks,
)
from handrail.worker.runtimes.pipeline.call_threads import CallThreads
from handrail.worker.runtimes.pipeline.checkpoint import Checkpoint
from handrail.worker.runtimes.pipeline.engines import LoadedPipeline, place_pipeline
from handrail.worker.runtimes.pipeline.lengths import limit_context, token_limit
from handrail.worker.runtimes.pipeline.loading import load_transformers_pipeline
from handrail.worker.runtimes.pipeline.media import LongAudioError, MediaReader
from handrail.worker.runtimes.pipeline.queries import Pending, Query, Task, read_query

_TEXT_TASKS = {**text_tasks.TASKS, **question_answering.TASKS, **seq2seq_tasks.TASKS}
_MEDIA_TASKS = {**vision_tasks.TASKS, **audio_tasks.TASKS}
_SMALL_CHARACTERS = 2**14
_SMALL_AUDIO_BYTES = 2**20
_ITEM_CHARACTERS = 64  # what an item costs besides its text
# transformers warns of how its own Whisper calls `generate()`, and of a stored setting that it does not use.
_IDLE_WARNINGS = {
    "generation.utils": ("Passing `generation_config` together with", "Both `max_new_tokens`"),
    "tokenization_utils_tokenizers": ("Ignoring clean_up_tokenization_spaces",),
}


class PipelineRuntime:
    def __init__(self, spec: PipelineSpec, task: Task, loaded: LoadedPipeline, threads: CallThreads) -> None:
        self.details = {"task": spec.task, **loaded.details}
        self._spec, self._task, self._loaded, self._threads = spec, task, loaded, threads
        self._decoders = Decoders(spec.limits, max_children=2)
        self._fetcher = Fetcher(spec.options.fetching, NetworkAccess())
        self._is_shortened = False  # --max-total-tokens is less than the model reads
        if (tokenizer := loaded.tokenizer) is not None and spec.task not in _MEDIA_TASKS:
            self._is_shortened = limit_context(tokenizer, loaded.config, spec.limits.max_total_tokens)
            self.details |= {"context": f"{limit} tokens"} if (limit := token_limit(tokenizer)) else {}

    def execute(self, calls: Sequence[Call]) -> None:
        for call in calls:
            is_large = self._is_large(call.request)
            is_quick = self._loaded.never_waits and not (is_large or isinstance(call.request, HandlerRequest))
            work = partial(self._end, call, partial(self._answer, call, waits=not is_quick))
            if is_quick or not self._loaded.stop:
                self._threads.run(call, work)
            else:
                self._threads.submit(call, work, is_large=is_large)

    def close(self) -> None:
        self._threads.close()
        if self._loaded.stop:
            self._loaded.stop()
        self._decoders.close()

    def _is_large(self, request: Request) -> bool:
        if isinstance(request, TranscriptionRequest):  # any other may name a URL
            return len(request.audio) > _SMALL_AUDIO_BYTES
        return self._spec.task in _MEDIA_TASKS or _measure(request) > _SMALL_CHARACTERS

    def _end(self, call: Call, answer: Callable[[], Event | None]) -> None:
        """`answer` gives None if it has left the end to the engine's thread."""
        try:
            if (event := answer()) is not None:
                call.finish(event)
        except LongAudioError:
            self._threads.submit(call, partial(self._end, call, answer), is_large=True)
        except TooLongError as error:
            remedy = " That limit is --max-total-tokens." if self._is_shortened else ""
            call.fail(HandrailError(error.message + remedy, ErrorCode.TOO_LONG))
        except Exception as error:
            call.fail(failure_for(error, call))

    def _answer(self, call: Call, *, waits: bool) -> Event | None:
        self._threads.check_wanted()
        media = MediaReader(self._decoders, self._fetcher, call, self._threads)
        query = Query(call.request, {}, media, self._threads, call)
        if isinstance(call.request, HandlerRequest):
            return self._answer_body(query)
        answer = self._task.records[type(call.request)](self._loaded.pipeline, query)
        if not isinstance(answer, Pending):
            return answer
        if waits:
            return answer.finish(self._threads.wait(answer.rows))
        finish = answer.finish
        answer.rows.add_done_callback(lambda rows: self._end(call, lambda: finish(rows.result())))
        return None

    def _answer_body(self, query: Query) -> Event:
        def run_task(data: dict[str, Any]) -> Any:
            query.inputs, query.options = read_query(self._task, data)
            return self._task.answer(self._loaded.pipeline, query)

        # Not the task's own name, for which a handler's base64 is decoded before `MediaReader` sees it.
        kind = "audio" if self._spec.task in audio_tasks.TASKS else ""
        handler = HandlerRuntime(run_task, self._spec.limits, task=kind, decodes_images=False)
        result = handler.answer(query.call)
        assert isinstance(result, HandlerResult)
        return replace(result, truncated=len(query.cut))


def _measure(request: Request) -> int:
    """About how many characters it has the model read."""
    match request:
        case HandlerRequest():
            return len(request.body)
        case EmbeddingRequest(texts):
            return sum(map(len, texts)) + len(texts) * _ITEM_CHARACTERS
        case RankRequest(question, texts):
            return sum(map(len, texts)) + len(texts) * (len(question) + _ITEM_CHARACTERS)
        case ClassifyRequest(inputs):
            return sum(len(text) + _ITEM_CHARACTERS for texts in inputs for text in texts)
    return 0


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_IDLE_WARNINGS[record.name.removeprefix("transformers.")])


def load_pipeline(spec: PipelineSpec) -> PipelineRuntime:
    device, threads = find_device(spec.options.device), CallThreads()
    checkpoint = Checkpoint(
        Path(spec.folder), spec.task, device, spec.options.weights, trusts_remote_code(), spec.limits
    )
    transformers.logging.disable_progress_bar()
    for module in _IDLE_WARNINGS:
        logging.getLogger(f"transformers.{module}").addFilter(_is_worth_logging)
    if task := {**_TEXT_TASKS, **_MEDIA_TASKS}.get(without_languages(spec.task)):
        with checkpoint.loading():
            loaded = place_pipeline(load_transformers_pipeline(checkpoint), checkpoint, threads)
    else:
        # Their library takes seconds to import.
        from handrail.worker.runtimes.pipeline import sentence_loading, sentence_tasks

        task = sentence_tasks.TASKS[spec.task]
        with checkpoint.loading():
            loaded = sentence_loading.load_sentence_model(checkpoint, threads)
    unmap_weights(loaded.model)  # only now, so that no matrix is copied before it is packed
    loaded.details["device"] = str(device)
    return PipelineRuntime(spec, task, loaded, threads)

"""The tasks that read or make audio."""

import io
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import numpy
from msgspec import Meta

from handrail.core.errors import ErrorCode, HandrailError
from handrail.worker.runtimes.pipeline.generation import GENERATION, take_generation
from handrail.worker.runtimes.pipeline.media import each
from handrail.worker.runtimes.pipeline.queries import (
    Count,
    Options,
    Query,
    Task,
    Template,
    Word,
    Words,
    convert,
    one_or_all,
)
from handrail.worker.runtimes.pipeline.text_tasks import Activation

_AUDIO = ("audio", "audios", "inputs")
_CHUNK_S = 30
_Speech = Annotated[str, Meta(min_length=1, max_length=4096)]


def _listen(pipeline: Any, query: Query) -> Any:
    rate_hz = pipeline.feature_extractor.sampling_rate
    sounds = [query.media.sound(item, rate_hz) for item in each(query.inputs)]
    return one_or_all(query.inputs, query.map(lambda sound: pipeline(sound, **query.options), sounds))


def _transcribe(pipeline: Any, query: Query) -> Any:
    options = dict(query.options)
    generation = take_generation(pipeline.model, options) | _take_prompt(pipeline.model, options)
    if pipeline.type == "seq2seq_whisper":
        options = {"chunk_length_s": _CHUNK_S, "ignore_warning": True, **options}
        if generation.get("do_sample"):  # Whisper samples only when it is given a temperature
            generation.setdefault("temperature", 1.0)
    if "stride_length_s" in options and options["stride_length_s"] > options.get("chunk_length_s", 0) / 3:
        raise HandrailError("'stride_length_s' may be at most a third of 'chunk_length_s'.")
    with _without_default_language(pipeline.model):
        return _listen(pipeline, replace(query, options={**options, **generation}))


@contextmanager
def _without_default_language(model: Any) -> Iterator[None]:
    """Given no language, transformers takes the generation config's, so a request's null would not detect."""
    config = vars(getattr(model, "generation_config", SimpleNamespace()))
    default = {"language": config.pop("language")} if "language" in config else {}
    try:
        yield
    finally:
        config.update(default)


def _take_prompt(model: Any, options: Options) -> Options:
    """A multilingual Whisper detects the language, unless the request or its generation config names one."""
    given: Options = {name: options.pop(name) for name in ("language", "task") if name in options}
    config = getattr(model, "generation_config", None)
    if getattr(config, "is_multilingual", False):
        task = getattr(config, "task", None) or "transcribe"
        return {"language": getattr(config, "language", None), "task": task, **given}
    if any(given.values()):
        raise HandrailError("Only a multilingual Whisper takes 'language' and 'task'.", ErrorCode.UNSUPPORTED)
    return {}


def _speak(pipeline: Any, query: Query) -> bytes:
    text = convert(query.inputs, _Speech, "inputs")
    result = pipeline(text, generate_kwargs=take_generation(pipeline.model, query.options))
    samples = numpy.atleast_2d(result["audio"])  # [channels, time]
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(samples), 2, result["sampling_rate"], 0, "NONE", ""))
        writer.writeframes((samples.T.clip(-1, 1) * 32767).round().astype(numpy.int16).tobytes())
    return file.getvalue()


TASKS = {
    "audio-classification": Task(_listen, {"top_k": Count, "function_to_apply": Activation}, _AUDIO),
    "zero-shot-audio-classification": Task(
        _listen, {"candidate_labels": Word | Words, "hypothesis_template": Template}, _AUDIO
    ),
    "automatic-speech-recognition": Task(
        _transcribe,
        {
            "return_timestamps": bool | Literal["char", "word"],
            "return_language": bool,
            "chunk_length_s": Annotated[float, Meta(ge=1, le=600)],
            "stride_length_s": Annotated[float, Meta(ge=0)],
            "language": Word,
            "task": Literal["transcribe", "translate"],
            **GENERATION,
        },
        _AUDIO,
    ),
    "text-to-audio": Task(_speak, GENERATION, ("text_inputs", "text")),
}

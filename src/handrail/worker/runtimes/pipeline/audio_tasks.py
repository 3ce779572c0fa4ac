"""The tasks that read or make audio."""

import io
import wave
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, Literal

import numpy
from msgspec import Meta

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import TranscriptionRequest
from handrail.worker.runtimes.pipeline.generation import GENERATION, take_generation
from handrail.worker.runtimes.pipeline.media import each
from handrail.worker.runtimes.pipeline.queries import (
    CLASS_OPTIONS,
    ZERO_SHOT_OPTIONS,
    Options,
    Query,
    Task,
    Word,
    convert,
    one_or_all,
)
from handrail.worker.runtimes.pipeline.transcription import (
    WHISPER_CHUNKING,
    check_whisper,
    default_language,
    find_language,
    transcribe,
)

_AUDIO = ("audio", "audios", "inputs")
_CHUNKS_AT_ONCE = 16
_OPENING = 4  # Whisper's tokens for the start, the language, the task and the timestamps
_Speech = Annotated[str, Meta(min_length=1, max_length=4096)]


def _run_on_audio(pipeline: Any, query: Query) -> Any:
    rate_hz = pipeline.feature_extractor.sampling_rate
    sounds = [query.media.sound(item, rate_hz) for item in each(query.inputs)]
    return one_or_all(query.inputs, query.map(lambda sound: pipeline(sound, **query.options), sounds))


def _recognise(pipeline: Any, query: Query) -> Any:
    options = dict(query.options)
    options |= take_generation(pipeline.model, options) | _take_prompt(pipeline, options)
    if is_whisper := pipeline.type == "seq2seq_whisper":
        options = _complete_for_whisper(pipeline, options)
    if "stride_length_s" in options and options["stride_length_s"] > options.get("chunk_length_s", 0) / 3:
        raise HandrailError("'stride_length_s' may be at most a third of 'chunk_length_s'.")
    if not is_whisper:
        return _run_on_audio(pipeline, replace(query, options=options))
    return one_or_all(query.inputs, _read_chunks(pipeline, query, options))


def _complete_for_whisper(pipeline: Any, given: Options) -> Options:
    options = WHISPER_CHUNKING | given
    if options["chunk_length_s"] > (most_s := pipeline.feature_extractor.chunk_length):
        raise HandrailError(f"'chunk_length_s' may be at most {most_s}, as Whisper hears no more at once.")
    if options.get("max_new_tokens", 0) > (most := pipeline.model.config.max_target_positions - _OPENING):
        raise HandrailError(f"'max_new_tokens' may be at most {most} for this model.")
    if options.get("return_timestamps") == "char":
        raise HandrailError("Whisper times words and segments, and not characters.", ErrorCode.UNSUPPORTED)
    if options.get("do_sample"):
        if options.get("num_beams", 1) > 1:
            raise HandrailError("Whisper either samples or searches with 'num_beams'.", ErrorCode.UNSUPPORTED)
        options.setdefault("temperature", 1.0)  # it samples only when it is given one
    return options


def _read_chunks(pipeline: Any, query: Query, options: Options) -> list[Any]:
    """The pipeline's own three steps, but the chunks of all the clips go through the second together."""
    cutting, generation, merging = pipeline._sanitize_parameters(**options)
    sounds = [
        query.media.sound(item, pipeline.feature_extractor.sampling_rate) for item in each(query.inputs)
    ]
    chunks = (
        (at, chunk) for at, sound in enumerate(sounds) for chunk in pipeline.preprocess(sound, **cutting)
    )
    outputs: list[list[Any]] = [[] for _ in sounds]
    while some := list(islice(chunks, _CHUNKS_AT_ONCE)):
        for at, output in query.map(lambda one: (one[0], pipeline.forward(one[1], **generation)), some):
            outputs[at].append(output)
    return [pipeline.postprocess(own, **merging) for own in outputs]


def _take_prompt(pipeline: Any, options: Options) -> Options:
    """A multilingual Whisper detects the language, unless the request or its generation config names one."""
    given: Options = {name: options.pop(name) for name in ("language", "task") if name in options}
    config = getattr(pipeline.model, "generation_config", None)
    if is_whisper := pipeline.type == "seq2seq_whisper":
        times_words = options.get("return_timestamps") == "word"
        check_whisper(config, translates=given.get("task") == "translate", times_words=times_words)
    if getattr(config, "is_multilingual", False):
        task = getattr(config, "task", None) or "transcribe"
        language = given.get("language", default_language(pipeline))
        return {"task": task, **given, "language": find_language(config, language)}
    if is_whisper:
        find_language(config, given.get("language"))  # refuses all but English
    elif any(given.values()):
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
    "audio-classification": Task(_run_on_audio, CLASS_OPTIONS, _AUDIO),
    "zero-shot-audio-classification": Task(_run_on_audio, ZERO_SHOT_OPTIONS, _AUDIO),
    "automatic-speech-recognition": Task(
        _recognise,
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
        {TranscriptionRequest: transcribe},
    ),
    "text-to-audio": Task(_speak, GENERATION, ("text_inputs", "text")),
}

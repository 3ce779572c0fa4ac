"""Answers a `TranscriptionRequest`, with what its model can do of it."""

from dataclasses import replace
from typing import Any

from torch import Tensor, cat
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TimedText, Transcript
from handrail.core.requests import TranscriptionRequest
from handrail.worker.runtimes.pipeline.queries import Options, Query
from handrail.worker.runtimes.pipeline.whisper_windows import read_windows

_CHUNK_S = 30
WHISPER_CHUNKING: Options = {"chunk_length_s": _CHUNK_S, "ignore_warning": True}
_PAUSE_S, _SEGMENT_S = 0.5, 7  # where a CTC model's words are parted


def transcribe(pipeline: Any, query: Query) -> Transcript:
    request: TranscriptionRequest = query.inputs
    config = getattr(pipeline.model, "generation_config", None)
    has_windows = pipeline.type == "seq2seq_whisper" and hasattr(config, "no_timestamps_token_id")
    options = _whisper_options(pipeline, query) if has_windows else _pipeline_options(pipeline, request)
    rate_hz = pipeline.feature_extractor.sampling_rate
    sound = query.media.sound(bytes(request.audio), rate_hz)
    if has_windows:
        return replace(read_windows(pipeline, query, sound, options), truncated=len(query.cut))
    result = pipeline(sound, **options)
    timed = ((one["text"], *one["timestamp"]) for one in result.get("chunks", ()))
    words = tuple(TimedText(text, float(start_s), float(end_s)) for text, start_s, end_s in timed)
    return Transcript(result["text"], len(sound) / rate_hz, "", tuple(_group_words(words)), words)


def default_language(pipeline: Any) -> str | None:
    """It leaves the generation config, where transformers would take it though a request asks to detect."""
    stored = vars(pipeline.model.generation_config).pop("language", None)
    language: str | None = vars(pipeline).setdefault("default_language", stored)
    return language


def find_language(config: Any, name: str | None) -> str | None:
    """Whisper's token for a code or an English name."""
    if not name:
        return None
    token = f"<|{TO_LANGUAGE_CODE.get(name.lower(), name.lower().strip('<|>'))}|>"
    known = getattr(config, "lang_to_id", ()) if getattr(config, "is_multilingual", False) else ["<|en|>"]
    _refuse({f"know the language {name[:64]!r}; give a code such as 'en'": token not in known})
    return token


def check_whisper(config: Any, *, translates: bool, times_words: bool) -> None:
    _refuse(
        {
            "translate": translates and not getattr(config, "is_multilingual", False),
            "time words, as its generation config has no 'alignment_heads'": (
                times_words and not hasattr(config, "alignment_heads")
            ),
        }
    )


def _refuse(lacking: dict[str, object]) -> None:
    if what := next(filter(lacking.get, lacking), None):
        raise HandrailError(f"This model does not {what}.", ErrorCode.UNSUPPORTED)


def _pipeline_options(pipeline: Any, request: TranscriptionRequest) -> Options:
    is_ctc, is_timed = pipeline.type == "ctc", request.times_segments or request.times_words
    _refuse(
        {
            "translate": request.translate,
            "take a 'language'": request.language,
            "take a 'prompt'": request.prompt,
            "take a 'temperature'": request.temperature,
            "give times, which verbose_json, srt and vtt need": is_timed and not is_ctc,
        }
    )
    if pipeline.type == "seq2seq_whisper":
        return WHISPER_CHUNKING
    return {"chunk_length_s": _CHUNK_S, "return_timestamps": "word"} if is_ctc else {}


def _group_words(words: tuple[TimedText, ...]) -> list[TimedText]:
    segments: list[TimedText] = []
    for word in words:
        last = segments[-1] if segments else None
        if last and word.start_s - last.end_s < _PAUSE_S and word.end_s - last.start_s <= _SEGMENT_S:
            segments[-1] = replace(last, text=f"{last.text} {word.text}", end_s=word.end_s)
        else:
            segments.append(word)
    return segments


def _whisper_options(pipeline: Any, query: Query) -> Options:
    request: TranscriptionRequest = query.inputs
    config = pipeline.model.generation_config
    stored = default_language(pipeline)
    token = find_language(config, request.language or stored)
    check_whisper(config, translates=request.translate, times_words=request.times_words)
    options: Options = {"num_beams": 1, "temperature": request.temperature}
    if getattr(config, "is_multilingual", False):
        options |= {"language": token, "task": "translate" if request.translate else "transcribe"}
    if request.prompt.strip():
        options["prompt_ids"] = _read_prompt(pipeline, query)
    return options | {"return_token_timestamps": request.times_words}


def _read_prompt(pipeline: Any, query: Query) -> Tensor:
    limit = pipeline.model.config.max_target_positions // 2
    try:
        ids: Tensor = pipeline.tokenizer.get_prompt_ids(query.inputs.prompt, return_tensors="pt")
    except ValueError as error:
        raise HandrailError(f"'prompt' is not valid. {error}") from error
    if len(ids) > limit:
        if query.inputs.stream:  # whose headers could not tell of the cut
            message = f"'prompt' has {len(ids)} tokens, and the model reads at most {limit}; send its end."
            raise HandrailError(message, ErrorCode.TOO_LONG)
        ids = cat([ids[:1], ids[1 - limit :]])  # its end, as at OpenAI, after the token that opens a prompt
        query.cut.add(0)
    return ids.to(pipeline.device)

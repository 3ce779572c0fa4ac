"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import html
import math
import zlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

import msgspec
import pysubs2
from msgspec import Meta
from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event, Text, TimedText, Transcript
from handrail.core.model import Catalog
from handrail.core.requests import TranscriptionRequest
from handrail.core.streams import ask, stream
from handrail.protocols.forms import read_upload
from handrail.protocols.generation.fields import Strict, convert
from handrail.protocols.http import EventStream, Json, PlainResponse, Request, json_response
from handrail.protocols.openai.answers import describe_error
from handrail.protocols.pipelines.roles import TRANSCRIBER, choose_pipeline
from handrail.protocols.pipelines.texts import mark_truncated

_HOSTED_NAME = "whisper-1"  # which many programs send, with no way to change it
_PLAIN_TEXT = b"text/plain; charset=utf-8"
_SUBTITLE_TYPES = {"srt": _PLAIN_TEXT, "vtt": b"text/vtt; charset=utf-8"}


class TranscriptionForm(Strict):
    file: Annotated[Any, Meta(extra_json_schema={"type": "string", "format": "binary"})]  # bytes, not base64
    model: str | None = None
    language: Annotated[str, Meta(max_length=64)] | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0.0
    timestamp_granularities: tuple[Literal["segment", "word"], ...] = ()
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"  # the server's choice, which it always is


async def answer_audio(catalog: Catalog, request: Request, *, translate: bool) -> Response:
    form = await _read_form(request)
    is_alias = form.model == _HOSTED_NAME and all(model.info.name != _HOSTED_NAME for model in catalog)
    model = choose_pipeline(catalog, request, TRANSCRIBER, None if is_alias else form.model)
    timed = _read_granularities(form)
    call = TranscriptionRequest(
        form.file,
        form.language,
        translate,
        form.prompt,
        form.temperature,
        times_segments="segment" in timed,
        times_words="word" in timed,
        stream=form.stream,
    )
    if not form.stream:
        transcript = await ask(model, call, Transcript)
        return mark_truncated(_render(transcript, call, form.response_format), transcript.truncated)
    events = stream(model, call)
    first = await anext(events)  # or the error that decides the status
    return EventStream(_stream(first, events), events, keep_alive=True)


async def _read_form(request: Request) -> TranscriptionForm:
    """An empty field counts as absent."""
    file, fields = await read_upload(request, "file")
    data: dict[str, Any] = {"file": file}
    for spelling, value in filter(lambda field: field[1], fields):
        if (name := spelling.removesuffix("[]")) == "timestamp_granularities":
            data.setdefault(name, []).append(value)
        elif data.setdefault(name, value) != value:
            raise HandrailError(f"The form has several values for '{name[:200]}'.")
    return convert(data, TranscriptionForm, from_text=True)


def _read_granularities(form: TranscriptionForm) -> tuple[str, ...]:
    if form.stream and form.response_format not in ("json", "text"):
        raise HandrailError("'stream' needs the response_format json or text.", ErrorCode.UNSUPPORTED)
    if form.response_format == "verbose_json":
        return form.timestamp_granularities or ("segment",)
    if "word" in form.timestamp_granularities:
        raise HandrailError("The times of words need the response_format verbose_json.")
    return ("segment",) if form.response_format in _SUBTITLE_TYPES else ()


def _render(transcript: Transcript, call: TranscriptionRequest, response_format: str) -> Response:
    text = transcript.text.strip()
    if response_format == "text":
        return PlainResponse(f"{text}\n".encode(), _PLAIN_TEXT)
    if response_format in _SUBTITLE_TYPES:
        subtitles = _write_subtitles(transcript.segments, response_format)
        return PlainResponse(subtitles.encode(), _SUBTITLE_TYPES[response_format])
    document: Json = {
        "text": text,
        "usage": {"type": "duration", "seconds": math.ceil(transcript.duration_s)},
    }
    if response_format == "verbose_json":
        document["task"] = "translate" if call.translate else "transcribe"
        document["language"] = "english" if call.translate else transcript.language
        document["duration"] = transcript.duration_s
    if call.times_segments:
        document["segments"] = [
            _describe_segment(index, one) for index, one in enumerate(transcript.segments)
        ]
    if call.times_words:
        document["words"] = [
            {"word": one.text.strip(), "start": one.start_s, "end": one.end_s} for one in transcript.words
        ]
    return json_response(document)


def _describe_segment(index: int, segment: TimedText) -> Json:
    encoded = segment.text.encode()
    return {
        "id": index,
        "seek": round(segment.start_s * 100),  # in Whisper's frames of 10 ms
        "start": segment.start_s,
        "end": segment.end_s,
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": segment.temperature,
        "avg_logprob": segment.mean_logprob,
        "compression_ratio": len(encoded) / len(zlib.compress(encoded)),
        "no_speech_prob": segment.no_speech_probability,
    }


def _write_subtitles(segments: tuple[TimedText, ...], kind: str) -> str:
    subtitles = pysubs2.SSAFile()
    for segment in segments:
        if text := " ".join(segment.text.split()):  # a blank line would end the cue
            start, end = round(segment.start_s * 1000), round(segment.end_s * 1000)
            shown = html.escape(text, quote=False) if kind == "vtt" else text  # WebVTT's text is markup
            subtitles.append(pysubs2.SSAEvent(start=start, end=end, text=shown))
    return subtitles.to_string(kind, keep_ssa_tags=True)  # or words in braces would be dropped


async def _stream(first: Event, rest: AsyncGenerator[Event, None]) -> AsyncGenerator[bytes, None]:
    """The deltas add up to the whole text, which has no space at either end."""
    event: Event | None = first
    heard = sent = ""
    try:
        while isinstance(event, Text | Transcript):
            heard = event.text if isinstance(event, Transcript) else heard + event.text
            if delta := heard.strip()[len(sent) :]:
                sent += delta
                yield msgspec.json.encode({"type": "transcript.text.delta", "delta": delta})
            event = await anext(rest, None)
        yield msgspec.json.encode({"type": "transcript.text.done", "text": heard.strip()})
    except HandrailError as error:
        yield msgspec.json.encode(describe_error(error))
    yield b"[DONE]"

"""Reads speech with Whisper as it was trained to, a window at a time.

A window begins where the last whole segment of the one before it ended, so no two texts have to be merged.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from handrail.core.events import Text, TimedText, Transcript
from handrail.worker.runtimes.pipeline.queries import Options, Query
from handrail.worker.runtimes.pipeline.seq2seq_loop import with_model

_FRAME_S = 0.01
# Whisper's own rule for silence, in which it would make words up.
_NO_SPEECH, _DOUBTFUL_LOGPROB = 0.6, -1.0
_EDGE_FRAMES = 100  # at a window's end, where a word may be cut in two
_SLACK_FRAMES, _PAUSE_FRAMES = 30, 9  # how far a timestamp may be from its pause, and how short that may be
_AS_QUIET = 0.1  # 4 dB, in the units of the features


@dataclass(frozen=True, slots=True)
class _Window:
    language: str | None  # as its token
    segments: list[dict[str, Any]]  # transformers', with times from the window's start
    logprobs: list[float]  # of the tokens that were written, the end included
    no_speech: float


def read_windows(pipeline: Any, query: Query, sound: Any, options: Options) -> Transcript:
    request, extractor, model = query.inputs, pipeline.feature_extractor, pipeline.model
    duration_s, frame_count = len(sound) / extractor.sampling_rate, len(sound) // extractor.hop_length
    is_long, size = len(sound) > extractor.n_samples, extractor.nb_max_frames
    with query.threads.unlocked():
        padding = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt", **padding)
    options = options | {"return_timestamps": is_long or request.times_segments or request.times_words}
    first_timestamp = model.generation_config.no_timestamps_token_id + 1
    segments: list[TimedText] = []
    words: list[TimedText] = []
    seek = 0
    while seek < frame_count:
        query.threads.check_wanted()
        frames, left = inputs["input_features"][..., seek : seek + size], frame_count - seek
        window = _Window(None, [], [], 1)
        if frames.amin() < frames.amax():  # with no sound at all, Whisper is sure that it hears a word
            padded = functional.pad(frames, (0, size - frames.shape[2])).to(model.device, model.dtype)
            window = with_model(model, partial(_read_window, padded, left, options))
            query.call.count_tokens(generated=len(window.logprobs))
        advance = _settle(window.segments, frames[0], first_timestamp, is_last=left <= size)
        if window.segments:
            options |= {"language": window.language} if window.language else {}
            place = partial(_place, start_s=seek * _FRAME_S, end_s=duration_s)
            heard = list(map(place, _describe_segments(pipeline.tokenizer, window)))
            segments += heard
            words += map(place, _describe_words(pipeline, window)) if request.times_words else ()
            if request.stream:
                query.call.send(Text("".join(one.text for one in heard)))
        seek += advance
    language = options.get("language", "<|en|>")
    text, name = "".join(one.text for one in segments), LANGUAGES.get((language or "").strip("<|>"), "")
    return Transcript(text, duration_s, name, tuple(segments), tuple(words))


def _settle(segments: list[dict[str, Any]], frames: Tensor, first_timestamp: int, *, is_last: bool) -> int:
    """The frame at which the next window begins. A segment that the window's end may have cut is dropped."""
    size, ends = frames.shape[1], [round(float(one["end"]) / _FRAME_S) for one in segments]
    ending = segments[-1]["tokens"][-2:].tolist() if segments else []
    if len(ending) == 2 and min(ending) > first_timestamp:  # the next segment has begun
        return _find_pause(frames, ends[-1])
    if is_last:
        return size
    if not ends or ends[-1] < size - _EDGE_FRAMES:
        return size - _EDGE_FRAMES
    if len(ends) == 1 or not ends[-2]:
        return size
    segments.pop()
    return _find_pause(frames, ends[-2])


def _find_pause(frames: Tensor, near: int) -> int:
    """Whisper's timestamps are often a little late, and the next word would lose its first sound."""
    if near >= frames.shape[1]:
        return near
    first = max(near - _SLACK_FRAMES, 1)
    loudness = functional.avg_pool1d(
        frames.mean(0)[None], _PAUSE_FRAMES, 1, _PAUSE_FRAMES // 2, count_include_pad=False
    )[0, first : near + _SLACK_FRAMES]
    quiet = first + (loudness <= loudness.min() + _AS_QUIET).nonzero()[:, 0]
    return int(quiet[(quiet - near).abs().argmin()])


def _read_window(frames: Tensor, spoken_frames: int, options: Options, model: Any) -> _Window:
    config, device = model.generation_config, frames.device
    start = torch.tensor([[config.decoder_start_token_id]], device=device)
    first = model(input_features=frames, decoder_input_ids=start).logits[0, -1].float().softmax(0)
    if options.get("language", "") is None:
        chances = first[list(config.lang_to_id.values())]
        options = options | {"language": list(config.lang_to_id)[int(chances.argmax())]}
    logprobs: list[float] = []
    latest: list[Tensor] = []  # of the vocabulary, until the token is known

    def keep_logprobs(tokens: Tensor, scores: Tensor) -> Tensor:
        if latest:
            logprobs.append(float(latest.pop()[tokens[0, -1]]))
        latest.append(scores[0].log_softmax(0))
        return scores

    output = model.generate(
        frames,
        attention_mask=(torch.arange(frames.shape[2], device=device) < spoken_frames)[None],
        logits_processor=[keep_logprobs],
        force_unique_generate_call=True,
        return_segments=True,
        return_dict_in_generate=False,
        **options,
    )
    logprobs.append(float(latest[0][output["sequences"][0, -1]]))
    no_speech = float(first[config.no_timestamps_token_id - 1])
    is_silent = no_speech > _NO_SPEECH and fmean(logprobs) < _DOUBTFUL_LOGPROB
    return _Window(options.get("language"), [] if is_silent else output["segments"][0], logprobs, no_speech)


def _describe_segments(tokenizer: Any, window: _Window) -> Iterator[TimedText]:
    end = 0
    for segment in window.segments:
        tokens = segment["tokens"].tolist()
        start, end = end, end + len(tokens)
        if (text := tokenizer.decode(tokens, skip_special_tokens=True)).strip():
            times = float(segment["start"]), float(segment["end"])
            yield TimedText(text, *times, tuple(tokens), fmean(window.logprobs[start:end]), window.no_speech)


def _describe_words(pipeline: Any, window: _Window) -> Iterator[TimedText]:
    """The language comes first, as some are written without spaces."""
    language = torch.tensor([pipeline.tokenizer.convert_tokens_to_ids(window.language or "<|en|>")])
    tokens = torch.cat([language, *(one["tokens"].cpu() for one in window.segments)])
    times = torch.cat([torch.zeros(1), *(one["token_timestamps"].cpu() for one in window.segments)])
    output = {"tokens": tokens[None], "token_timestamps": times[None]}
    for word in pipeline.postprocess([output], return_timestamps="word").get("chunks", ()):
        yield TimedText(word["text"], *word["timestamp"])


def _place(text: TimedText, start_s: float, end_s: float) -> TimedText:
    """In the clip's time, and within the clip."""
    first, last = (min(round(start_s + max(time_s, 0), 2), end_s) for time_s in (text.start_s, text.end_s))
    return replace(text, start_s=first, end_s=last)

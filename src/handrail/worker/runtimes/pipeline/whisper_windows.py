"""Reads speech with Whisper as it was trained to, a window at a time.

A window begins where the last whole segment of the one before it ended, so no two texts have to be merged.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from handrail.core.events import Text, TimedText, Transcript
from handrail.worker.runtimes.pipeline.queries import Options, Query
from handrail.worker.runtimes.pipeline.seq2seq_loop import with_model

_FRAME_S = 0.01
# Whisper's own rules for silence and for trying again, with the thresholds that transformers recommends.
_NO_SPEECH, _DOUBTFUL_LOGPROB, _REPETITIVE_RATIO = 0.6, -1.0, 1.35
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_EDGE_FRAMES = 100  # at a window's end, where a word may be cut in two
_UNHEARD_FRAMES = 500  # at a window's end, where Whisper may overlook speech that begins after a silence
_SLACK_FRAMES, _PAUSE_FRAMES = 30, 9  # how far a timestamp may be from its pause, and how short that may be
_AS_QUIET = 0.1  # 4 dB, in the units of the features


@dataclass(frozen=True, slots=True)
class _Window:
    language: str | None  # as its token
    segments: list[dict[str, Any]]  # transformers', with times from the window's start
    logprobs: list[float]  # of the tokens that were written
    no_speech: float
    temperature: float
    is_repetitive: bool
    has_ended: bool  # by itself, and not at the limit on tokens

    @property
    def is_doubtful(self) -> bool:
        return fmean(self.logprobs) < _DOUBTFUL_LOGPROB


def read_windows(pipeline: Any, query: Query, sound: Any, options: Options) -> Transcript:
    request, extractor, model = query.inputs, pipeline.feature_extractor, pipeline.model
    duration_s, frame_count = len(sound) / extractor.sampling_rate, len(sound) // extractor.hop_length
    is_long, size = len(sound) > extractor.n_samples, extractor.nb_max_frames
    options = options | {"return_timestamps": is_long or request.times_segments or request.times_words}
    first_timestamp = model.generation_config.no_timestamps_token_id + 1
    segments: list[TimedText] = []
    words: list[TimedText] = []
    seek, language = 0, options.get("language", "<|en|>")
    while (left := frame_count - seek) > 0:
        query.threads.check_wanted()
        # Of the whole clip they would take a gigabyte, and its loudest moment would hide quiet speech.
        with query.threads.unlocked():
            samples = sound[seek * extractor.hop_length :][: extractor.n_samples]
            frames = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        frames, window = frames["input_features"], None
        if frames.amin() < frames.amax():  # with no sound at all, Whisper is sure that it hears a word
            work = partial(_read_window, frames.to(model.device, model.dtype), left, options)
            window = with_model(model, work)
        advance = _settle(window.segments if window else [], frames[0], first_timestamp, is_last=left <= size)
        if window:
            query.call.count_tokens(generated=len(window.logprobs))
            language = window.language or language
            if window.language and not (window.is_doubtful or window.temperature > request.temperature):
                options["language"] = language  # so noise at the start does not choose it for all the rest
            end_s = min(round((seek + advance) * _FRAME_S, 2), duration_s)
            place = partial(_place, start_s=seek * _FRAME_S, end_s=end_s)
            heard = list(map(place, _describe_segments(pipeline.tokenizer, window)))
            segments += heard
            words += map(place, _describe_words(pipeline, window)) if request.times_words else ()
            if request.stream:
                query.call.send(Text("".join(one.text for one in heard)))
        seek += advance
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
        return _find_pause(frames, max([size - _UNHEARD_FRAMES, *ends]))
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


def _read_window(frames: Tensor, spoken_frames: int, options: Options, model: Any) -> _Window | None:
    """None if it has no speech. At temperature 0, a text that loops is sampled again."""
    config, device = model.generation_config, frames.device
    start = torch.tensor([[config.decoder_start_token_id]], device=device)
    first = model(input_features=frames, decoder_input_ids=start).logits[0, -1].float().softmax(0)
    no_speech = float(first[config.no_timestamps_token_id - 1])
    is_spoken = torch.arange(frames.shape[2], device=device) < spoken_frames
    options = options | {"attention_mask": is_spoken[None]}
    if options.get("language", "") is None:
        chances = first[list(config.lang_to_id.values())]
        options["language"] = list(config.lang_to_id)[int(chances.argmax())]
    tries: list[_Window] = []
    asked = options["temperature"]
    generator = numpy.random.default_rng(None if asked else 0)  # who asks for no sample gets one text
    for temperature in [asked] if asked else _TEMPERATURES:
        window = _search(model, frames, options | {"temperature": temperature}, no_speech, generator)
        if window.is_doubtful and no_speech > _NO_SPEECH:
            return None
        # A doubtful greedy text stands: a sample is no better informed.
        if not (window.is_repetitive or (tries and window.is_doubtful)):
            return window
        tries.append(window)
    # Speech may truly repeat itself, and the last try, at the highest temperature, is seldom the best.
    return max(tries, key=lambda one: (one.has_ended, fmean(one.logprobs)))


def _search(
    model: Any, frames: Tensor, options: Options, no_speech: float, generator: numpy.random.Generator
) -> _Window:
    """A greedy search over scores with Gumbel noise is sampling. transformers' own takes no generator."""
    temperature = options["temperature"]
    logprobs: list[float] = []
    latest: list[Tensor] = []  # of the vocabulary, until the token is known

    def keep_logprobs(tokens: Tensor, scores: Tensor) -> Tensor:
        if latest:
            logprobs.append(float(latest.pop()[tokens[0, -1]]))
        latest.append(scores[0].log_softmax(0))
        if temperature:
            scores = scores + temperature * torch.from_numpy(generator.gumbel(size=scores.shape)).to(scores)
        return scores

    output = model.generate(
        frames,
        logits_processor=[keep_logprobs],
        force_unique_generate_call=True,
        return_segments=True,
        return_dict_in_generate=False,
        **options | {"temperature": 0.0},
    )
    tokens = output["sequences"][0].cpu()
    has_ended = int(tokens[-1]) == model.generation_config.eos_token_id
    # Whisper is always sure of the end, which would make up for the doubtful "you" that it hears in a hiss.
    if not (has_ended and logprobs):
        logprobs.append(float(latest[0][tokens[-1]]))
    written = tokens[-len(logprobs) :].numpy().astype("<u2").tobytes()
    is_repetitive = len(written) > _REPETITIVE_RATIO * len(zlib.compress(written))
    language, segments = options.get("language"), output["segments"][0]
    return _Window(language, segments, logprobs, no_speech, temperature, is_repetitive, has_ended)


def _describe_segments(tokenizer: Any, window: _Window) -> Iterator[TimedText]:
    end = 0
    for segment in window.segments:
        tokens = segment["tokens"].tolist()
        start, end = end, end + len(tokens)
        if (text := tokenizer.decode(tokens, skip_special_tokens=True)).strip():
            times = float(segment["start"]), float(segment["end"])
            logprob = fmean(window.logprobs[start:end])
            yield TimedText(text, *times, tuple(tokens), logprob, window.no_speech, window.temperature)


def _describe_words(pipeline: Any, window: _Window) -> Iterator[TimedText]:
    """The language comes first, as some are written without spaces."""
    language = torch.tensor([pipeline.tokenizer.convert_tokens_to_ids(window.language or "<|en|>")])
    tokens = torch.cat([language, *(one["tokens"].cpu() for one in window.segments)])
    times = torch.cat([torch.zeros(1), *(one["token_timestamps"].cpu() for one in window.segments)])
    output = {"tokens": tokens[None], "token_timestamps": times[None]}
    for word in pipeline.postprocess([output], return_timestamps="word").get("chunks", ()):
        yield TimedText(word["text"], *word["timestamp"])


def _place(text: TimedText, start_s: float, end_s: float) -> TimedText:
    """In the clip's time, and not past `end_s`, where the next window begins."""
    first, last = (min(round(start_s + max(time_s, 0), 2), end_s) for time_s in (text.start_s, text.end_s))
    return replace(text, start_s=first, end_s=last)

"""whisper-tiny on the engine, against transformers."""

import base64
import gc
import io
import json
import subprocess
import threading
import wave
import weakref
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Text
from handrail.core.requests import HandlerRequest, TranscriptionRequest
from handrail.core.runtime import Call
from handrail.worker.runtimes.pipeline import whisper_windows
from handrail.worker.runtimes.pipeline.audio_decoder import decode_in_child
from handrail.worker.runtimes.pipeline.audio_tasks import _take_prompt
from tests.support.pipelines import answer, begin, load
from tests.support.servers import wait_until

BORDER = "She found her brother outside a small restaurant."


def speak(text, voice="en-us", silence_s=0):
    command = ["espeak-ng", "-v", voice, "-s", "130", "--stdout", text]
    samples = subprocess.check_output(command)[44:] if text else b""  # after the WAV header
    return record(bytes(2 * 22050 * silence_s) + samples, 22050)


def record(samples, rate_hz=16000):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate_hz, 0, "NONE", ""))
        writer.writeframes(samples if isinstance(samples, bytes) else (samples * 32767).astype("<i2"))
    return file.getvalue()


def noise(seconds, level):
    return numpy.random.default_rng(0).normal(0, level, 16000 * seconds)


def samples_of(file):
    return numpy.frombuffer(bytearray(decode_in_child(file, 16000, 10**7)), numpy.float32)


@pytest.fixture(scope="module")
def folder():
    return snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def runtime(folder):
    with closing(load(Path(folder))) as loaded:
        assert loaded.details["ops"].startswith("native")
        yield loaded


@pytest.fixture(scope="module")
def pipeline(folder):
    return hf.pipeline("automatic-speech-recognition", folder, device="cpu")


@pytest.fixture(scope="module")
def long_clip():
    """Its last sentence lies across the end of the first window."""
    story = "The morning train left the station a little late. Nobody knew how long the journey would take."
    return speak(f"{story} {BORDER}", silence_s=20)


@pytest.fixture(scope="module")
def german():
    return speak("Guten Morgen. Ich muss heute mit dem Zug nach Berlin fahren.", "de")


def post(file, **parameters):
    body = {"inputs": base64.b64encode(file).decode(), "parameters": parameters}
    return HandlerRequest(json.dumps(body).encode())


def test_requests_that_share_steps_equal_the_pipeline(runtime, pipeline, long_clip, german):
    cases = [
        (long_clip, {"language": "en", "num_beams": 1, "return_timestamps": True}),
        (german, {"return_timestamps": "word", "return_language": True, "num_beams": 2}),
    ]
    waits = [begin(runtime, post(file, **options))[1] for file, options in cases]
    results = [json.loads(wait().body) for wait in waits]
    for result, (file, options) in zip(results, cases, strict=True):
        expected = pipeline(samples_of(file), chunk_length_s=30, task="transcribe", **options)
        assert result == json.loads(json.dumps(expected))
    assert results[1]["chunks"][0]["language"] == "german"


def test_long_speech_has_transformers_tokens_beside_another_clip(runtime, pipeline, long_clip, german):
    replies = SimpleQueue()
    requests = [
        TranscriptionRequest(long_clip, times_segments=True, times_words=True, stream=True),
        TranscriptionRequest(german),
    ]
    runtime.execute([Call(at, request, replies.put) for at, request in enumerate(requests)])
    ends, streamed = [], ""
    while len(ends) < 2:
        if (reply := replies.get(timeout=60)).final:
            ends.append(reply.content)
        elif isinstance(reply.content, Text):
            streamed += reply.content.text
    short, long = sorted(ends, key=lambda one: one.duration_s)
    assert (short.language, long.language, streamed) == ("german", "english", long.text)
    features = pipeline.feature_extractor(
        samples_of(long_clip), sampling_rate=16000, truncation=False, padding="longest", return_tensors="pt"
    ).input_features
    timed = {"return_timestamps": True, "return_segments": True, "force_unique_generate_call": True}
    expected = pipeline.model.generate(features, task="transcribe", **timed)["segments"][0]
    assert len(expected) > 1
    for (segment, later), wanted in zip(pairwise(long.segments), expected, strict=True):
        assert list(segment.token_ids) == wanted["tokens"].tolist()
        assert (segment.start_s, segment.end_s) == pytest.approx(
            (wanted["start"].item(), min(wanted["end"].item(), later.start_s))
        )
    assert all(-1 < one.mean_logprob < 0 < one.no_speech_probability < 1 for one in long.segments)
    assert long.text.endswith(BORDER)
    assert "".join(word.text for word in long.words) == long.text
    for texts in (long.segments, long.words):
        times_s = [time_s for one in texts for time_s in (one.start_s, one.end_s)] + [long.duration_s]
        assert times_s == sorted(times_s)
    assert long.words[-1].start_s < 30 < long.words[-1].end_s


@pytest.mark.parametrize(
    ("ends_s", "has_next", "is_last", "advance", "kept"),
    [
        ([10, 20.2], True, False, 2005, 2),  # a late timestamp goes back to its pause
        ([10, 20], True, True, 2000, 2),
        ([20, 29.9], False, False, 2000, 1),  # the last segment may have been cut
        ([20, 29.9], False, True, 3000, 2),
        ([29.9], False, False, 3000, 1),
        ([20], False, False, 2500, 1),  # speech may have begun near the end
        ([27], False, False, 2700, 1),
        ([], False, False, 2500, 0),
    ],
)
def test_where_the_next_window_begins(ends_s, has_next, is_last, advance, kept):
    frames = torch.ones(80, 3000)
    frames[:, 1980:2010] = -1
    segments = [{"end": end, "tokens": torch.tensor([101 if has_next else 1, 101])} for end in ends_s]
    assert (whisper_windows._settle(segments, frames, 100, is_last=is_last), len(segments)) == (advance, kept)


def test_a_long_prompt_keeps_its_end_and_says_so(runtime):
    clip, end = speak(BORDER), "and so " * 111 + "on"
    cut, whole = (
        answer(runtime, TranscriptionRequest(clip, "en", prompt=prompt, times_segments=True))
        for prompt in (f"Dropped words. {end}", end)
    )
    assert (cut.truncated, whole.truncated, cut.segments) == (1, 0, whole.segments)


def test_prompt_and_translation_equal_transformers(runtime, pipeline, german):
    features = pipeline.feature_extractor(samples_of(german), sampling_rate=16000, return_tensors="pt")
    prompt = pipeline.tokenizer.get_prompt_ids("a trip, in lower case", return_tensors="pt")
    expected = pipeline.model.generate(**features, task="translate", language="de", prompt_ids=prompt)
    # At 0 it would try again, as it doubts this text.
    result = answer(runtime, TranscriptionRequest(german, "de", True, "a trip, in lower case", 1e-6))
    assert result.text == pipeline.tokenizer.decode(expected[0], skip_special_tokens=True)


@pytest.mark.parametrize("level", [0, 1e-4])
def test_silence_has_no_words(runtime, level):
    result = answer(runtime, TranscriptionRequest(record(noise(8, level))))
    assert (result.text, result.segments) == ("", ())


def test_a_loop_is_sampled_again_and_always_alike(runtime, monkeypatch):
    monkeypatch.setattr(runtime._loaded.model.generation_config, "max_length", 50)
    state, request = torch.get_rng_state(), TranscriptionRequest(record(noise(8, 0.01)))
    (segment,), again = (answer(runtime, request).segments for _ in range(2))
    assert (again, torch.get_rng_state().equal(state)) == ((segment,), True)
    assert segment.temperature > 0
    assert "2.5cm x " * 4 not in segment.text  # which it writes greedily


GOOD, DOUBTFUL = ([-0.2], False, True), ([-3], False, True)
LOOP, CHORUS = ([-0.1], True, False), ([-0.1], True, True)


@pytest.mark.parametrize(
    ("asked", "tries", "chosen"),
    [
        (0, [GOOD], 0),
        (0, [DOUBTFUL], 0),
        (0, [LOOP, DOUBTFUL, GOOD], 0.4),
        (0, [CHORUS] * 4 + [DOUBTFUL] * 2, 0),
        (0, [LOOP, DOUBTFUL, ([-1.5], False, True), LOOP, DOUBTFUL, DOUBTFUL], 0.4),
        (0.3, [LOOP], 0.3),
    ],
)
def test_which_try_is_kept(pipeline, monkeypatch, asked, tries, chosen):
    left = [*tries]

    def search(model, frames, options, no_speech, generator):
        logprobs, *flags = left.pop(0)
        return whisper_windows._Window(None, [], logprobs, no_speech, options["temperature"], *flags)

    def model(**inputs):
        return SimpleNamespace(logits=torch.zeros(1, 1, pipeline.model.config.vocab_size))

    model.generation_config = pipeline.model.generation_config
    monkeypatch.setattr(whisper_windows, "_search", search)
    window = whisper_windows._read_window(torch.zeros(1, 80, 1), 1, {"temperature": asked}, model)
    assert (window.temperature, left) == (chosen, [])


def test_quiet_speech_is_heard_after_loud_speech(runtime):
    spoken = samples_of(speak("The morning train left the station a little late."))
    clip = record(numpy.concatenate([spoken, numpy.zeros(16000 * 30), spoken * 0.002]))
    assert answer(runtime, TranscriptionRequest(clip, "en")).text.count("The morning train") == 2


@pytest.mark.parametrize("size", [2**21, 9], ids=["large files", "small files"])
def test_only_eight_long_clips_are_held_and_a_short_one_passes_them(runtime, monkeypatch, size):
    released, long_clip, held = threading.Event(), bytes(size), []

    def decode(data, rate_hz, max_samples):
        if data == long_clip:
            if max_samples < 600 * rate_hz:
                return None
            held.append(data)
            assert released.wait(60)
        return bytes(6400)

    monkeypatch.setattr("handrail.worker.runtimes.pipeline.media.decode_in_child", decode)
    waits = [begin(runtime, TranscriptionRequest(long_clip))[1] for _ in range(10)]
    short = answer(runtime, TranscriptionRequest(b"short"))
    wait_until(lambda: len(held) >= 8)
    held_at_once = len(held)
    released.set()
    assert held_at_once == 8
    assert [short.duration_s, *(wait().duration_s for wait in waits)] == [0.1] * 11


def test_a_temperature_does_not_overrule_do_sample_and_nothing_is_logged(runtime, monkeypatch, caplog):
    hf.logging.warning_once.cache_clear()
    monkeypatch.setattr(hf.logging.get_logger(), "handlers", [caplog.handler])
    request = post(
        speak(BORDER), language="en", num_beams=1, do_sample=False, temperature=50, max_new_tokens=30
    )
    assert "a small restaurant" in json.loads(answer(runtime, request).body)["text"]
    assert caplog.messages == []


def test_an_english_only_model_may_be_told_that_it_hears_english(runtime, monkeypatch):
    monkeypatch.setattr(runtime._loaded.pipeline.model.generation_config, "is_multilingual", False)
    assert _take_prompt(runtime._loaded.pipeline, {"language": "english", "task": "transcribe"}) == {}
    for options in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(HandrailError, match="This model does not"):
            answer(runtime, post(b"", **options))


def test_a_cancelled_request_stops_in_the_encoder(runtime, long_clip, monkeypatch):
    network, layers = runtime._loaded.model.generate._engine.network, []

    def encode(*arguments, original=network.encode):
        for _ in original(*arguments):
            call.cancelled = True
            yield layers.append(None)

    monkeypatch.setattr(network, "encode", encode)
    call, wait = begin(runtime, post(long_clip))
    with pytest.raises(HandrailError) as caught:
        wait()
    assert (caught.value.code, len(layers)) == (ErrorCode.CANCELLED, 1)


def test_a_failed_request_frees_its_audio_without_a_collection(runtime, monkeypatch):
    freed = threading.Event()

    def sound(*arguments):
        weakref.finalize(samples := noise(1, 0.1), freed.set)
        return samples

    def fail(*arguments):
        raise HandrailError("It broke.")

    monkeypatch.setattr("handrail.worker.runtimes.pipeline.media.MediaReader.sound", sound)
    monkeypatch.setattr(whisper_windows, "_read_window", fail)
    gc.disable()
    try:
        with pytest.raises(HandrailError, match="It broke"):
            answer(runtime, TranscriptionRequest(b""))
        assert freed.wait(10)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        (TranscriptionRequest(b"", "klingon"), "language 'klingon'"),
        (TranscriptionRequest(b"", prompt="<|translate|>"), "special token"),
        (TranscriptionRequest(b"", prompt="word " * 300, stream=True), "at most 224"),
        (post(b"", chunk_length_s=31), "at most 30"),
        (post(b"", max_new_tokens=445), "at most 444"),
        (post(b"", max_new_tokens=0), "'max_new_tokens' is not valid"),
        (post(b"", max_length=1), "'max_length' is not valid"),
        (post(b"", typical_p=0), "'typical_p' is not valid"),
        (post(b"", return_timestamps="char"), "not characters"),
        (post(b"", num_beams=2, temperature=0.5), "either samples"),
        (post(b"", language="xx"), "language 'xx'"),
    ],
)
def test_refusals(runtime, request_, named):
    with pytest.raises(HandrailError, match=named):
        answer(runtime, request_)

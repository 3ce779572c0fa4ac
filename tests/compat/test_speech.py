"""whisper-tiny on the engine, against transformers."""

import base64
import io
import json
import subprocess
import wave
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from queue import SimpleQueue

import numpy
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Text
from handrail.core.requests import HandlerRequest, TranscriptionRequest
from handrail.core.runtime import Call
from handrail.worker.runtimes.pipeline.audio_decoder import decode_in_child
from handrail.worker.runtimes.pipeline.whisper_windows import _settle
from tests.support.pipelines import answer, begin, load

BORDER = "She found her brother outside a small restaurant."


def speak(text, voice="en-us", silence_s=0):
    command = ["espeak-ng", "-v", voice, "-s", "130", "--stdout", text]
    samples = subprocess.check_output(command)[44:] if text else b""  # after the WAV header
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 22050, 0, "NONE", ""))
        writer.writeframes(bytes(2 * 22050 * silence_s) + samples)
    return file.getvalue()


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
    for segment, wanted in zip(long.segments[:-1], expected, strict=True):
        assert list(segment.token_ids) == wanted["tokens"].tolist()
        assert (segment.start_s, segment.end_s) == pytest.approx(
            (wanted["start"].item(), wanted["end"].item())
        )
    assert all(-1 < one.mean_logprob < 0 < one.no_speech_probability < 1 for one in long.segments)
    assert long.text.endswith(BORDER)
    assert "".join(word.text for word in long.words) == long.text
    assert all(first.start_s <= second.start_s <= long.duration_s for first, second in pairwise(long.words))
    assert long.words[-1].start_s < 30 < long.words[-1].end_s


@pytest.mark.parametrize(
    ("ends_s", "has_next", "is_last", "advance", "kept"),
    [
        ([10, 20.2], True, False, 2005, 2),  # a late timestamp goes back to its pause
        ([10, 20], True, True, 2000, 2),
        ([20, 29.9], False, False, 2000, 1),  # the last segment may have been cut
        ([20, 29.9], False, True, 3000, 2),
        ([29.9], False, False, 3000, 1),
        ([20], False, False, 2900, 1),  # a word may have begun at the very end
        ([], False, False, 2900, 0),
    ],
)
def test_where_the_next_window_begins(ends_s, has_next, is_last, advance, kept):
    frames = torch.ones(80, 3000)
    frames[:, 1980:2010] = -1
    segments = [{"end": end, "tokens": torch.tensor([101 if has_next else 1, 101])} for end in ends_s]
    assert (_settle(segments, frames, 100, is_last=is_last), len(segments)) == (advance, kept)


def test_prompt_and_translation_equal_transformers(runtime, pipeline, german):
    features = pipeline.feature_extractor(samples_of(german), sampling_rate=16000, return_tensors="pt")
    prompt = pipeline.tokenizer.get_prompt_ids("a trip, in lower case", return_tensors="pt")
    expected = pipeline.model.generate(**features, task="translate", language="de", prompt_ids=prompt)
    result = answer(runtime, TranscriptionRequest(german, "de", True, "a trip, in lower case"))
    assert result.text == pipeline.tokenizer.decode(expected[0], skip_special_tokens=True)


def test_silence_has_no_words(runtime):
    result = answer(runtime, TranscriptionRequest(speak("", silence_s=3), times_segments=True))
    assert (result.text, result.segments) == ("", ())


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


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        (TranscriptionRequest(b"", "klingon"), "language 'klingon'"),
        (TranscriptionRequest(b"", prompt="<|translate|>"), "special token"),
        (TranscriptionRequest(b"", prompt="word " * 300), "at most 224"),
        (post(b"", chunk_length_s=31), "at most 30"),
        (post(b"", max_new_tokens=445), "at most 444"),
        (post(b"", language="xx"), "language 'xx'"),
    ],
)
def test_refusals(runtime, request_, named):
    with pytest.raises(HandrailError, match=named):
        answer(runtime, request_)

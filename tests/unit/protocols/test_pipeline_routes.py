"""What the routes for embeddings, ranks and speech ask of a model, and how they spell its answer."""

import json
import random
import struct
from dataclasses import replace

import pytest

from handrail.app.run import _write_events
from handrail.core.access import Caller, current_caller
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Embeddings, HandlerResult, Scores, Text, TimedText, Transcript
from handrail.core.limits import MAX_PIPELINE_CHARACTERS
from handrail.core.model import Catalog, ModelKind
from handrail.core.requests import HandlerRequest, RankRequest, TranscriptionRequest, Truncation
from handrail.protocols.http import Request
from handrail.protocols.pipelines.roles import RERANKER, choose_pipeline
from handrail.protocols.python.calls import PythonCall
from handrail.server.caller_views import CallerCatalog
from tests.unit.protocols.scripted import ScriptedModel, http_client

SPEECH, SEGMENTS = (
    "/v1/audio/transcriptions",
    (
        TimedText(" A {b} <c>\n\n--> é", 0.0, 1.5, (7,), -0.25, 0.5),
        TimedText(" ", 1.5, 2),
        TimedText(" Z", 2, 3661.007),
    ),
)
TRANSCRIPT = Transcript(" One two. ", 3661.2, "german", SEGMENTS, (TimedText(" One", 0.0, 0.5),))
SCORES = Scores(struct.pack("<3f", 0.25, 0.75, 0.25), ("LABEL_0",), 9, truncated=1)
RANKING = {"query": "q", "documents": ["a", {"text": "b", "id": 5}, "c"]}
TEXT_ROUTES = {  # with whether each cuts by default
    "/v1/embeddings": ({"input": "a"}, False),
    "/embed": ({"inputs": "a"}, True),
    "/v1/rerank": (RANKING, True),
    "/v2/rerank": (RANKING, True),
    "/rerank": ({"query": "q", "texts": ["a", "b", "c"]}, True),
    "/predict": ({"inputs": [["a"], ["b", "c"], ["d"]]}, True),
}


def pipeline(task, *script, name="base"):
    model = ScriptedModel(script, name=name, kind=ModelKind.HANDLER)
    model.info = replace(model.info, task=task)
    return model


def model_for(path):
    if "embed" in path:
        return pipeline("sentence-embeddings", Embeddings(struct.pack("<2f", 0.5, 1), 2, 3, truncated=1))
    return pipeline("text-ranking", SCORES)


def post(model, path, **options):
    with http_client(model) as client:
        return client.post(path, **options)


def transcribe(*script, path=SPEECH, **fields):
    model = pipeline("automatic-speech-recognition", *script or [TRANSCRIPT])
    return post(model, path, data=fields, files={"file": ("a.wav", b"sound")}), model.requests


@pytest.mark.parametrize("path", TEXT_ROUTES)
def test_every_route_reads_truncation_alike_and_says_what_was_cut(path):
    (body, cuts), model = TEXT_ROUTES[path], model_for(path)
    with http_client(model) as client:
        for options, expected in (
            ({}, Truncation() if cuts else None),
            ({"truncate": False}, None),
            ({"truncate": True, "truncation_direction": "Left"}, Truncation(from_left=True)),
            ({"truncate_prompt_tokens": -1, "truncate": None}, Truncation()),
            ({"truncate_prompt_tokens": 8, "truncation_side": "left"}, Truncation(True, 8)),
        ):
            answer = client.post(f"/models/base{path}", json=body | options)
            assert (model.requests[-1].truncation, answer.headers["x-truncated-inputs"]) == (expected, "1")
        for options in ({"truncate_prompt_tokens": 0}, {"truncate_prompt_tokens": 8, "truncate": False}):
            answer = client.post(path, json=body | options)
            assert answer.status_code == (400 if path.startswith("/v") else 422)
            assert "truncate_prompt_tokens" in answer.text
        assert client.post(f"/models/other{path}", json=body).status_code == 404


def test_a_ranking_is_spelt_for_cohere_jina_and_vllm():
    model = model_for("/rerank")
    idle = {"rank_fields": ["text"], "max_chunks_per_doc": None, "priority": 0, "top_n": 2}
    options = {"truncation": False, "use_activation": False, "max_tokens_per_doc": 7}
    answer = post(model, "/rerank", json=RANKING | idle | options).json()
    assert model.requests == [RankRequest("q", ("a", "b", "c"), None, True, 7)]
    assert answer["results"] == [
        {"index": 1, "relevance_score": 0.75, "document": {"text": "b"}},
        {"index": 0, "relevance_score": 0.25, "document": {"text": "a"}},
    ]
    assert (answer["model"], answer["usage"]["total_tokens"]) == ("base", 9)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/rerank", RANKING | {"rank_fields": ["id"]}, 400, "rank_fields"),
        ("/v1/rerank", RANKING | {"documents": [{"image": "a"}]}, 400, "`text`"),
        ("/v1/rerank", RANKING | {"query": "q" * (MAX_PIPELINE_CHARACTERS // 3 + 1)}, 413, "characters"),
        ("/rerank", {"query": "q", "texts": []}, 422, "texts"),
        ("/embed", {"inputs": [1, 2]}, 422, "not token ids"),
        ("/embed", {"inputs": [["a", "b"]]}, 422, "Expected `str`"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "[[text], [text], ...]"),
        ("/predict", {"inputs": [["a", "b", "c"]]}, 422, "length <= 2"),
        (SPEECH, {}, 400, "multipart/form-data"),
    ],
)
def test_a_bad_body_is_refused_with_the_cause(path, body, status, message):
    answer = post(model_for(path), path, json=body)
    assert (answer.status_code, message in answer.text) == (status, True)


@pytest.mark.parametrize(
    "options",
    [
        {"json": {"instances": ["a"]}},
        {"json": {"inputs": "a", "parameters": {"top_k": 1}}},
        {"json": {"inputs": [{"text": "a"}]}},
        {"json": {"inputs": "a"}, "params": {"top_k": 1}},
        {"content": "a", "headers": {"content-type": "text/plain"}},
    ],
)
def test_predict_leaves_any_other_body_to_the_pipeline(options):
    model = pipeline("text-classification", HandlerResult(b"[]", "application/json", truncated=2))
    answer = post(model, "/predict", **options)
    assert isinstance(model.requests[0], HandlerRequest)
    assert (answer.json(), answer.headers["x-truncated-inputs"]) == ([], "2")


def test_an_unnamed_reranker_is_the_first_that_ranks_and_that_the_key_may_use():
    tasks = {"mood": "text-classification", "red": "text-ranking", "blue": "text-ranking"}
    catalog = CallerCatalog(Catalog([pipeline(task, name=name) for name, task in tasks.items()]))
    request = Request("POST", "/rerank", b"", [], {}, "", "")
    assert choose_pipeline(catalog, request, RERANKER, None).info.name == "red"
    previous = current_caller.set(Caller(models=("blue",)))
    try:
        assert choose_pipeline(catalog, request, RERANKER, None).info.name == "blue"
        with pytest.raises(HandrailError, match=r"Models: blue\."):
            choose_pipeline(catalog, request, RERANKER, "red")
    finally:
        current_caller.reset(previous)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("json", '{"text":"One two.","usage":{"type":"duration","seconds":3662}}'),
        ("text", "One two.\n"),
        (
            "srt",
            "1\n00:00:00,000 --> 00:00:01,500\nA {b} <c> --> é\n\n2\n00:00:02,000 --> 01:01:01,007\nZ\n\n",
        ),
        (
            "vtt",
            "WEBVTT\n\n1\n00:00:00.000 --> 00:00:01.500\nA {b} &lt;c&gt; --&gt; é\n\n"
            "2\n00:00:02.000 --> 01:01:01.007\nZ\n\n",
        ),
    ],
)
def test_a_transcript_in_each_format(kind, expected):
    answer, (request,) = transcribe(response_format=kind, model="whisper-1", language="")
    assert answer.text == expected
    assert request == TranscriptionRequest(b"sound", times_segments=kind in ("srt", "vtt"))


def test_a_cut_prompt_is_told_in_the_header():
    answer, _ = transcribe(replace(TRANSCRIPT, truncated=1), response_format="srt")
    assert answer.headers["x-truncated-inputs"] == "1"


@pytest.mark.parametrize(("count", "warnings"), [(0, 0), (3, 2)])
def test_a_cut_is_logged_where_there_is_no_header(caplog, count, warnings):
    events, written = [HandlerResult(b"[1]", "application/json", truncated=count)], []
    call = PythonCall(pipeline("text-classification").info, HandlerRequest(b"{}"))  # also a batch job's
    _write_events(events, written.append)
    assert (call.whole(events), written) == ([1], ["[1]"])
    assert caplog.text.count("read only part of") == caplog.text.count("part of 3 ") == warnings


def test_a_verbose_translation_has_the_times_that_were_asked_for():
    fields = {"response_format": "verbose_json", "language": "de", "prompt": "Grüße", "temperature": "0.5"}
    answer, (request,) = transcribe(
        path="/v1/audio/translations", **fields, **{"timestamp_granularities[]": ["word", "segment"]}
    )
    assert request == TranscriptionRequest(b"sound", "de", True, "Grüße", 0.5, True, True)
    document = answer.json()
    assert (document["task"], document["language"], document["duration"]) == ("translate", "english", 3661.2)
    assert document["words"] == [{"word": "One", "start": 0.0, "end": 0.5}]
    first = {"id": 0, "end": 1.5, "tokens": [7], "avg_logprob": -0.25, "no_speech_prob": 0.5}
    assert first.items() <= document["segments"][0].items()


def test_a_streams_deltas_add_up_and_its_errors_are_told():
    def events(*script):
        lines = transcribe(*script, stream="true")[0].text.split("\n\n")
        return [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]

    *deltas, done = events(Text(" One "), TRANSCRIPT)
    assert ([one["delta"] for one in deltas], done["text"]) == (["One", " two."], "One two.")
    failure = HandrailError("It broke.", ErrorCode.INTERNAL)
    assert events(Text("One"), failure)[-1]["error"]["message"] == "It broke."
    assert transcribe(failure, stream="true")[0].status_code == 500


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stream": "true", "response_format": "srt"}, "'stream' needs"),
        ({"timestamp_granularities[]": "word"}, "verbose_json"),
        ({"include[]": "logprobs"}, "`include`"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"temperature": "nan"}, "temperature"),
        ({"language": ["de", "en"]}, "several values"),
        ({"file": "a.wav"}, "uploaded file"),
        ({"prompt": "a" * 2**16}, "maximum size"),
        ({"prompt": b"\xff"}, "cannot be read"),
    ],
)
def test_a_bad_form_is_refused_with_the_cause(fields, message):
    answer, requests = transcribe(**fields)
    assert (answer.status_code, message in answer.json()["error"]["message"], requests) == (400, True, [])


def test_a_file_arrives_whole_and_a_damaged_form_is_the_clients_error():
    generator, model = random.Random(0), pipeline("automatic-speech-recognition", TRANSCRIPT)
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    headers, tail = {"content-type": "multipart/form-data; boundary=b"}, b"\r\n--b--\r\n"
    with http_client(model) as client:

        def send(body):
            return client.post(SPEECH, content=body, headers=headers)

        sound = generator.randbytes(2**21) + b"\r\n--\r\n"
        assert (send(head + sound + tail).status_code, model.requests[0].audio) == (200, sound)
        assert "closing boundary" in send(head + sound).text
        assert "one file" in send((head + b"a\r\n") * 2 + b"--b--").text
        assert "missing or empty" in send(head + tail).text
        for _ in range(100):
            body = bytearray(head + b"a" + tail)
            body[generator.randrange(len(body))] = generator.choice(b'\r\n-";:=\xff\0')
            assert send(bytes(body)).status_code in (200, 400)

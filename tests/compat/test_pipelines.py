"""Real checkpoints with no handler, on one server, through their usual clients and against transformers."""

import base64
import io
import shutil
import subprocess
import wave
from functools import partial

import cohere
import httpx
import numpy
import openai
import pysubs2
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from PIL import ExifTags, Image, ImageDraw

from handrail.targets.hub.download import download_repository
from tests.support.pipelines import sound
from tests.support.servers import serve
from tests.support.timings import read_timing
from tests.unit.media.hosts import answer as page
from tests.unit.media.hosts import web_host

MODELS = {
    "mood": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "names": "dslim/distilbert-NER",
    "vectors": "sentence-transformers/all-MiniLM-L6-v2",
    "ranks": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "objects": "microsoft/resnet-50",
    "speech": "openai/whisper-tiny",
}
GERMAN = "Guten Morgen. Ich muss heute mit dem Zug nach Berlin fahren."
TEXTS = ["A cat sleeps on the sofa.", "The kitten naps.", "Interest rates rose again in March."]


@pytest.fixture(scope="module")
def host():
    with web_host() as listed:
        yield listed


@pytest.fixture(scope="module")
def server(host):
    targets = (f"{name}={repository}" for name, repository in MODELS.items())
    with serve(*targets, "--weights", "exact", "--media-host", f"127.0.0.1:{host.port}") as running:
        yield running


@pytest.fixture
def client(server):
    with InferenceClient() as inference:
        yield inference


@pytest.fixture
def embeddings(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk.embeddings


@pytest.fixture(scope="module")
def vectors():
    """The model's own recipe, with no sentence-transformers: the mean of its states, at unit length."""
    extractor = direct("feature-extraction", "vectors")
    states = [extractor(text, return_tensors=True)[0] for text in TEXTS]
    means = torch.stack([one.mean(0) for one in states])
    return torch.nn.functional.normalize(means).numpy(), sum(map(len, states))


def direct(task, name):
    return transformers.pipeline(task, str(download_repository(MODELS[name])), device="cpu")


def assert_same(answers, expected):
    assert len(answers) == len(expected) > 0
    for answer, wanted in zip(answers, expected, strict=True):
        assert {key: answer[key] for key in wanted} == pytest.approx(wanted, abs=1e-4)


def test_text_classification(server, client):
    url, text = f"{server.url}/models/mood", "What a lovely film."
    answers = client.text_classification(text, model=url)
    assert_same(answers, direct("text-classification", "mood")(text, top_k=None))
    assert [one.label for one in client.text_classification(text, model=url, top_k=1)] == ["POSITIVE"]


def test_token_classification(server, client):
    text, tagger = "Ada Lovelace lived in London.", direct("token-classification", "names")
    for options in ({}, {"aggregation_strategy": "simple"}):
        answers = client.token_classification(text, model=f"{server.url}/models/names", **options)
        assert_same(answers, tagger(text, **options))
    assert (answers[-1].entity_group, answers[-1].word) == ("LOC", "London")


def test_feature_extraction_and_similarity(server, client, vectors):
    url, (expected, _) = f"{server.url}/models/vectors", vectors
    assert client.feature_extraction(TEXTS[0], model=url) == pytest.approx(expected[0], abs=1e-5)
    assert client.feature_extraction(TEXTS, model=url, normalize=True) == pytest.approx(expected, abs=1e-5)
    similarities = client.sentence_similarity(TEXTS[0], TEXTS[1:], model=url)
    assert similarities == pytest.approx(expected[1:] @ expected[0], abs=1e-5)


def test_the_end_that_is_cut_off_a_long_text_can_be_chosen(server, client):
    url, long = f"{server.url}/models/vectors", "cat " * 254 + "dog " * 254
    for direction, kept in (("left", "dog " * 254), (None, "cat " * 254)):
        cut = client.feature_extraction(long, model=url, truncation_direction=direction)
        assert cut == pytest.approx(client.feature_extraction(kept, model=url, truncate=False), abs=1e-5)


def test_image_classification(server, client):
    """The file is transparent around its subject, and lies on its side with a tag that says so."""
    image, layer, file = Image.new("RGB", (300, 200), "white"), Image.new("RGBA", (300, 200)), io.BytesIO()
    for one in (image, layer):
        ImageDraw.Draw(one).ellipse((60, 40, 210, 160), "orange")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    layer.transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)
    url, expected = f"{server.url}/models/objects", direct("image-classification", "objects")(image)
    assert_same(client.image_classification(file.getvalue(), model=url), expected)
    assert_same(client.image_classification(file.getvalue(), model=url, top_k=2), expected[:2])
    form = server.client.post("/models/objects", files={"image": ("a.png", file.getvalue())}).json()
    assert form == [pytest.approx(item, abs=1e-4) for item in expected]
    assert_same(server.client.post(url, params={"top_k": 1}, content=file.getvalue()).json(), expected[:1])
    assert_same(server.client.post(url, files={"image": file.getvalue()}).json(), expected)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
@pytest.mark.parametrize(
    ("language", "speech", "heard"),
    [
        ("en", "Hello world. How are you today?", "how are you"),
        ("de", GERMAN, "ich muss heute"),
    ],
)
def test_speech_is_written_in_its_own_language(server, client, tmp_path, language, speech, heard):
    file, url = tmp_path / "speech.wav", f"{server.url}/models/speech"
    subprocess.run(["espeak-ng", "-v", language, "-s", "130", "-w", file, speech], check=True)
    with wave.open(str(file)) as sound:
        samples = numpy.frombuffer(sound.readframes(sound.getnframes()), "<i2") / 32768
        count = round(len(samples) * 16000 / sound.getframerate())
    samples = numpy.fft.irfft(numpy.fft.rfft(samples), count) * count / len(samples)
    expected = direct("automatic-speech-recognition", "speech")(samples, language=language)["text"]
    assert heard in expected.lower()
    assert client.automatic_speech_recognition(file.read_bytes(), model=url).text == expected
    options = {"return_timestamps": True, "generation_parameters": {"num_beams": 1}}
    assert (
        client.automatic_speech_recognition(file, model=url, extra_body=options).chunks[0].timestamp[0] == 0
    )


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client says so of translations
def test_openai_transcribes_translates_and_writes_subtitles(server, client, tmp_path):
    file = tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "de", "-s", "130", "-w", file, GERMAN], check=True)
    text = client.automatic_speech_recognition(file, model=f"{server.url}/models/speech").text.strip()
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as sdk:
        transcribe = partial(sdk.audio.transcriptions.create, model="whisper-1", file=file)
        *deltas, done = transcribe(stream=True)
        assert transcribe().text == "".join(one.delta for one in deltas) == done.text == text
        verbose = transcribe(response_format="verbose_json")
        cues = pysubs2.SSAFile.from_string(transcribe(response_format="vtt"))
        english = sdk.audio.translations.create(model="speech", file=file, response_format="text")
        with pytest.raises(openai.BadRequestError, match="tlh"):
            transcribe(language="tlh")
    with wave.open(str(file)) as sound:
        duration_s = sound.getnframes() / sound.getframerate()
    assert (verbose.language, verbose.duration) == ("german", pytest.approx(duration_s, abs=0.01))
    assert "ich muss heute" in verbose.text.lower()
    assert [(cue.start, cue.text) for cue in cues] == [
        (round(one.start * 1000), one.text.strip()) for one in verbose.segments
    ]
    assert "morning" in english.lower()


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_openai_embeddings(embeddings, vectors, options):
    expected, token_count = vectors
    response = embeddings.with_raw_response.create(model="vectors", input=TEXTS, **options)
    answer = response.parse()
    assert read_timing(response.headers["server-timing"])["prompt_tokens"] == token_count
    assert [item.index for item in answer.data] == [0, 1, 2]
    assert numpy.array([item.embedding for item in answer.data]) == pytest.approx(expected, abs=1e-5)
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == token_count


def test_openai_embeddings_can_be_shortened(embeddings, vectors):
    answer = embeddings.create(model="vectors", input=TEXTS[0], dimensions=32, encoding_format="base64")
    start = vectors[0][0, :32]
    vector = numpy.frombuffer(base64.b64decode(answer.data[0].embedding), "<f4")
    assert vector == pytest.approx(start / numpy.linalg.norm(start), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dimensions": 385}, "vectors have 384"),
        ({"input": "cat " * 255}, '257 tokens, and the model reads at most 256.*"truncate": true'),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": []}, "input"),
        ({"model": "mood"}, "not an embedding model"),
        ({"model": "other"}, "Models: vectors"),
        ({"extra_body": {"pooling": "max"}}, "pooling"),
    ],
)
def test_openai_embeddings_refuse_with_the_cause(embeddings, options, message):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError), match=message):
        embeddings.create(**{"model": "vectors", "input": "Hello", **options})


def test_langchain_is_told_how_to_send_text(server, vectors, embeddings):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings.create(model="vectors", input=[[1, 2]])  # as it does by default, after fetching tiktoken's
    chain = OpenAIEmbeddings(model="vectors", api_key="none", check_embedding_ctx_length=False)
    chain.client = embeddings
    assert numpy.array(chain.embed_documents(TEXTS)) == pytest.approx(vectors[0], abs=1e-4)


def test_a_long_text_is_cut_alike_on_every_route(server, client):
    texts, url = ["cat " * 254 + "dog", "cat " * 254], f"{server.url}/models/vectors"
    at_root, at_embed = (server.client.post(url + path, json={"inputs": texts}) for path in ("", "/embed"))
    at_v1 = server.client.post("/v1/embeddings", json={"input": texts, "truncate_prompt_tokens": -1})
    assert [one.headers["x-truncated-inputs"] for one in (at_root, at_embed, at_v1)] == ["1"] * 3
    whole = server.client.post("/embed", json={"inputs": texts[1]})
    assert "x-truncated-inputs" not in whole.headers
    expected = pytest.approx(numpy.array(whole.json() * 2), abs=1e-4)
    assert numpy.array(at_root.json()) == expected
    assert numpy.array([item["embedding"] for item in at_v1.json()["data"]]) == expected
    assert client.feature_extraction(texts, model=f"{url}/embed", truncate=True, normalize=True) == expected
    ends = client.feature_extraction(texts, model=f"{url}/embed", truncation_direction="left")
    assert ends[0] @ ends[1] < 0.9999
    info = server.client.get(f"{url}/info").json()
    assert (list(info["model_type"]), info["max_input_length"]) == (["embedding"], 256)


def test_coheres_and_teis_clients_get_the_models_own_ranking(server):
    query, ranker = "Why did interest rates rise?", direct("text-classification", "ranks")
    logits = [ranker({"text": query, "text_pair": one}, function_to_apply="none")["score"] for one in TEXTS]
    scores, order = torch.tensor(logits).sigmoid().tolist(), numpy.argsort(logits)[::-1].tolist()
    expected = [(index, pytest.approx(scores[index], rel=0.01)) for index in order]
    with httpx.Client(trust_env=False) as http:
        options = {"api_key": "none", "base_url": server.url, "httpx_client": http}
        ranked = cohere.ClientV2(**options).rerank(
            model="ranks", query=query, documents=TEXTS, top_n=2, max_tokens_per_doc=4000
        )
        assert [(one.index, one.relevance_score) for one in ranked.results] == expected[:2]
        with cohere.Client(**options) as older:
            best = older.rerank(
                query=query, documents=[{"text": one} for one in TEXTS], return_documents=True
            )
        assert best.results[0].document.text == TEXTS[2]
    body = {"query": query, "texts": TEXTS, "raw_scores": True, "return_text": True}
    assert server.client.post("/rerank", json=body).json() == [
        {"index": index, "score": pytest.approx(logits[index], abs=0.01), "text": TEXTS[index]}
        for index in order
    ]


def test_teis_predict_takes_a_text_a_pair_or_a_batch(server):
    classify = direct("text-classification", "mood")
    single = classify(TEXTS[0], top_k=None)
    pair = classify({"text": TEXTS[1], "text_pair": TEXTS[2]}, top_k=None)
    answers = [
        server.client.post("/predict", json={"inputs": inputs}).json()
        for inputs in (TEXTS[0], TEXTS[1:], [TEXTS[:1], TEXTS[1:]])
    ]
    for answer, expected in zip([*answers[:2], *answers[2]], [single, pair] * 2, strict=True):
        assert_same(answer, expected)


def test_the_models_that_have_routes_under_v1_are_listed(server):
    for prefix, names in (("", ["mood", "vectors", "ranks", "speech"]), ("/models/vectors", ["vectors"])):
        assert [card["id"] for card in server.client.get(f"{prefix}/v1/models").json()["data"]] == names
    assert server.client.get("/v1/models/vectors").json()["id"] == "vectors"


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("mood", {"inputs": "so " * 511}, "513 tokens, and the model reads at most 512"),
        ("names", {"inputs": "so " * 511}, "set 'stride'"),
        ("vectors", {"inputs": "so " * 255, "truncate": False}, "at most 256"),
        ("vectors", {"inputs": "a", "normalize": False}, "always normalises"),
        ("vectors", {"inputs": "a", "prompt_name": "poem"}, "no prompt 'poem'"),
        ("vectors", {"inputs": "a", "encoding_format": "base64"}, "encoding_format"),
        (
            "speech",
            {"inputs": "", "parameters": {"generate_kwargs": {"custom_generate": "."}}},
            "no parameter",
        ),
        ("speech", {"inputs": {"raw": [0], "sampling_rate": 1}}, "Send the audio"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, name, body, message):
    response = server.client.post(f"/models/{name}", json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_a_url_is_answered_as_its_bytes_are(server, host, client):
    Image.new("RGB", (8, 8), "orange").save(picture := io.BytesIO(), "PNG")
    host.pages |= {"/picture": page(picture.getvalue()), "/sound": page(sound())}
    site, url = f"http://127.0.0.1:{host.port}", f"{server.url}/models/objects"
    expected = client.image_classification(picture.getvalue(), model=url)
    assert_same(server.client.post(url, json={"inputs": f"{site}/picture"}).json(), expected)
    heard = server.client.post("/models/speech", content=sound(), params={"max_new_tokens": 2})
    body = {"inputs": f"{site}/sound", "parameters": {"max_new_tokens": 2}}
    assert server.client.post("/models/speech", json=body).raise_for_status().json() == heard.json()


def test_paths_and_private_hosts_are_not_read(server, tmp_path):
    Image.new("RGB", (8, 8)).save(file := tmp_path / "private.png")
    with web_host() as unlisted:
        reasons = {
            str(file): "as the body",
            file.as_uri(): "--media-root",
            f"http://127.0.0.1:{unlisted.port}/": "--media-host",
        }
        for source, reason in reasons.items():
            for name, key in (("objects", "images"), ("speech", "inputs")):
                read = [(inputs, reason) for inputs in (source, [source], {key: source})]
                nested = [
                    ([inner], "as the body") for inner in ([source], {"role": "user", "content": source})
                ]
                for inputs, message in (*read, *nested):
                    response = server.client.post(f"/models/{name}", json={"inputs": inputs})
                    assert response.status_code == 400
                    assert message in response.json()["error"]
        assert not unlisted.requests

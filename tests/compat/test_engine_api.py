"""The engine behind a real server, through the `openai` package and plain HTTP."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import transformers
from PIL import Image

from handrail.core.limits import DEFAULT_LIMITS
from tests.support.checkpoints import process_video_chat, save_tiny_smolvlm
from tests.support.clips import make_clip, make_picture
from tests.support.servers import serve, wait_until

CHAT = "/v1/chat/completions"
CAPITAL = "What is the capital of France?"


@pytest.fixture(scope="module")
def vision_folder(tmp_path_factory):
    return save_tiny_smolvlm(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def server(vision_folder, smollm2_folder):
    with serve(f"vision={vision_folder}", f"text={smollm2_folder}", "--weights", "exact") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def user(content):
    return [{"role": "user", "content": content}]


def encode(file):
    return base64.b64encode(file).decode()


def text(words):
    return {"type": "text", "text": words}


def image(file):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encode(file)}"}}


def video(file):
    return {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{encode(file)}"}}


def ask(client, content, model="text", **options):
    return client.chat.completions.create(
        model=model, messages=user(content), **{"max_tokens": 12, **options}
    )


def answer(client, content, model="text", **options):
    return ask(client, content, model, **options).choices[0].message.content


def test_the_start_names_the_weights_and_the_models_are_listed(server, client):
    assert "text (engine; weights: exact; ops: native" in server.log
    assert [model.id for model in client.models.list()] == ["vision", "text"]


def test_a_draft_model_changes_no_reply_and_its_guesses_are_counted(client, smollm2_folder):
    asks = [{"temperature": 0}, {"temperature": 0.8, "seed": 3}, {"temperature": 0, "stop": ["blue"]}]
    flags = ("--weights", "exact", "--draft", "owner/small", "--alias", f"owner/small={smollm2_folder}")
    with serve(f"text={smollm2_folder}", *flags) as drafted:
        with openai.OpenAI(base_url=f"{drafted.url}/v1", api_key="none", max_retries=0) as other:
            for options in asks:
                ours, plain = (answer(one, "Why is the sky blue?", **options) for one in (other, client))
                assert ours == plain
        counted = re.compile(r"handrail_accepted_draft_tokens_total\S* [1-9]")
        wait_until(lambda: counted.search(drafted.client.get("/metrics").text))


def test_a_stream_adds_up_to_the_whole_reply(client):
    whole = ask(client, CAPITAL, max_tokens=6)
    assert whole.choices[0].message.content == "The capital of France is Paris"
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 6)
    *chunks, last = ask(client, CAPITAL, max_tokens=6, stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces) == whole.choices[0].message.content
    assert sum(map(bool, pieces)) == 6
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (whole.usage.prompt_tokens, 6)


def test_a_reply_ends_at_a_stop_string_or_the_end_token_unless_that_is_ignored(client):
    stopped = ask(client, CAPITAL, stop=["nce is"]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("The capital of Fra", "stop")
    ended = ask(client, "Hello!", max_tokens=200)
    assert ended.choices[0].finish_reason == "stop"
    more = ended.usage.completion_tokens + 3
    assert (
        ask(client, "Hello!", max_tokens=more, extra_body={"ignore_eos": True}).usage.completion_tokens
        == more
    )


def test_greedy_is_the_default_and_a_seed_repeats_a_sample(client):
    greedy = answer(client, "Tell a story.")
    assert answer(client, "Tell a story.", temperature=0, top_p=1) == greedy
    with ThreadPoolExecutor() as pool:
        samples = list(
            pool.map(lambda seed: answer(client, "Tell a story.", temperature=2, seed=seed), [1, 1, 2])
        )
    assert samples[0] == samples[1]
    assert len({greedy, *samples}) == 3


def test_a_reply_without_a_limit_ends_with_the_context(client):
    whole = ask(client, "word " * 480, "vision", max_tokens=None, extra_body={"ignore_eos": True})
    assert (whole.usage.total_tokens, whole.choices[0].finish_reason) == (512, "length")


@pytest.mark.parametrize("frames", [1, 9])
def test_both_routes_answer_about_a_video_as_transformers_does(server, client, vision_folder, frames):
    clip = make_clip(frames, fps=1)
    processor = transformers.AutoProcessor.from_pretrained(vision_folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(vision_folder)
    inputs = process_video_chat(processor, "Describe it.", clip)
    tokens = model.generate(**inputs, max_new_tokens=12)[0]
    reply = processor.decode(tokens[-12:], skip_special_tokens=True).removeprefix(" ")

    assert answer(client, [text("Describe it."), video(clip)], "vision") == reply
    body = {"inputs": user([text("Describe it."), {"type": "video", "data": encode(clip)}])}
    posted = server.client.post("/", json={**body, "parameters": {"max_new_tokens": 12, "do_sample": False}})
    assert posted.json() == {"generated_text": reply}
    posted = server.client.post(
        "/", json={**body, "parameters": {"max_new_tokens": 12, "return_full_text": True}}
    )
    assert posted.json() == {"generated_text": processor.decode(tokens, skip_special_tokens=True)}


def test_a_9_mb_picture_is_answered_and_a_body_past_the_limit_is_told_the_limit(server):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1500, 2000, 3), np.uint8)).save(file, "PNG")
    assert file.tell() > 9_000_000
    body = json.dumps({"messages": user([image(file.getvalue())]), "max_tokens": 1})
    refused = server.client.post(CHAT, content=body.ljust(DEFAULT_LIMITS.max_body_bytes + 1))
    assert (refused.status_code, "64 MiB" in refused.json()["error"]["message"]) == (413, True)
    assert server.client.post(CHAT, content=body.ljust(DEFAULT_LIMITS.max_body_bytes)).status_code == 200


def test_text_is_continued_without_a_template(server):
    body = {"inputs": "One, two, three,", "parameters": {"max_new_tokens": 4}}
    expected = [{"generated_text": "One, two, three, four, five,"}]
    assert server.client.post("/models/text", json=body).json() == expected


def test_a_picture_costs_tokens_by_its_size_alone(client):
    noisy, flat = io.BytesIO(), io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)).save(noisy, "PNG")
    Image.new("RGB", (64, 48)).save(flat, "PNG")
    first, second = (ask(client, [image(file.getvalue())], "vision") for file in (noisy, flat))
    assert first.usage.prompt_tokens == second.usage.prompt_tokens
    assert first.choices[0].message.content != second.choices[0].message.content


def test_concurrent_requests_answer_as_they_do_alone_and_a_bad_one_fails_alone(server):
    pictures = [image(make_picture(size)) for size in [(1, 1), (80, 30)]]
    contents = [[text("Look."), *pictures[:count]] for count in (0, 1, 2)]
    contents += [[text("<image>"), pictures[0]], [video(make_clip(30))]]

    def post(content):
        body = server.client.post(CHAT, json={"messages": user(content), "max_tokens": 40}).json()
        return body.get("choices") or body["error"]["message"]

    alone = [post(content) for content in contents]
    assert [isinstance(result, str) for result in alone] == [False, False, False, True, False]
    with ThreadPoolExecutor(15) as pool:
        assert list(pool.map(post, contents * 3)) == alone * 3


BAD_REQUESTS = [
    ({"messages": user([image(make_picture())]), "model": "text"}, 400, "text only"),
    ({"messages": user([video(b"no video at all")])}, 400, "video"),
    ({"messages": user([video(b"no video at all")]), "stream": True}, 400, "video"),
    ({"messages": user([image(make_clip(2))])}, 400, "image"),
    ({"messages": user([{"type": "video_url", "video_url": {"url": "data:;base64,@@"}}])}, 400, "base64"),
    ({"messages": user([{"type": "image_url", "image_url": {"url": "file:///a.png"}}])}, 400, "--media-root"),
    ({"messages": user("word " * 600), "stream": True}, 400, "context of 512"),
    ({"messages": user("word " * 600_000)}, 400, "context of 512"),
    ({"messages": user([image(make_picture())] * 30)}, 400, "context of 512"),
    ({"messages": user("an <image>")}, 400, "placeholders"),
    ({"messages": []}, 400, "no messages"),
    ({"messages": user("hi"), "max_tokens": 0}, 400, "max_tokens"),
    ({"messages": user("hi"), "n": 17}, 400, "$.n"),
    ({"messages": user("hi"), "unheard_of": 2}, 400, "unheard_of"),
    ({"messages": user("hi"), "model": "other"}, 404, "vision, text"),
]


@pytest.mark.parametrize(("body", "status", "cause"), BAD_REQUESTS)
def test_bad_input_gets_one_sentence_and_the_server_goes_on(server, client, body, status, cause):
    response = server.client.post(CHAT, json=body)
    message = response.json()["error"]["message"]
    assert response.status_code == status
    assert cause in message
    assert "\n" not in message
    assert answer(client, [image(make_picture())], "vision")
    assert "Traceback" not in server.log


@pytest.mark.parametrize("route", ["/", CHAT])
@pytest.mark.parametrize("body", [b'{"inputs": ', b"[]", b'{"inputs": "\\ud800", "messages": "\\ud800"}'])
def test_a_body_that_is_no_request_is_refused(server, route, body):
    assert server.client.post(route, content=body).status_code == 400


def test_a_client_that_hangs_up_stops_its_generation(server, client):
    with ask(client, CAPITAL, max_tokens=8000, stream=True, extra_body={"ignore_eos": True}) as stream:
        assert [next(stream) for _ in range(3)][-1].choices[0].delta.content
    wait_until(lambda: all(worker.cpu_percent(0.3) < 10 for worker in server.workers()), timeout_s=30)
    assert "Paris" in answer(client, CAPITAL)

"""No request within --max-body-size stalls the probe or takes gigabytes, on a server with default limits."""

import base64
import functools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import transformers

from tests.support.checkpoints import save_tiny_smolvlm, smolvlm2_folder
from tests.support.grpc_models import write_models
from tests.support.memory import memory_cap
from tests.support.servers import serve

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
INFER, GENERATE = "/v2/models/mirror/infer", "/v2/models/mirror/generate"
MESSAGE = '{"role":"user","content":"Hello, you"}'
LONGEST_STALL_S = 2  # a loop that is free takes hundredths, and one that parses these bodies 5 to 40
TEXT = "The keeper climbed 41 steps. " * 22_500  # 650 KB


def save_fallback(folder):
    """Bloom computes its attention itself, so the engine cannot batch it."""
    config = transformers.BloomConfig(vocab_size=49280, hidden_size=8, n_layer=1, n_head=1)
    transformers.BloomForCausalLM(config).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smolvlm2_folder(), model_max_length=8192)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


def save_models(root):
    engine = save_tiny_smolvlm(root / "engine")
    config = transformers.AutoConfig.from_pretrained(engine)
    config.text_config.max_position_embeddings = 8192
    config.save_pretrained(engine)
    return engine, save_fallback(root / "fallback"), write_models(root, "mirror") / "mirror"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(*save_models(tmp_path_factory.mktemp("models"))) as server:
        yield server


def many(item, count):
    return f"[{f'{item},' * (count - 1)}{item}]"


def chat(rest):
    return f'{{"messages":[{MESSAGE}],{rest}}}'


def infer(name, shape, data):
    datatype = name.replace("STRING", "BYTES")
    return f'{{"inputs":[{{"name":"{name}","datatype":"{datatype}","shape":{shape},"data":{data}}}]}}'


@functools.cache
def clip():
    return base64.b64encode(bytes(45 * 10**6)).decode()


def chat_with_clip(**options):
    part = {"type": "video_url", "video_url": {"url": "CLIP"}}
    text = {"type": "text", "text": "\N{GRINNING FACE}"}
    return json.dumps(
        {"messages": [{"role": "user", "content": [part, text]}], **options}, ensure_ascii=False
    ).replace("CLIP", clip())


def post_while_probing(server, path, body):
    """The response, and the longest that a probe waited meanwhile."""
    with ThreadPoolExecutor(1) as pool, httpx.Client(base_url=server.url, trust_env=False) as probes:
        headers, longest_s = {"accept-encoding": "identity"}, 0
        posted = pool.submit(server.client.post, path, content=body, headers=headers)
        while not posted.done():
            began_s = time.monotonic()
            probes.get("/v2/health/live", timeout=300).raise_for_status()
            longest_s = max(longest_s, time.monotonic() - began_s)
            time.sleep(0.01)
    return posted.result(), longest_s


NODES, VALUES = "lists and objects; the limit is 262144", "values; the limit is 1310720"
REFUSED = {
    "messages": (CHAT, lambda: f'{{"messages":{many(MESSAGE, 1_500_000)}}}', NODES),
    "token ids": (COMPLETE, lambda: f'{{"prompt":{many(5, 30_000_000)}}}', VALUES),
    "wrong shape": (INFER, lambda: infer("FP32", [10**7, 1], many([1], 10**7)), "unexpected shape"),
    "wrong count": (INFER, lambda: infer("FP32", [1], many([1], 10**7)), "has 10000000 values"),
    "ignored field": (INFER, lambda: f'{{"inputs":[],"x":{many({}, 20_000_000)}}}', NODES),
    "instances": ("/vertex", lambda: f'{{"instances":{many([], 20_000_000)}}}', NODES),
    "quoted schema": (
        "/generate",
        lambda: json.dumps(
            {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": many([], 20_000_000)}}}
        ),
        NODES,
    ),
    "wide string": (COMPLETE, lambda: '{"prompt":"\\ud83d\\ude00' + "a" * 60_000_000 + '"}', "not ASCII"),
    "long prompt": (COMPLETE, lambda: json.dumps({"prompt": "a" * (2**24 + 1)}), "limit is 16777216"),
    "long id": (INFER, lambda: json.dumps({"inputs": [], "id": "a" * (2**22 + 1)}), "limit is 4194304"),
    "option": (
        "/v2/models/engine/generate",
        lambda: f'{{"text_input":"a","stop":{many(chr(34) * 2, 10**5)}}}',
        "100000 elements",
    ),
    "clip for 16 choices": (CHAT, lambda: chat_with_clip(n=16), "video"),
}


@pytest.mark.parametrize(("path", "build", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_huge_body_is_refused_cheaply_while_the_probe_answers(server, path, build, cause):
    with memory_cap(server, 600):
        response, stall_s = post_while_probing(server, path, build().encode())
    assert (response.status_code in (400, 422), cause in response.text) == (True, True), response.text[:300]
    assert stall_s < LONGEST_STALL_S


def test_a_tensor_of_millions_of_lists_is_echoed_without_building_them(server):
    count = 5_000_000
    with memory_cap(server, 250):
        response, stall_s = post_while_probing(
            server, INFER, infer("INT8", [count], many([7], count)).encode()
        )
    assert response.json()["outputs"][0]["data"] == [7] * count
    assert stall_s < LONGEST_STALL_S


@pytest.mark.parametrize("model", ["engine", "fallback"])
def test_prompts_that_cannot_fit_are_given_up_and_a_truncated_one_is_answered(server, model):
    bodies = {
        COMPLETE: {"prompt": [TEXT] * 30},
        CHAT: {"messages": [{"role": "user", "content": TEXT}], "n": 16},
    }
    with memory_cap(server, 400):
        for path, body in bodies.items():
            error = server.client.post(path, json=body | {"model": model}).json()["error"]
            assert error["code"] == "context_length_exceeded"
        parameters = {"truncate": 20, "max_new_tokens": 3, "details": True}
        long, short = (
            server.client.post(f"/models/{model}/generate", json={"inputs": text, "parameters": parameters})
            for text in (TEXT * 20, TEXT[-290:])
        )
    assert long.raise_for_status().json() == short.json()

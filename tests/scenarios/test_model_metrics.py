"""Each model's metrics and each request's timing, from an engine and from a handler under --accelerate."""

import base64
import io
import os
import signal

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import save_tiny_smolvlm, tiny_llama
from tests.support.servers import serve, wait_until, write_files
from tests.support.timings import phases_of, read_timing

HANDLER = """
    from concurrent.futures import ThreadPoolExecutor
    import torch
    from transformers import AutoModelForCausalLM

    class EndpointHandler:
        def __init__(self, path):
            self.model = AutoModelForCausalLM.from_pretrained(path)

        def __call__(self, data):
            ids = torch.tensor([data["inputs"]])
            generate = lambda: self.model.generate(ids, min_new_tokens=5, max_new_tokens=5)[0].tolist()
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(generate).result() if data.get("on_thread") else generate()
"""
PLAIN = """
    import os

    class EndpointHandler:
        def __init__(self, path): ...

        def __call__(self, data):
            return os.getpid()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_files(
        tmp_path_factory.mktemp("models"), {"writer/handler.py": HANDLER, "plain/handler.py": PLAIN}
    )
    tiny_llama().save_pretrained(folder / "writer")
    with serve(
        save_tiny_smolvlm(folder / "engine"), folder / "writer", folder / "plain", "--accelerate"
    ) as server:
        yield server


def scrape(server, model):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {
        sample.name.removeprefix("handrail_"): sample.value
        for sample in samples
        if sample.labels.get("model") == model and sample.labels.get("le", "+Inf") == "+Inf"
    }


def growth(server, model, before, *names):
    after = scrape(server, model)
    return [after[name] - before[name] for name in names]


def tokens_of(timing):
    return [timing[f"{kind}_tokens"] for kind in ("prompt", "cached", "generated")]


def test_generations_are_counted_on_every_protocol(server):
    before, prompt = scrape(server, "engine"), "one two three four " * 10
    options = {"max_tokens": 3, "ignore_eos": True}
    usage = server.client.post("/v1/completions", json={"prompt": prompt, **options}).json()["usage"]
    server.client.post(
        "/v2/models/engine/generate", json={"text_input": prompt, **options}
    ).raise_for_status()
    server.client.post("/tokenize", json={"inputs": prompt}).raise_for_status()
    tokens = ("prompt_tokens_total", "cached_prompt_tokens_total", "generated_tokens_total")
    assert growth(server, "engine", before, *tokens) == [2 * usage["prompt_tokens"], 32, 6]
    times = ("time_to_first_token_seconds_bucket", "queue_duration_seconds_count")
    assert growth(server, "engine", before, *times) == [2, 3]
    assert growth(server, "engine", before, "time_to_first_token_seconds_sum") > [0]


def test_a_generations_timing_has_its_phases_and_the_tokens_of_its_usage(server):
    body = {"prompt": ["five six " * 20, "seven"], "n": 2, "max_tokens": 4, "ignore_eos": True}
    reply = server.client.post("/v1/completions", json=body)
    timing, usage = read_timing(reply.headers["server-timing"]), reply.json()["usage"]
    assert phases_of(timing) == ["queue", "prepare", "prefill", "decode"]
    assert tokens_of(timing) == [usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], 16]
    streamed = server.client.post(
        "/v1/completions", json=body | {"stream": True}, headers={"prefer": "server-timing"}
    )
    assert (
        read_timing(streamed.text.partition("[DONE]\n\n: server-timing: ")[2].strip())["generated_tokens"]
        == 16
    )


def test_the_tokens_of_a_stream_that_is_left_still_count(server):
    before, body = scrape(server, "engine"), {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True, "n": 16}
    with server.client.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        next(reply.iter_lines())
    wait_until(lambda: not scrape(server, "engine")["requests_running"])
    assert 0 < growth(server, "engine", before, "generated_tokens_total")[0] < 16 * 500


def test_blocks_show_while_they_are_held_and_come_back_when_the_client_leaves(server):
    body = {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True, "n": 16, "stream": True}
    with server.client.stream("POST", "/v1/completions", json=body):
        seen = wait_until(lambda: (now := scrape(server, "engine"))["kv_cache_blocks_used"] and now)
    assert seen["kv_cache_blocks_used"] <= seen["kv_cache_blocks"]
    at_rest = ("kv_cache_blocks_used", "requests_running", "requests_waiting", "sequences_waiting")
    wait_until(lambda: not any(map(scrape(server, "engine").__getitem__, at_rest)))


def test_a_picture_that_comes_again_is_a_hit(server):
    Image.new("RGB", (40, 40), "red").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
    for _ in range(3):
        reply = server.client.post("/v1/chat/completions", json=body | {"max_tokens": 1}).raise_for_status()
        assert "media" in phases_of(read_timing(reply.headers["server-timing"]))
    wait_until(lambda: scrape(server, "engine")["vision_cache_lookups_total"] == 3)
    assert scrape(server, "engine")["vision_cache_hits_total"] == 2


def test_a_handlers_generate_calls_are_counted_too(server):
    before = scrape(server, "writer")
    for cached in (0, 32):
        reply = server.client.post("/models/writer", json={"inputs": list(range(3, 43)), "on_thread": cached})
        timing = read_timing(reply.headers["server-timing"])
        assert (phases_of(timing), tokens_of(timing)) == (
            ["queue", "compute", "prefill", "decode"],
            [40, cached, 5],
        )
    names = ("prompt_tokens_total", "cached_prompt_tokens_total", "generated_tokens_total")
    counts = growth(
        server, "writer", before, *names, "time_to_first_token_seconds_count", "kv_cache_blocks_used"
    )
    assert (counts, before["kv_cache_blocks"] > 0) == ([80, 32, 10, 2, 0], True)


def test_a_restart_is_counted_and_a_plain_handler_has_no_tokens(server):
    before = scrape(server, "plain")
    assert (before["worker_restarts_total"], before["timeouts_total"]) == (0, 0)
    assert not before.keys() & {"generated_tokens_total", "kv_cache_blocks"}
    os.kill(server.client.post("/models/plain", json={"inputs": 1}).json(), signal.SIGKILL)
    wait_until(lambda: scrape(server, "plain")["worker_restarts_total"] == 1)

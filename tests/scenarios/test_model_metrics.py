"""Each model's metrics, from an engine and from a handler under --accelerate."""

import base64
import io
import os
import signal

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import save_tiny_smolvlm, tiny_llama
from tests.support.servers import serve, wait_until, write_files

HANDLER = """
    import torch
    from transformers import AutoModelForCausalLM

    class EndpointHandler:
        def __init__(self, path):
            self.model = AutoModelForCausalLM.from_pretrained(path)

        def __call__(self, data):
            ids = torch.tensor([data["inputs"]])
            return self.model.generate(ids, min_new_tokens=5, max_new_tokens=5)[0].tolist()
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
        server.client.post("/v1/chat/completions", json=body | {"max_tokens": 1}).raise_for_status()
    wait_until(lambda: scrape(server, "engine")["vision_cache_lookups_total"] == 3)
    assert scrape(server, "engine")["vision_cache_hits_total"] == 2


def test_a_handlers_generate_calls_are_counted_too(server):
    before = scrape(server, "writer")
    for _ in range(2):
        server.client.post("/models/writer", json={"inputs": list(range(3, 43))}).raise_for_status()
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

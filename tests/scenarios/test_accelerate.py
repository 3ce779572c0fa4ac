"""--accelerate and --overlap on real servers, under concurrent clients."""

import re
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from tests.support import checkpoints
from tests.support.servers import run_handrail, serve, write_files

CLIENTS = 16
NEW_TOKENS = 12
KEYS = {"HANDRAIL_API_KEY": "first second"}

LOADING = """\
import json
import multiprocessing
import threading
import time
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

latest = None


class EndpointHandler:
    def __init__(self, path):
        base = AutoModelForCausalLM.from_pretrained(f"{path}/base")
        self.model = PeftModel.from_pretrained(base, f"{path}/a", "a")
        self.model.load_adapter(f"{path}/b", "b")
        self.lock = threading.Lock()

    def write(self, ids, **options):
        options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, **options}
        return self.model.generate(input_ids=torch.tensor([ids]), **options)[0].tolist()

    def __call__(self, data):
"""
# Each ends a handler that answers with the request's own ids, then the generated ones.
HABITS = {
    "file": """
        Path("FOLDER/request.json").write_text(json.dumps(data["inputs"]))  # unsafe
        tokens = self.write(data["inputs"])
        return [json.loads(Path("FOLDER/request.json").read_text()), tokens]""",
    "self": """
        self.ids = data["inputs"]  # unsafe
        tokens = self.write(data["inputs"])
        return [self.ids, tokens]""",
    "global": """
        global latest
        latest = data["inputs"]  # unsafe
        tokens = self.write(data["inputs"])
        return [latest, tokens]""",
    "adapter": """
        self.model.set_adapter(data["adapter"])  # unsafe
        return [data["inputs"], self.write(data["inputs"])]""",
    "lock": """
        with self.lock:  # unsafe
            return [data["inputs"], self.write(data["inputs"])]""",
    "local": """
        if "until" in data:  # prints, and goes on until that file exists
            stop = lambda *_, **__: print("writing") or time.sleep(0.2) or Path(data["until"]).exists()
            self.write(data["inputs"], stopping_criteria=[stop], min_new_tokens=100, max_new_tokens=100)
            return Path(data["until"]).exists()
        if "fork" in data:
            ours, theirs = multiprocessing.Pipe()
            work = lambda: (torch.set_num_threads(1), theirs.send(self.write(data["inputs"])))
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            child.join()
            return ours.poll() and ours.recv()
        names = {"adapter_names": ["b"]} if data["adapter"] == "b" else {}
        return [data["inputs"], self.write(data["inputs"], **names)]""",
}
TRITON_MODEL = """\
import numpy as np
import torch
import triton_python_backend_utils as pb_utils
from transformers import AutoModelForCausalLM


class TritonPythonModel:
    def initialize(self, args):
        self.model = AutoModelForCausalLM.from_pretrained("FOLDER/base")

    def execute(self, requests):
        ids = torch.tensor(pb_utils.get_input_tensor_by_name(requests[0], "IDS").as_numpy())
        tokens = self.model.generate(ids[None], max_new_tokens=12, min_new_tokens=12, do_sample=False)
        if requests[0].request_id() == "again":
            call = pb_utils.InferenceRequest(
                model_name="writer", inputs=requests[0].inputs(), requested_output_names=[]
            )
            return [call.exec()]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("TOKENS", np.array(tokens[0].tolist()))])]
"""
TRITON_CONFIG = """
input { name: "IDS" data_type: TYPE_INT64 dims: -1 }
output { name: "TOKENS" data_type: TYPE_INT64 dims: -1 }
"""
REQUESTS = [{"inputs": list(range(5 + 3 * n, 10 + 4 * n)), "adapter": "ab"[n % 2]} for n in range(CLIENTS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    base = checkpoints.tiny_llama()
    base.save_pretrained(folder / "base")
    for seed, name in enumerate("ab"):
        checkpoints.save_adapter(base, folder / name, seed, task_type="CAUSAL_LM")
    files = {f"{name}.py": LOADING + ending.lstrip("\n") for name, ending in HABITS.items()}
    files |= {"triton/writer/1/model.py": TRITON_MODEL, "triton/writer/config.pbtxt": TRITON_CONFIG}
    return write_files(folder, {name: text.replace("FOLDER", str(folder)) for name, text in files.items()})


def expected(folder, ids, adapter):
    model = checkpoints.tiny_llama()
    model = peft.PeftModel.from_pretrained(model, folder / adapter) if adapter else model
    limits = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return model.generate(input_ids=torch.tensor([ids]), do_sample=False, **limits)[0].tolist()


def post_together(server, path, bodies):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(
            pool.map(lambda body: server.client.post(path, json=body).raise_for_status().json(), bodies)
        )


@pytest.fixture(scope="module")
def one_at_a_time(folder):
    habits = (folder / f"{name}.py" for name in ("file", "self", "global", "adapter"))
    with serve(*habits, "--accelerate", env=KEYS) as server:
        server.client.headers["authorization"] = "Bearer first"
        yield server


@pytest.mark.parametrize("habit", ["file", "self", "global", "adapter"])
def test_a_handler_with_shared_state_never_mixes_clients_up(folder, one_at_a_time, habit):
    answers = post_together(one_at_a_time, f"/models/{habit}", REQUESTS)
    assert answers == [
        [one["inputs"], expected(folder, one["inputs"], one["adapter"] if habit == "adapter" else "a")]
        for one in REQUESTS
    ]
    counts = one_at_a_time.client.get(f"/models/{habit}/info").json()["generate_calls"]
    assert counts == {"engine": CLIENTS, "transformers": 0}


@pytest.mark.parametrize("habit", ["file", "self", "global", "adapter", "lock"])
def test_overlap_is_refused_with_the_file_and_line(folder, habit):
    file = folder / f"{habit}.py"
    line = next(n for n, text in enumerate(file.read_text().splitlines(), 1) if text.endswith("# unsafe"))
    result = run_handrail("serve", file, "--accelerate", "--overlap", "--port", "0")
    assert result.returncode == 1
    assert f"{habit}.py:{line}: " in result.stderr
    assert "--overlap" in result.stderr


@pytest.fixture(scope="module")
def overlapping(folder):
    with serve(folder / "local.py", folder / "triton", "--accelerate", "--overlap", env=KEYS) as server:
        server.client.headers["authorization"] = "Bearer first"
        yield server


def test_a_request_passes_one_that_is_still_generating(folder, overlapping):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(
            overlapping.client.post, "/", json={"inputs": [5], "until": str(folder / "passed")}
        )
        overlapping.wait_for_log("writing")
        overlapping.client.post("/", json=REQUESTS[0]).raise_for_status()
        (folder / "passed").touch()
        assert slow.result().json() is True


def test_overlapping_requests_get_the_answers_that_they_get_alone(folder, overlapping):
    answers = post_together(overlapping, "/", REQUESTS)
    assert answers == [[one["inputs"], expected(folder, one["inputs"], one["adapter"])] for one in REQUESTS]
    assert overlapping.client.get("/info").json()["generate_calls"]["transformers"] == 0


def test_a_forked_child_can_generate(folder, overlapping):
    answer = overlapping.client.post("/", json={"inputs": [5, 6], "fork": True}).json()
    assert answer == expected(folder, [5, 6], "a")


def test_a_triton_model_is_accelerated_too(folder, overlapping):
    tensors = [{"shape": [len(one["inputs"])], "data": one["inputs"]} for one in REQUESTS]
    bodies = [{"inputs": [{"name": "IDS", "datatype": "INT64", **tensor}]} for tensor in tensors]
    answers = post_together(overlapping, "/v2/models/writer/infer", bodies)
    assert [one["outputs"][0]["data"] for one in answers] == [
        expected(folder, one["inputs"], None) for one in REQUESTS
    ]
    series = f'handrail_generate_calls_total{{model="writer",ran_on="engine"}} {CLIENTS}'
    assert series in overlapping.client.get("/metrics").text


def test_a_triton_model_that_calls_itself_gets_an_error_and_goes_on(overlapping):
    body = {"inputs": [{"name": "IDS", "datatype": "INT64", "shape": [1], "data": [5]}]}
    reply = overlapping.client.post("/v2/models/writer/infer", json=body | {"id": "again"})
    assert "no instance is free: 'writer' -> 'writer'." in reply.json()["error"]
    overlapping.client.post("/v2/models/writer/infer", json=body).raise_for_status()


@pytest.mark.parametrize(("served", "model"), [("one_at_a_time", "self"), ("overlapping", "local")])
def test_each_key_has_its_own_cache(request, served, model):
    server = request.getfixturevalue(served)

    def total():
        series = rf'handrail_cached_prompt_tokens_total{{model="{model}".* (.*)'
        return float(re.search(series, server.client.get("/metrics").text)[1])

    def cached_tokens(key):
        before, body = total(), {"inputs": list(range(90, 50, -1)), "adapter": "a"}
        headers = {"authorization": f"Bearer {key}"}
        server.client.post(f"/models/{model}", json=body, headers=headers).raise_for_status()
        return total() - before

    assert list(map(cached_tokens, ["first", "second", "first", "second"])) == [0, 0, 32, 32]


def test_without_the_flag_a_handler_that_would_gain_gets_a_hint(folder, tmp_path):
    plain = "class EndpointHandler:\n  def __init__(self, path): pass\n  def __call__(self, data): return 1"
    write_files(tmp_path, {"plain.py": plain})
    with serve(folder / "local.py", tmp_path / "plain.py") as server:
        (hint,) = [line for line in server.log.splitlines() if "--accelerate" in line]
        assert "'local'" in hint
        assert "generate_calls" not in server.client.get("/info").json()


def test_overlap_needs_accelerate(folder):
    result = run_handrail("serve", folder / "local.py", "--overlap", "--port", "0")
    assert (result.returncode, result.stderr) == (1, "error: --overlap needs --accelerate.\n")

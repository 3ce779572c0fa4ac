"""One set of models on one machine and on two Ray nodes, of which the second lacks their folders.

The tests share the cluster, and the last two take it apart.
"""

import ipaddress
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import openai
import psutil
import pytest
import transformers
import tritonclient.grpc as triton
import yaml
from huggingface_hub import InferenceClient

from tests.support.checkpoints import save_adapter, save_tiny_smolvlm
from tests.support.clusters import BIN, kill_tree, two_nodes
from tests.support.servers import HANDRAIL, Server, has_ended, run_handrail, serve, wait_until, write_files
from tests.support.timings import phases_of, read_timing
from tests.support.triton_repositories import TENSORS, answerers, request_body, write_ensemble, write_model

KEY, OTHER_KEY = "open-sesame", "open-barley"
KEYS = ["--api-key", KEY, "--api-key", OTHER_KEY]
AUTHORIZATION = {"authorization": f"Bearer {KEY}"}
HANDLER = """
    import os, pathlib, time

    class EndpointHandler:
        def __init__(self, path):
            self.word = pathlib.Path(path, "data/word.txt").read_text()
            self.signals = pathlib.Path(os.environ["SIGNAL_CACHE"])
            self.scratch = pathlib.Path("/tmp", os.environ.get("SCRATCH", self.signals / "scratch"))
            self.scratch.write_text(str(os.getpid()))

        def __call__(self, data):
            order = data["inputs"]
            if order == "fail":
                raise ValueError("no good")
            if order in ("count", "endless", "flood"):
                return self.stream(order)
            if order == f"stall on {os.environ.get('NODE')}":
                (self.signals / "stalled").touch()
                while (self.signals / "stalled").exists():
                    time.sleep(0.05)
            return {
                "word": self.word,
                "node": os.environ.get("NODE"),
                "pid": os.getpid(),
                "scratch": int(self.scratch.read_text()),
                "has_key": "HANDRAIL_API_KEY" in os.environ,
            }

        def stream(self, order):
            try:
                yield from range(3)
                while order != "count":
                    time.sleep(0.01)
                    yield "x" * (2**22 if order == "flood" else 1)
            finally:
                (self.signals / order).touch()
"""
FRAGILE = """
    import os

    class EndpointHandler:
        def __init__(self, path):
            assert not os.path.exists(os.environ["BROKEN"])

        def __call__(self, data):
            return os.getpid()
"""
COUNTER = """
    import os
    import numpy as np
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def initialize(self, args):
            self.seen = {}

        def execute(self, requests):
            [request] = requests
            key = request.correlation_id()
            self.seen[key] = self.seen.get(key, "") + request.inputs()[0].as_numpy()[0].decode()
            text = f"{self.seen[key]}:{os.environ.get('NODE')}:{os.getpid()}"
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.array([text], object))])]
"""
SEQUENCES = """sequence_batching {
    max_sequence_idle_microseconds: 600000000 oldest { max_candidate_sequences: 1000 }
}"""
RELAY = """platform: "ensemble" ensemble_scheduling { step {
    model_name: "app" model_version: -1
    input_map { key: "json_input" value: "IN" } output_map { key: "json_output" value: "OUT" }
} }"""
WRITER = """platform: "ensemble" ensemble_scheduling { step {
    model_name: "tiny" model_version: -1
    input_map { key: "text_input" value: "IN" } output_map { key: "text_output" value: "OUT" }
} }"""
CALLER = """
    import json
    from concurrent.futures import ThreadPoolExecutor
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            [request] = requests
            parameters = json.loads(request.parameters())
            call = pb_utils.InferenceRequest(
                model_name="writer", inputs=request.inputs(), requested_output_names=[], parameters=parameters
            )
            with ThreadPoolExecutor(1) as pool:
                reply = pool.submit(call.exec).result()
            return [pb_utils.InferenceResponse(reply.output_tensors(), reply.error())]
"""
SETTINGS = """
    [[models]]
    target = "./app"
    max-queue = 16
    env = {{ SIGNAL_CACHE = "{signals}", SCRATCH = "{scratch}" }}

    [[models]]
    target = "./tiny"
    lora = {{ pirate = "./pirate" }}

    [[models]]
    target = "./repository"

    [[keys]]
    name = "guest"
    secret = "open-millet"
    models = ["both", "caller"]
"""
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def signals(tmp_path_factory):
    return tmp_path_factory.mktemp("signals")


@pytest.fixture(scope="module")
def models(tmp_path_factory, signals):
    root = tmp_path_factory.mktemp("models")
    write_files(root / "app", {"handler.py": HANDLER, "data/word.txt": "ahoy"})
    tiny = save_tiny_smolvlm(root / "tiny")
    save_adapter(transformers.AutoModelForImageTextToText.from_pretrained(tiny), root / "pirate")
    for name in ("first", "second"):
        write_model(root / "repository" / name)
    write_ensemble(root / "repository/both", "first", "second")
    write_files(root / "repository/relay", {"config.pbtxt": TENSORS + RELAY, "1/.keep": ""})
    write_files(root / "repository/counter", {"config.pbtxt": TENSORS + SEQUENCES, "1/model.py": COUNTER})
    write_files(root / "repository/writer", {"config.pbtxt": TENSORS + WRITER, "1/.keep": ""})
    write_files(root / "repository/caller", {"config.pbtxt": TENSORS, "1/model.py": CALLER})
    scratch = Path(f"/tmp/handrail-test-{os.getpid()}")
    yield write_files(root, {"models.toml": SETTINGS.format(signals=signals, scratch=scratch.name)})
    scratch.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def cluster(models):
    if subprocess.run(["sh", "-c", "unshare -Urm true"], capture_output=True, check=False).returncode:
        pytest.skip("no user namespaces here")
    with two_nodes(hidden_from_second=models) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def deployed(cluster, tmp_path_factory, signals):
    """The example config, with a handler in place of its model. It has to be the first to start Serve."""
    folder = write_files(tmp_path_factory.mktemp("deployed"), {"handler.py": HANDLER, "data/word.txt": "hi"})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = yaml.safe_load((Path(__file__).parents[2] / "examples/cluster/serve.yaml").read_text())
    config["http_options"]["port"] = port
    words = [f"app={folder}", "--cpus", 0.1, "--env", f"SIGNAL_CACHE={signals}", "--max-body-size", "1kB"]
    config["applications"][0] |= {
        "route_prefix": "/shop",
        "args": {"serve": words},
        "runtime_env": {"env_vars": {"HANDRAIL_API_KEY": KEY}},
    }
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [BIN / "serve", "run", "--non-blocking", f"--address={cluster.address}", "serve.yaml"]
    subprocess.run(command, cwd=folder, env={**os.environ, **cluster.variables}, check=True, timeout=300)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}/shop", timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def alone(models):
    with serve(models / "models.toml", *KEYS) as server:
        server.client.headers.update(AUTHORIZATION)
        yield server


@pytest.fixture(scope="module")
def spread(models, cluster, deployed):
    flags = [*KEYS, "--ray", cluster.address, "--replicas", 2, "--cpus", 0.1]
    with serve(models / "models.toml", *flags, env=cluster.variables) as server:
        server.client.headers.update(AUTHORIZATION)
        yield server


@pytest.fixture(params=["alone", "spread"])
def server(request):
    return request.getfixturevalue(request.param)


def ask(server, order="who"):
    return server.client.post("/", json={"inputs": order})


def chat(server, model, **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        reply = client.chat.completions.create(model=model, **CHAT, **options)
        if options.get("stream"):
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
        return reply.choices[0].message.content


def extend(server, sequence_id, text, **flags):
    """What the sequence has been sent so far, with the node and the process that hold it."""
    body = request_body(sequence_id=sequence_id, **flags)
    body["inputs"][0]["data"] = [text]
    reply = server.client.post("/v2/models/counter/infer", json=body)
    return reply.json()["outputs"][0]["data"][0].split(":") if reply.is_success else reply


def infer_over_grpc(server, prompt, parameters, headers, *, streams):
    tensor = triton.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array([prompt], object))
    with triton.InferenceServerClient(server.grpc_address) as client:
        if streams:
            errors = queue.Queue()
            client.start_stream(lambda result, error: errors.put(error), headers=headers)
            client.async_stream_infer("tiny", [tensor], parameters=parameters)
            assert errors.get(timeout=60) is None
        else:
            client.infer("tiny", [tensor], parameters=parameters, headers=headers)


def assert_hanging_up_cancels(client, signals):
    (signals / "endless").unlink(missing_ok=True)
    with client.stream("POST", "/", json={"inputs": "endless"}, headers=AUTHORIZATION) as reply:
        assert "0" in next(reply.iter_lines())
    wait_until((signals / "endless").exists)


def test_a_handler_answers_streams_and_fails(server):
    assert ask(server).json()["word"] == "ahoy"
    assert [line[-1] for line in ask(server, "count").text.split("\n") if line] == ["0", "1", "2"]
    failed = ask(server, "fail")
    assert (failed.status_code, failed.json()) == (400, {"error": "no good"})


def test_hanging_up_cancels_a_stream(server, signals):
    assert_hanging_up_cancels(server.client, signals)


def test_a_stream_that_is_not_read_is_ended(server, signals):
    (signals / "flood").unlink(missing_ok=True)
    with server.client.stream("POST", "/", json={"inputs": "flood"}) as reply:
        wait_until((signals / "flood").exists)
        assert b'"error"' in reply.read()[-300:]


def test_keys_and_probes(server):
    assert server.client.post("/", json={"inputs": ""}, headers={"authorization": ""}).status_code == 401
    for path in ("/health", "/v2/health/ready"):
        assert server.client.get(path, headers={"authorization": ""}).status_code == 200


def test_a_limited_key_has_its_ensembles_steps_but_no_other_model(server):
    guest = {"authorization": "Bearer open-millet"}

    def infer(model):
        return server.client.post(f"/v2/models/{model}/infer", json=request_body(), headers=guest)

    assert [infer(model).status_code for model in ("both", "first", "relay")] == [200, 404, 404]
    assert "not among the models" in infer("caller").text
    index = server.client.post("/v2/repository/index", headers=guest).json()
    assert [row["name"] for row in index] == ["both", "caller"]


def test_a_checkpoint_and_its_adapter_give_the_same_text_everywhere(server, alone):
    plain, adapted = chat(alone, "tiny"), chat(alone, "pirate")
    assert plain != adapted
    assert (chat(server, "tiny", stream=True), chat(server, "pirate", stream=True)) == (plain, adapted)
    tgi = InferenceClient(f"{server.url}/models/tiny", token=KEY)
    assert tgi.text_generation("Hello", max_new_tokens=4, details=True).details.generated_tokens == 4
    with pytest.raises(openai.NotFoundError):
        chat(server, "parrot")
    assert "handrail_generated_tokens_total" in server.client.get("/metrics").text


def test_a_replicas_phases_and_tokens_reach_the_ingress(server):
    reply = server.client.post("/v1/chat/completions", json=CHAT | {"model": "pirate"})
    timing, usage = read_timing(reply.headers["server-timing"]), reply.json()["usage"]
    assert (timing["model"], timing["adapter"], timing["key"]) == ("tiny", "pirate", "key-1")
    assert set(phases_of(timing)) >= {"queue", "prefill", "decode"}
    assert [timing["prompt_tokens"], timing["generated_tokens"]] == [
        usage["prompt_tokens"],
        usage["completion_tokens"],
    ]


def test_triton_models_are_described_chained_and_counted(server, alone):
    for path in ("/v2/models/both", "/v2/models/counter/config", "/v2/models/tiny"):
        assert server.client.get(path).json() == alone.client.get(path).json()
    assert (
        server.client.post("/v2/repository/index").json() == alone.client.post("/v2/repository/index").json()
    )
    assert server.client.get("/v2/models/first/ready").status_code == 200

    def count():
        return server.client.get("/v2/models/both/stats").json()["model_stats"][0]["inference_count"]

    before = count()
    assert list(answerers(server, "both")) == ["first", "second"]
    assert count() == before + 1
    assert server.client.post("/v2/models/first/infer", json={"inputs": []}).status_code == 400


def test_an_ensemble_calls_a_handler(server):
    body = request_body()
    body["inputs"][0]["data"] = ['{"inputs": "who"}']
    reply = server.client.post("/v2/models/relay/infer", json=body)
    assert json.loads(reply.json()["outputs"][0]["data"][0])["word"] == "ahoy"


def test_sequences_keep_their_order_and_their_state_over_grpc(server):
    letters, results = "abcdefgh", queue.Queue()
    with triton.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: results.put(error or result), headers=AUTHORIZATION)
        for letter in letters:
            tensor = triton.InferInput("IN", [1], "BYTES").set_data_from_numpy(np.array([letter], object))
            for sequence_id in range(1, 7):
                flags = {"sequence_start": letter == "a", "sequence_end": letter == "h"}
                client.async_stream_infer("counter", [tensor], sequence_id=sequence_id, **flags)
        texts = [results.get(timeout=60).as_numpy("OUT")[0].decode().split(":")[0] for _ in range(48)]
    assert sorted(texts) == sorted(letters[:length] for length in range(1, 9) for _ in range(6))


@pytest.mark.parametrize("way", ["openai", "view", "grpc", "grpc stream", "ensemble", "bls"])
def test_a_prompt_is_cached_for_its_own_key_only(server, way):
    """The adapter keeps the requests on one replica."""
    options = {"lora_name": "pirate", "max_tokens": 1}

    def cached_tokens(key, **fields):
        body = {"model": "pirate", "prompt": prompt, "max_tokens": 1, **fields}
        reply = server.client.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def send(key):
        headers = {"authorization": f"Bearer {key}"}
        if way == "openai":
            cached_tokens(key)
        elif way.startswith("grpc"):
            infer_over_grpc(server, prompt, options, headers, streams=way == "grpc stream")
        else:
            model, name = {"view": ("tiny", "text_input"), "ensemble": ("writer", "IN")}.get(
                way, ("caller", "IN")
            )
            body = request_body(**options)
            body["inputs"][0] |= {"name": name, "data": [prompt]}
            server.client.post(f"/v2/models/{model}/infer", json=body, headers=headers).raise_for_status()

    for owner, stranger in ((KEY, OTHER_KEY), (OTHER_KEY, KEY)):
        prompt = f"{way} {owner}: my PIN is{' 7' * 20}"
        send(owner)
        assert cached_tokens(stranger) == cached_tokens(owner, cache_salt="x") == 0
        assert cached_tokens(owner) == 32


def test_one_machine_does_without_ray(alone):
    assert not any("/ray/" in one.path for one in psutil.Process(alone.process.pid).memory_maps())


def test_replicas_get_their_folder_and_a_tmp_of_their_own(spread):
    by_node = {}
    wait_until(lambda: by_node.setdefault((reply := ask(spread).json())["node"], reply) and len(by_node) == 2)
    assert [(one["word"], one["scratch"]) for one in by_node.values()] == [
        ("ahoy", one["pid"]) for one in by_node.values()
    ]


def test_an_adapters_requests_go_to_the_replica_that_has_it(spread, models):
    shutil.rmtree(models / "pirate")  # so the other replica could not load it
    assert len({chat(spread, "pirate") for _ in range(12)}) == 1


def test_the_builder_serves_behind_the_proxy(deployed, signals):
    wait_until(lambda: deployed.get("/health").status_code == 200, 120)
    assert deployed.post("/", json={"inputs": "who"}).status_code == 401
    reply = deployed.post("/models/app", json={"inputs": "who"}, headers=AUTHORIZATION).json()
    assert (reply["word"], reply["has_key"]) == ("hi", False)
    assert deployed.post("/", json={"inputs": "x" * 2000}, headers=AUTHORIZATION).status_code == 413
    assert_hanging_up_cancels(deployed, signals)


def test_every_socket_is_on_loopback(spread, cluster):
    ends = []
    for process in [*cluster.processes(), psutil.Process(spread.process.pid)]:
        with suppress(psutil.NoSuchProcess):
            ends += [end.ip for one in process.net_connections() for end in (one.laddr, one.raddr) if end]
    assert ends
    assert [ip for ip in ends if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback] == []


def test_a_failed_load_stops_the_start(cluster, deployed, tmp_path):
    write_files(tmp_path, {"handler.py": "class EndpointHandler:\n    def __init__(self, path): 1 / 0"})
    flags = ["--port", 0, "--ray", cluster.address, "--cpus", 0.1]
    result = run_handrail("serve", f"broken={tmp_path}", *flags, env=cluster.variables)
    assert result.returncode == 1
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("error: 'broken' failed to load")
    assert "ZeroDivisionError" in last_line


def test_a_successor_clears_a_killed_command_and_gives_503_if_no_replica_starts(cluster, deployed, tmp_path):
    folder = write_files(tmp_path / "fragile", {"handler.py": FRAGILE})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--port={port}", f"--ray={cluster.address}", "--cpus=0.1", f"--env=BROKEN={tmp_path}/broken"]

    @contextmanager
    def command(name):
        words, log_file = [HANDRAIL, "serve", f"{name}={folder}", *flags], tmp_path / f"{name}.log"
        with log_file.open("wb") as log:
            process = subprocess.Popen(words, stdout=log, stderr=log, env={**os.environ, **cluster.variables})
        try:
            with (server := Server(process, log_file)).client:
                server.wait_for_log("Ready at")
                yield server
        finally:
            process.terminate()
            process.wait(120)

    with command("killed") as server:
        orphan = ask(server).json()
        server.process.kill()
    with command("successor") as server:
        wait_until(lambda: has_ended(orphan))
        worker = psutil.Process(ask(server).json())
        (tmp_path / "broken").touch()
        next(one for one in worker.parents() if "ServeReplica" in " ".join(one.cmdline())).kill()
        reply = wait_until(lambda: (one := ask(server)).status_code == 503 and one, 180)
        assert reply.json()["error"].startswith("No replica of 'successor' can start")
        assert server.client.get("/health").status_code == 503


def test_service_goes_on_when_a_node_is_killed_under_load(spread, cluster, signals):
    nodes = {number: extend(spread, number, "a", sequence_start=True)[1] for number in range(100, 140)}
    assert set(nodes.values()) == {"head", "second"}
    replies, is_done = [], threading.Event()

    def load():
        while not is_done.is_set():
            replies.append(spread.client.post("/", json={"inputs": "stall on second"}, timeout=180))
            is_done.wait(0.1)

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load) for _ in range(4)]
        try:
            wait_until((signals / "stalled").exists)
            kill_tree(cluster.second)
            wait_until(lambda: len({one.json()["pid"] for one in replies if one.is_success}) == 2, 180)
        finally:
            is_done.set()
        for client in clients:
            client.result()  # raises if a request hung
    failures = [reply for reply in replies if not reply.is_success]
    assert 1 <= len(failures) <= 4
    assert {(one.status_code, one.json()["error"]) for one in failures} == {
        (500, "A replica of 'app' was lost during the request.")
    }
    assert all(one.json()["scratch"] == one.json()["pid"] for one in replies if one.is_success)
    assert chat(spread, "tiny")
    pids = set()
    wait_until(lambda: pids.add(answerers(spread, "first")["first"]) or len(pids) == 2, 180)
    for number, node in nodes.items():
        reply = extend(spread, number, "b")
        assert reply[0] == "ab" if node == "head" else "needs sequence_start" in reply.text


def test_a_full_queue_refuses_and_a_second_signal_ends_everything(spread, signals):
    pid = ask(spread).json()["pid"]
    with ThreadPoolExecutor(19) as pool:
        replies = [pool.submit(ask, spread, "stall on head") for _ in range(19)]
        refused = wait_until(lambda: next((one.result() for one in replies if one.done()), None))
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        spread.process.terminate()
        spread.process.send_signal(signal.SIGINT)
        assert {one.result().status_code for one in replies} == {503}
    (signals / "stalled").unlink()
    assert spread.process.wait(60) == 0
    wait_until(lambda: has_ended(pid))

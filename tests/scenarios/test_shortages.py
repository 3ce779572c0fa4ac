"""Models that run out of memory or disk, or break their GPU."""

import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import run_handrail, serve, wait_until, write_files

FAULTS = """
    import os, pathlib, sys, time, types

    def break_gpu():
        def synchronize():
            raise RuntimeError("CUDA error: device-side assert triggered")

        sys.modules["torch"].cuda.synchronize = synchronize
        synchronize()

    def act(order):
        if "gpu" in order or "CUDA" in order:
            cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=lambda: None)
            sys.modules["torch"] = types.SimpleNamespace(cuda=cuda, Tensor=type("Tensor", (), {}))
        if order.startswith("/"):
            pathlib.Path(order + ".begun").touch()
            while not os.path.exists(order):
                time.sleep(0.01)
        if order == "memory" or order.startswith("/"):
            bytearray(2**60)
        elif order == "disk":
            pathlib.Path("/dev/full").write_text("x")
        elif "gpu" in order:
            break_gpu()
        elif order != "pid":
            raise RuntimeError(f"Bad input: {order}")
        return os.getpid()
"""
HANDLER = """
    from faults import act

    class EndpointHandler:
        def __init__(self, path): ...

        def __call__(self, data):
            order = data["inputs"]
            if order == "stream":
                return map_lazily(["pid", "memory"])
            try:
                return act(order)
            except RuntimeError as error:
                if order == "gpu, returned":
                    return {"error": str(error)}
                raise

    def map_lazily(orders):
        yield from map(act, orders)
"""
CONFIG = """
    backend: "python"
    input { name: "IN" data_type: TYPE_STRING dims: 1 }
    output { name: "OUT" data_type: TYPE_INT64 dims: 1 }
"""
MODEL = """
    import numpy as np
    import triton_python_backend_utils as pb
    from faults import act

    class TritonPythonModel:
        def execute(self, requests):
            return [self.answer(request.inputs()[0].as_numpy().item().decode()) for request in requests]

        def answer(self, order):
            try:
                return pb.InferenceResponse([pb.Tensor("OUT", np.array([act(order)]))])
            except RuntimeError as error:
                if order == "gpu, returned":
                    return pb.InferenceResponse(error=pb.TritonError(str(error)))
                raise
"""
DECOUPLED = """
    import asyncio
    import numpy as np
    import triton_python_backend_utils as pb
    from faults import act

    class TritonPythonModel:
        has_failed = False

        async def execute(self, requests):
            (request,) = requests
            order, sender = request.inputs()[0].as_numpy().item().decode(), request.get_response_sender()
            response = pb.InferenceResponse([pb.Tensor("OUT", np.array([act("pid")]))])
            if order == "outlast":
                sender.send(response)
                while not self.has_failed:
                    await asyncio.sleep(0.01)
                await asyncio.sleep(0.2)
            else:
                self.has_failed = order == "memory"
                act(order)
            sender.send(response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
# A worker that dies young is replaced ever more slowly, so few faults go to each model.
HANDLERS, TRITON_MODELS = ("plain", "queued", "gpu"), ("net", "gpu_net")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {
        "tokens/config.pbtxt": CONFIG + "    model_transaction_policy { decoupled: true }",
        "tokens/1/model.py": DECOUPLED,
        "tokens/1/faults.py": FAULTS,
    }
    for name in HANDLERS:
        files |= {f"{name}/handler.py": HANDLER, f"{name}/faults.py": FAULTS}
    for name in TRITON_MODELS:
        files |= {f"{name}/config.pbtxt": CONFIG, f"{name}/1/model.py": MODEL, f"{name}/1/faults.py": FAULTS}
    folder = write_files(tmp_path_factory.mktemp("shortages"), files)
    with serve(*sorted(folder.iterdir())) as server:
        yield server


def ask(server, name, order):
    if name in HANDLERS:
        return server.client.post(f"/models/{name}", json={"inputs": order})
    return server.client.post(f"/v2/models/{name}/generate", json={"IN": order})


def pid_of(server, name):
    answer = ask(server, name, "pid").raise_for_status().json()
    return answer if name in HANDLERS else answer["OUT"]


@pytest.mark.parametrize(
    ("name", "order", "status", "words"),
    [
        ("plain", "memory", 500, "ran out of memory"),
        ("plain", "stream", 200, "ran out of memory"),
        ("net", "memory", 500, "ran out of memory"),
        ("gpu", "gpu", 500, "fatal CUDA error, and is being restarted. CUDA error: device-side assert"),
        ("gpu", "gpu, returned", 200, "device-side assert"),
        ("gpu_net", "gpu", 500, "fatal CUDA error"),
        ("gpu_net", "gpu, returned", 500, "device-side assert"),
    ],
)
def test_the_next_request_goes_to_a_new_worker(server, name, order, status, words):
    before = pid_of(server, name)
    answer = ask(server, name, order)
    assert (answer.status_code, words in answer.text) == (status, True), answer.text
    assert pid_of(server, name) != before
    server.wait_for_log(f"The worker of '{name}' (ran out of memory|had a fatal CUDA error), and is being")


@pytest.mark.parametrize(("name", "refusal"), [("plain", 400), ("net", 500)])
def test_a_full_disk_is_named_and_other_errors_cost_no_worker(server, name, refusal):
    before = pid_of(server, name)
    answer = ask(server, name, "disk")
    assert (answer.status_code, "disk is full" in answer.json()["error"]) == (500, True)
    answer = ask(server, name, "CUDA out of memory")
    assert (answer.status_code, "Bad input" in answer.json()["error"]) == (refusal, True)
    assert pid_of(server, name) == before


def test_queued_requests_go_to_the_new_worker(server, tmp_path):
    def waiting():
        return next(
            one["waiting"]
            for one in server.client.get("/ui/state").json()["models"]
            if one["name"] == "queued"
        )

    (before,) = {pid_of(server, "queued") for _ in range(10)}  # quick, so that the next are sent early
    with ThreadPoolExecutor(21) as pool:
        failing = pool.submit(ask, server, "queued", str(tmp_path / "go"))
        wait_until((tmp_path / "go.begun").exists)
        queued = [pool.submit(pid_of, server, "queued") for _ in range(20)]
        wait_until(lambda: waiting() == 20)
        (tmp_path / "go").touch()
    assert failing.result().status_code == 500
    (after,) = {one.result() for one in queued}
    assert after != before


def test_a_stream_that_has_begun_ends_before_its_worker_does(server):
    path = "/v2/models/tokens/generate_stream"
    with server.client.stream("POST", path, json={"IN": "outlast"}) as stream:
        events = filter(None, stream.iter_lines())
        first = next(events)
        assert "ran out of memory" in server.client.post(path, json={"IN": "memory"}).text
        assert list(events) == [first]
    after = server.client.post(path, json={"IN": "pid"}).text.strip()
    assert "OUT" in after
    assert after != first


@pytest.mark.parametrize(
    ("loading", "words"),
    [
        ("bytearray(2**60)", "it ran out of memory"),
        ("open('/dev/full', 'wb', 0).write(b'x')", "the disk is full"),
    ],
)
def test_a_load_says_what_it_lacked(tmp_path, loading, words):
    write_files(tmp_path, {"app/handler.py": f"{loading}\nclass EndpointHandler: ..."})
    assert f"'app' failed to load: {words}" in run_handrail("serve", tmp_path / "app", "--port=0").stderr


@pytest.mark.parametrize("size", ["4k", "256k"])  # too small for the environment, and for its package
def test_an_environment_on_a_full_disk(tmp_path, size):
    mounting = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} full "$0" && exec "$@"',
        tmp_path / "cache",
    ]
    write_files(
        tmp_path,
        {
            "app/handler.py": HANDLER,
            "app/requirements.txt": "--no-index\n./big-1-py3-none-any.whl",
            "cache/old": "",
        },
    )
    if not shutil.which("unshare") or subprocess.run([*mounting, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    with zipfile.ZipFile(tmp_path / "app/big-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("big.py", "#" * 2**20)
        wheel.writestr("big-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: big\nVersion: 1\n")
        wheel.writestr("big-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("big-1.dist-info/RECORD", "")
    with serve(
        tmp_path / "app", wait=False, env={"XDG_CACHE_HOME": str(tmp_path / "cache")}, under=mounting
    ) as server:
        server.wait_for_log(r"error: 'app' failed to load: the disk that holds .* is full\. Free some space")

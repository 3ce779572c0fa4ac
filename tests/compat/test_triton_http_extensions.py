"""Triton's HTTP extensions and metrics, on one server that loads and unloads models on request."""

import json
import struct

import numpy as np
import pytest
import tritonclient.http as triton
from ml_dtypes import bfloat16
from tritonclient.utils import InferenceServerException

from tests.support.servers import serve, wait_until, write_files

ECHO_CONFIG = """
    max_batch_size: 4
    input { name: "X" data_type: TYPE_FP32 dims: [-1] }
    output { name: "X" data_type: TYPE_FP32 dims: [-1] label_filename: "labels.txt" }
    output { name: "NOTES" data_type: TYPE_STRING dims: [1] }
"""
ECHO = """
    import json, os
    from pathlib import Path
    import numpy as np
    import triton_python_backend_utils as pb_utils

    def files_held_by(pid):
        held = [line.split(maxsplit=5)[-1] for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
        return held + [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]

    class TritonPythonModel:
        def initialize(self, args):
            self.family = pb_utils.MetricFamily("echo_calls", "Calls.", pb_utils.MetricFamily.COUNTER)

        def execute(self, requests):
            notes = json.loads(requests[0].parameters())
            if "x-user" in notes:
                self.family.Metric({"user": notes["x-user"]}).increment(1)
            if "front_pid" in notes:
                notes["files"] = files_held_by(notes["front_pid"]) + files_held_by(os.getpid())
            text = pb_utils.Tensor("NOTES", np.array([[json.dumps(notes)]], object))
            return [pb_utils.InferenceResponse([requests[0].inputs()[0], text])]
"""

WORDS_CONFIG = """
    input { name: "text_input" data_type: TYPE_STRING dims: [1] }
    output { name: "text_output" data_type: TYPE_STRING dims: [1] }
    model_transaction_policy { decoupled: true }
"""
WORDS = """
    import time
    import numpy as np
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for word in requests[0].inputs()[0].as_numpy()[0].split():
                if word == b"FAIL":
                    sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("a bad word")))
                elif word == b"WAIT":
                    while not sender.is_cancelled():
                        time.sleep(0.01)
                    print("the words were cancelled", flush=True)
                else:
                    text = pb_utils.Tensor("text_output", np.array([word], object))
                    sender.send(pb_utils.InferenceResponse([text]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

SPARE_CONFIG = """
    input { name: "X" data_type: TYPE_BF16 dims: [2] }
    output { name: "X" data_type: TYPE_BF16 dims: [2] }
"""
SPARE = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
"""
BROKEN = """
    class TritonPythonModel:
        def initialize(self, args):
            raise RuntimeError("no weights")

        def execute(self, requests):
            pass
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {"echo/labels.txt": "cat\ndog\nowl\n"}
    for name, config, code in [
        ("echo", ECHO_CONFIG, ECHO),
        ("words", WORDS_CONFIG, WORDS),
        ("spare", SPARE_CONFIG, SPARE),
        ("broken", WORDS_CONFIG, BROKEN),
        ("unused", SPARE_CONFIG, SPARE),
    ]:
        files |= {f"{name}/config.pbtxt": config, f"{name}/1/model.py": code}
    flags = ["--model-control-mode=explicit", "--load-model=echo", "--load-model=words"]
    flags += [f"--http-max-input-size={2**27}", "--http-header-forward-pattern=X-USER"]
    with serve(write_files(tmp_path_factory.mktemp("repository"), files), *flags) as running:
        yield running


@pytest.fixture
def client(server):
    address = server.url.removeprefix("http://")
    with triton.InferenceServerClient(address, max_response_size=2**27) as connected:
        yield connected


def call_echo(client, rows, **options):
    array = np.asarray(rows, np.float32)
    return client.infer(
        "echo", [triton.InferInput("X", array.shape, "FP32").set_data_from_numpy(array)], **options
    )


def notes_of(result):
    return json.loads(result.as_numpy("NOTES").item())


def metrics(server):
    lines = server.client.get("/metrics").text.splitlines()
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line[0] != "#"}


def index_of(client):
    return {entry.pop("name"): entry for entry in client.get_model_repository_index()}


def test_a_tensor_of_100_mb_is_echoed_with_no_room_in_dev_shm(server, client):
    array = np.arange(25_000_000, dtype=np.uint32).view(np.float32).reshape(1, -1)
    result = call_echo(client, array, parameters={"front_pid": server.process.pid})
    assert np.array_equal(result.as_numpy("X").view(np.uint32), array.view(np.uint32))
    files = notes_of(result)["files"]  # what both processes had mapped or open while the model held it
    assert any("socket:" in name for name in files)
    shared = {name for name in files if name.startswith(("/dev/shm", "/memfd:", "/SYSV"))}
    assert shared <= {"/memfd:handrail (deleted)"}  # a worker's area, which has a fixed size and no path


def test_classes_carry_the_labels_of_the_models_file(client):
    wanted = [triton.InferRequestedOutput("X", class_count=2)]
    assert call_echo(client, [[1, 3, 2], [0.5, 0, 4]], outputs=wanted).as_numpy("X").tolist() == [
        [b"3.000000:1:dog", b"2.000000:2:owl"],
        [b"4.000000:2:owl", b"0.500000:0:cat"],
    ]


def test_a_raw_body_is_the_one_input_and_the_answer_is_binary(server):
    body, headers = struct.pack("<3f", 1, 2, 3), {"Inference-Header-Content-Length": "0"}
    response = server.client.post("/v2/models/echo/infer", content=body, headers=headers)
    json_bytes = int(response.headers["Inference-Header-Content-Length"])
    assert json.loads(response.content[:json_bytes])["outputs"][0]["shape"] == [1, 3]
    assert response.content[json_bytes:].startswith(body)


def test_a_forwarded_header_reaches_the_model_and_its_own_metric(server, client):
    assert notes_of(call_echo(client, [[1]], headers={"X-User": 'a"b', "X-Else": "c"})) == {"x-user": 'a"b'}
    assert metrics(server)[r'echo_calls{user="a\"b"}'] == 1


def test_statistics_and_metrics_count_the_same_requests(server, client):
    before = metrics(server)
    call_echo(client, [[1], [2], [3]])
    after, labels = metrics(server), '{model="echo",version="1"}'
    names = [f"nv_inference_{name}{labels}" for name in ("request_success", "count", "exec_count")]
    assert [after[name] - before[name] for name in names] == [1, 3, 1]
    (counted,) = client.get_inference_statistics("echo")["model_stats"]
    totals = [
        counted["inference_stats"]["success"]["count"],
        counted["inference_count"],
        counted["execution_count"],
    ]
    assert totals == [after[name] for name in names]
    assert 3 in [batch["batch_size"] for batch in counted["batch_stats"]]
    assert {"echo", "words"} <= {entry["name"] for entry in client.get_inference_statistics()["model_stats"]}


def test_a_decoupled_model_streams_its_words_and_errors(server):
    response = server.client.post("/v2/models/words/generate_stream", json={"text_input": "one FAIL two"})
    assert response.text == (
        'data: {"model_name":"words","model_version":"1","text_output":"one"}\n\n'
        'data: {"error":"a bad word"}\n\n'
        'data: {"model_name":"words","model_version":"1","text_output":"two"}\n\n'
    )


def test_a_decoupled_model_answers_generate_but_not_infer(server):
    assert (
        server.client.post("/v2/models/words/generate", json={"text_input": "one"}).json()["text_output"]
        == "one"
    )
    inputs = [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["one"]}]
    assert server.client.post("/v2/models/words/infer", json={"inputs": inputs}).status_code == 501


def test_a_hang_up_cancels_a_stream_that_has_nothing_to_write(server):
    body = {"text_input": "one WAIT"}
    with server.client.stream("POST", "/v2/models/words/generate_stream", json=body) as response:
        assert "one" in next(response.iter_lines())
    server.wait_for_log("the words were cancelled", timeout_s=30)
    assert metrics(server)['nv_inference_request_failure{model="words",reason="CANCELED",version="1"}'] == 1


def test_a_model_is_loaded_with_another_config_used_and_unloaded(server, client):
    series = 'nv_inference_count{model="spare",version="1"}'
    assert series not in metrics(server)
    tensors = [{"name": "X", "data_type": "TYPE_BF16", "dims": [3]}]
    client.load_model("spare", config=json.dumps({"backend": "python", "input": tensors, "output": tensors}))
    assert index_of(client)["spare"] == {"version": "1", "state": "READY"}

    array = np.array([1, -2.5, 2**100], np.float32).astype(bfloat16)
    result = client.infer("spare", [triton.InferInput("X", [3], "BF16").set_data_from_numpy(array)])
    assert result.as_numpy("X").astype(np.float32).tolist() == [1, -2.5, 2**100]
    assert metrics(server)[series] == 1

    client.unload_model("spare")
    wait_until(
        lambda: index_of(client)["spare"] == {"version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
    )
    assert series not in metrics(server)
    assert client.is_server_ready()
    assert not client.is_model_ready("spare")


def test_a_load_that_fails_gives_the_reason(client):
    with pytest.raises(InferenceServerException, match=r"(?s)\[400\] .*no weights"):
        client.load_model("broken")
    assert "no weights" in index_of(client)["broken"]["reason"]
    client.unload_model("broken")
    with pytest.raises(InferenceServerException, match=r"\[500\] .*'absent'"):
        client.load_model("absent")
    client.unload_model("absent")


def test_uploaded_files_are_refused_and_nothing_loads(server, client):
    with pytest.raises(InferenceServerException, match=r"\[501\] .*uploading"):
        client.load_model("unused", config="{}", files={"file:1/model.py": b"pass"})
    assert index_of(client)["unused"] == {}
    ready = server.client.post("/v2/repository/index", json={"ready": True}).json()
    assert [entry["name"] for entry in ready] == ["echo", "words"]

"""Repositories that mix Python, ONNX and TorchScript models, through tritonclient."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.exported_models import tensor, write_onnx, write_torchscript
from tests.support.manual import ROOT, follow
from tests.support.servers import run_handrail, serve, write_files

EXAMPLE = "examples/triton-onnx"
NEGATE = "(float[N, 1] X) => (float[N, 1] Y) { Y = Neg(X) }"
X_AND_Y = "max_batch_size: 4\n" + tensor("input", "X", dims="1") + tensor("output", "Y", dims="1")
CONTROL = 'control_input {{ name: "{}" control {{ kind: CONTROL_SEQUENCE_{} fp32_false_true: [0, 1] }} }}'
SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 60000000 %s }"
CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="negate", inputs=requests[0].inputs(), requested_output_names=["Y"]
        )
        return [pb_utils.InferenceResponse(call.exec().output_tensors())]
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("backends")
    write_onnx(root / "negate", NEGATE)
    write_files(root / "caller", {"config.pbtxt": X_AND_Y, "1/model.py": CALLER})
    write_onnx(
        root / "look_up",
        "(int64[N] X) => (float[N] Y) <float[3] table = {5, 6, 7}> { Y = Gather(table, X) }",
        """max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 60000000 }
        model_warmup { batch_size: 2
            inputs { key: "X" value { data_type: TYPE_INT64 dims: 1 zero_data: true } } }""",
    )
    state = 'state { input_name: "PAST" output_name: "Y" data_type: TYPE_FP32 dims: 1 }'
    write_onnx(
        root / "sum_by_state",
        "(float[N, 1] X, float[N, 1] PAST) => (float[N, 1] Y) { Y = Add(X, PAST) }",
        X_AND_Y + "instance_group { count: 2 }" + SEQUENCES % state,
    )
    write_torchscript(
        root / "sum_by_slot",
        """x, start):
            totals = self.totals[: len(x)]
            totals.copy_(totals * (1 - start) + x)
            return totals""".replace("\n        ", "\n"),
        X_AND_Y + SEQUENCES % CONTROL.format("START__1", "START"),
    )
    write_torchscript(
        root / "own_buffer",
        "x):\n assert len(x) == 1\n return self.totals[:1].copy_(x)",
        X_AND_Y + "dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 60000000 }",
    )
    return root


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository, "--reload", "--backend-config=onnxruntime,default-max-batch-size=6") as server:
        yield server


def infer(server, model, array, triton=triton_grpc, names=("X", "Y"), **options):
    address = server.grpc_address if triton is triton_grpc else server.url.removeprefix("http://")
    given = triton.InferInput(names[0], array.shape, np_to_triton_dtype(array.dtype))
    with triton.InferenceServerClient(address) as client:
        return client.infer(model, [given.set_data_from_numpy(array)], **options).as_numpy(names[1])


def test_a_bare_graph_is_described_called_from_python_and_reloaded(server, repository):
    assert server.client.get("/v2/models/negate").json()["platform"] == "onnxruntime_onnx"
    assert server.client.get("/v2/models/sum_by_slot").json()["platform"] == "pytorch_libtorch"
    assert server.client.get("/v2/models/negate/config").json()["max_batch_size"] == 6
    assert infer(server, "caller", np.float32([[1], [-2]])).tolist() == [[-1], [2]]
    write_onnx(repository / "negate", NEGATE.replace("Neg", "Abs"))
    server.wait_for_log("Reloaded negate", timeout_s=60)
    assert infer(server, "caller", np.float32([[1], [-2]])).tolist() == [[1], [2]]


def test_clients_share_a_batch_in_which_one_fails_alone(server):
    with ThreadPoolExecutor(3) as pool:  # the batch leaves only when it has all three
        first, bad, last = (pool.submit(infer, server, "look_up", np.int64([[one]])) for one in (2, 99, 0))
    assert (first.result().tolist(), last.result().tolist()) == ([[7]], [[5]])
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*out of data bounds"):
        bad.result()


def test_a_reply_is_not_overwritten_by_the_next_run_of_its_batch(server):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda x: infer(server, "own_buffer", np.float32([[x]])).item(), (1, 2))) == [
            1,
            2,
        ]


@pytest.mark.parametrize("model", ["sum_by_state", "sum_by_slot"])
def test_each_sequence_has_its_own_state(server, model):
    def add(number, value, **flags):
        return infer(server, model, np.float32([[value]]), sequence_id=number, **flags).item()

    assert [add(number, number, sequence_start=True) for number in (1, 2, 3)] == [1, 2, 3]
    assert [add(3, 30), add(1, 10, sequence_end=True), add(2, 20)] == [33, 11, 22]
    assert [add(4, 4, sequence_start=True), add(3, 300), add(4, 40)] == [4, 333, 44]


def test_run_and_bench_take_an_onnx_model(server, tmp_path):
    body = json.dumps({"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [3]}]})
    ran = run_handrail("run", write_onnx(tmp_path, NEGATE, file="net.onnx") / "net.onnx", "--data", body)
    assert json.loads(ran.stdout)["outputs"][0]["data"] == [-3], ran.stderr
    benched = run_handrail("bench", server.url, "--model", "negate", "--requests", "4")
    assert benched.returncode == 0, benched.stdout + benched.stderr


def test_a_tokenizer_minilm_and_pooling_equal_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    follow([ROOT / EXAMPLE / "README.md"], tmp_path)  # which fetches the graph
    texts = ["Where is my parcel?", "", "Ein Päckchen für 東京", "The package is late.", "many words " * 200]
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts)
    column = np.array(texts, object)[:, None]
    with serve(tmp_path / EXAMPLE / "models") as server, ThreadPoolExecutor(len(texts)) as pool:
        together = infer(server, "embed", column, triton_http, ("TEXT", "VECTOR"))
        apart = pool.map(lambda row: infer(server, "embed", row[None], names=("TEXT", "VECTOR")), column)
        np.testing.assert_allclose(np.concatenate(list(apart)), expected, atol=1e-5)
    np.testing.assert_allclose(together, expected, atol=1e-5)

"""One server, a repository of small models, and the clients that people point at Triton."""

import asyncio
import json
import math
import struct

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.servers import serve, write_files

ARRAYS = {
    "BOOL": np.array([[True, False]]),
    **{
        dtype.__name__.upper(): np.array([[np.iinfo(dtype).min], [np.iinfo(dtype).max]], dtype)
        for dtype in (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
    },
    **{f"FP{bits}": np.array([[0.1, -np.inf], [np.nan, 3]], f"float{bits}") for bits in (16, 32, 64)},
    "STRING": np.array([["čaj".encode(), b""], [b"null", b"tail\0"]], object),
}

MIRROR_CONFIG = "\n".join(
    f'input {{ name: "{name}" data_type: TYPE_{name} dims: [-1, -1] optional: true }}\n'
    f'output {{ name: "{name}" data_type: TYPE_{name} dims: [-1, -1] }}'
    for name in ARRAYS
)
MIRROR = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            tensors = requests[0].inputs()
            assert all(t.as_numpy().flags.writeable and t.as_numpy().flags.aligned for t in tensors)
            return [pb_utils.InferenceResponse([pb_utils.Tensor(t.name(), t.as_numpy()) for t in tensors])]
"""

SCALE_CONFIG = """
    name: "scale"
    backend: "python"
    max_batch_size: 3
    input [
      { name: "ROWS" data_type: TYPE_FP32 dims: [2] },
      { name: "FACTOR" data_type: TYPE_INT32 dims: [1] reshape { shape: [] } }
    ]
    output [
      { name: "SCALED" data_type: TYPE_FP32 dims: [2] },
      { name: "TOTAL" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }
    ]
    version_policy { latest { num_versions: 2 } }
"""
SCALE = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def initialize(self, args):
            self.offset = int(args["model_version"])

        def execute(self, requests):
            rows = pb_utils.get_input_tensor_by_name(requests[0], "ROWS").as_numpy()
            factor = pb_utils.get_input_tensor_by_name(requests[0], "FACTOR").as_numpy()
            assert factor.ndim == 1
            rows *= factor[:, None]
            total = pb_utils.Tensor("TOTAL", rows.sum(axis=1) + self.offset)
            return [pb_utils.InferenceResponse([total, pb_utils.Tensor("SCALED", rows)])]
"""

ROWS = {"name": "ROWS", "datatype": "FP32", "shape": [2, 2], "data": [[1, 2], [3, 4.5]]}
FACTOR = {"name": "FACTOR", "datatype": "INT32", "shape": [2, 1], "data": [2, -2]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {
        "mirror/config.pbtxt": MIRROR_CONFIG,
        "mirror/1/model.py": MIRROR,
        "scale/config.pbtxt": SCALE_CONFIG,
        **{f"scale/{version}/model.py": SCALE for version in (1, 2, 10)},
    }
    with serve(write_files(tmp_path_factory.mktemp("repository"), files)) as running:
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://"), concurrency=8) as connected:
        yield connected


def tensor(name, array, binary=True):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
        array, binary_data=binary
    )


def post_binary(server, entry, tail):
    head = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": len(tail)}}]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    return server.client.post("/v2/models/mirror/infer", content=head + tail, headers=headers)


def test_health(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("scale")
    assert client.is_model_ready("scale", "2")
    assert not client.is_model_ready("scale", "1")
    assert not client.is_model_ready("absent")


def test_metadata_shows_the_batch_dimension_and_the_served_versions(client):
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("scale")
    assert (metadata["platform"], metadata["versions"]) == ("python", ["2", "10"])
    assert metadata["inputs"][1] == {"name": "FACTOR", "datatype": "INT32", "shape": [-1, 1]}
    assert client.get_model_metadata("scale", "2")["versions"] == ["2"]
    assert client.get_model_config("scale")["input"][0]["dims"] == [2]
    assert client.get_model_repository_index() == [
        {"name": name, "version": version, "state": "READY"}
        for name, version in [("mirror", "1"), ("scale", "2"), ("scale", "10")]
    ]


def test_every_datatype_returns_from_one_binary_request(client):
    result = client.infer("mirror", [tensor(name, array) for name, array in ARRAYS.items()])
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)


@pytest.mark.parametrize("name", [name for name in ARRAYS if name != "FP16"])
def test_a_datatype_passes_through_json_both_ways(client, name):
    array = ARRAYS[name]
    from_json = client.infer("mirror", [tensor(name, array, binary=False)])
    np.testing.assert_array_equal(from_json.as_numpy(name), array, strict=True)
    wanted = [triton.InferRequestedOutput(name, binary_data=False)]
    to_json = client.infer("mirror", [tensor(name, array)], outputs=wanted)
    expected = [item.decode() for item in array.flat] if name == "STRING" else array.ravel().tolist()
    np.testing.assert_equal(to_json.get_output(name)["data"], expected)


@pytest.mark.parametrize("shape", [(0, 3), (2000, 1000)])
def test_empty_and_large_tensors(client, shape):
    array = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    result = client.infer("mirror", [tensor("FP32", array)])
    np.testing.assert_array_equal(result.as_numpy("FP32"), array, strict=True)


def test_large_tensors_that_overlap_each_come_back_to_their_own_client(client):
    arrays = [np.full((100, 200 + number), number, np.float32) for number in range(60)]
    calls = [client.async_infer("mirror", [tensor("FP32", array)]) for array in arrays]
    for call, array in zip(calls, arrays, strict=True):
        np.testing.assert_array_equal(call.get_result().as_numpy("FP32"), array, strict=True)


def test_plain_json_goes_to_the_highest_version_and_comes_back_in_the_models_order(server):
    body = json.dumps({"id": "r7", "inputs": [ROWS, FACTOR]})
    assert server.client.post("/v2/models/scale/infer", content=body).json() == {
        "id": "r7",
        "model_name": "scale",
        "model_version": "10",
        "outputs": [
            {"name": "TOTAL", "datatype": "FP32", "shape": [2, 1], "data": [16, -5]},
            {"name": "SCALED", "datatype": "FP32", "shape": [2, 2], "data": [2, 4, -6, -9]},
        ],
    }


def test_a_chosen_version_and_output_with_mixed_encodings(client):
    inputs = [tensor("ROWS", np.ones((1, 2), "f"), binary=False), tensor("FACTOR", np.array([[3]], "int32"))]
    result = client.infer("scale", inputs, "2", [triton.InferRequestedOutput("TOTAL")])
    assert result.as_numpy("TOTAL").tolist() == [[8]]
    assert result.as_numpy("SCALED") is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"inputs": [ROWS]}, "expected 2 inputs but got 1 inputs for model 'scale'"),
        ({"inputs": [ROWS, FACTOR, ROWS]}, "input 'ROWS' already exists"),
        (
            {"inputs": [ROWS, FACTOR | {"name": "OTHER"}]},
            "unexpected inference input 'OTHER' for model 'scale'",
        ),
        ({"inputs": [ROWS, FACTOR | {"datatype": "INT64"}]}, "model 'scale' expects 'INT32'"),
        ({"inputs": [ROWS, FACTOR | {"shape": [2]}]}, "Expected [-1,1], got [2]"),
        (
            {"inputs": [ROWS, FACTOR | {"shape": [1, 1], "data": [1]}]},
            "batch size does not match other inputs",
        ),
        (
            {
                "inputs": [
                    ROWS | {"shape": [4, 2], "data": [0] * 8},
                    FACTOR | {"shape": [4, 1], "data": [0] * 4},
                ]
            },
            "batch-size must be <= 3",
        ),
        ({"outputs": [{"name": "OTHER"}]}, "unexpected inference output 'OTHER'"),
        ({"outputs": [{"name": "TOTAL"}] * 2}, "output 'TOTAL' already exists"),
        ({"parameters": {"triton_private": 1}}, "reserved"),
        ({"parameters": {"timeout": "soon"}}, "'timeout' must be"),
        ({"inputs": None}, "$.inputs"),
    ],
)
def test_a_request_that_does_not_fit_is_told_why(server, change, cause):
    good = {"inputs": [ROWS, FACTOR]}
    response = server.client.post("/v2/models/scale/infer", json=good | change)
    assert response.status_code == 400
    assert cause in response.json()["error"]
    assert server.client.post("/v2/models/scale/infer", json=good).status_code == 200


@pytest.mark.parametrize(
    ("name", "shape", "tail", "cause"),
    [
        ("FP32", [1, 2], bytes(4), "Expected 8, got 4"),
        ("FP32", [0, 2**62], b"", "too large"),
        ("FP16", [1, 1], bytes(2), "ask for it as binary"),
        ("STRING", [1, 1], struct.pack("<I", 1) + b"\xff", "not UTF-8"),
        ("STRING", [1, 1], struct.pack("<I", 9) + b"short", "do not fill"),
        ("STRING", [1, 1], struct.pack("<I", 1) + b"long", "do not fill"),
        ("STRING", [2**20, 2**20], bytes(4), "do not fill"),
    ],
)
def test_binary_data_that_cannot_be_answered(server, name, shape, tail, cause):
    datatype = name.replace("STRING", "BYTES")
    response = post_binary(server, {"name": name, "datatype": datatype, "shape": shape}, tail)
    assert response.status_code == 400
    assert cause in response.json()["error"]
    assert post_binary(server, {"name": "INT8", "datatype": "INT8", "shape": [1, 1]}, b"\1").is_success


@pytest.mark.parametrize("path", ["absent", "scale/versions/1", "scale/versions/new"])
def test_an_unknown_model_or_version_is_404(server, path):
    assert server.client.post(f"/v2/models/{path}/infer", json={"inputs": []}).status_code == 404
    assert server.client.get(f"/v2/models/{path}/config").status_code == 404


def test_a_raw_binary_request_needs_a_model_with_one_input(server):
    headers = {"Inference-Header-Content-Length": "0"}
    response = server.client.post("/v2/models/scale/infer", content=bytes(8), headers=headers)
    assert (response.status_code, "one input" in response.json()["error"]) == (400, True)


@pytest.mark.parametrize("rows", [1, 1000])
@pytest.mark.parametrize(("sent", "returned"), [("gzip", "deflate"), ("deflate", "gzip")])
def test_compression_in_both_directions(client, sent, returned, rows):
    array = np.arange(rows * 100, dtype=np.int32).reshape(rows, 100)
    algorithms = {"request_compression_algorithm": sent, "response_compression_algorithm": returned}
    result = client.infer("mirror", [tensor("INT32", array)], **algorithms)
    np.testing.assert_array_equal(result.as_numpy("INT32"), array, strict=True)


@pytest.mark.parametrize(("accepted", "used"), [("deflate", "deflate"), ("gzip, br", "gzip"), ("br", None)])
def test_an_answer_is_compressed_whenever_the_client_allows_it(server, accepted, used):
    body, headers = {"inputs": [ROWS, FACTOR]}, {"Accept-Encoding": accepted}
    response = server.client.post("/v2/models/scale/infer", json=body, headers=headers)
    assert (response.headers.get("content-encoding"), response.json()["model_name"]) == (used, "scale")


def test_the_asyncio_client_gets_each_concurrent_request_its_own_answer(server):
    arrays = [np.full((2, size), size, np.int64) for size in range(1, 33)]

    async def call_all():
        async with triton_aio.InferenceServerClient(server.url.removeprefix("http://")) as client:
            assert await client.is_model_ready("mirror")
            with pytest.raises(InferenceServerException, match="unknown model"):
                await client.get_model_metadata("absent")
            return await asyncio.gather(*(client.infer("mirror", [tensor("INT64", one)]) for one in arrays))

    for result, array in zip(asyncio.run(call_all()), arrays, strict=True):
        np.testing.assert_array_equal(result.as_numpy("INT64"), array, strict=True)


def test_a_client_may_clean_up_shared_memory_that_it_never_had(client):
    client.unregister_system_shared_memory()
    client.unregister_cuda_shared_memory("region")
    assert client.get_system_shared_memory_status("region") == client.get_cuda_shared_memory_status() == []
    assert not {"system_shared_memory", "trace", "logging"} & set(client.get_server_metadata()["extensions"])
    with pytest.raises(InferenceServerException, match=r"\[501\] .*--allow-client-shm"):
        client.register_system_shared_memory("region", "/key", 8)


@pytest.mark.parametrize(
    ("call", "feature"),
    [
        (lambda client: client.register_cuda_shared_memory("region", b"AAAA", 0, 8), "CUDA shared memory"),
        (lambda client: client.get_log_settings(), "logging"),
        (lambda client: client.get_trace_settings(), "trace"),
        (lambda client: client.update_trace_settings("mirror", {"trace_rate": "1"}), "trace"),
    ],
)
def test_a_missing_extension_is_refused_by_name(client, call, feature):
    with pytest.raises(InferenceServerException, match=rf"\[501\] Handrail does not support .*{feature}"):
        call(client)


def test_loading_on_request_is_refused_as_triton_does_by_default(client):
    with pytest.raises(InferenceServerException, match=r"\[503\] .*--model-control-mode"):
        client.load_model("mirror")

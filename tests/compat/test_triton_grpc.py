import asyncio
import json

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.support.grpc_models import TYPES, said, steps, tensor, write_models
from tests.support.servers import serve, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_models(tmp_path_factory.mktemp("models"), "mirror", "plain", "decoupled")
    flags = ["--model-control-mode=explicit", "--load-model=mirror", "--load-model=plain"]
    flags.append("--max-body-size=80MiB")
    with serve(f"--model-repository={folder}", *flags, "--grpc-header-forward-pattern=^X-Team") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.grpc_address) as client:
        yield client


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield channel


def infer(channel, **fields):
    request = service_pb2.ModelInferRequest(**{"model_name": "mirror"} | fields)
    return triton.InferResult(service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request))


def refusal(call, *arguments, **options):
    with pytest.raises((InferenceServerException, grpc.RpcError)) as caught:
        call(*arguments, **options)
    if isinstance(error := caught.value, grpc.RpcError):
        return error.code().name, error.details()
    return error.status().removeprefix("StatusCode."), error.message()


def sample(name):
    if name == "STRING":
        return np.array([b"", "안녕".encode(), b"\xff\x00"], object)
    dtype = np.dtype(triton_to_np_dtype(name))
    if name == "BOOL":
        return np.array([True, False, True])
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.array([limits.min, 1, limits.max], dtype)


def test_health(client, channel):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    asked = [("plain", ""), ("plain", "1"), ("plain", "2"), ("plain", "new"), ("nothing", "")]
    assert [client.is_model_ready(*model) for model in asked] == [True, True, False, False, False]
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"  # field 1 is SERVING


def test_metadata_and_config_are_those_of_http(server, client):
    assert client.get_server_metadata(as_json=True) == server.client.get("/v2").json()
    metadata = client.get_model_metadata("plain")
    assert (metadata.name, metadata.versions, metadata.platform) == ("plain", ["1"], "python")
    assert [(one.name, one.datatype, one.shape) for one in metadata.inputs] == [("STEPS", "BYTES", [1])]
    config = client.get_model_config("mirror", "1").config
    assert [one.name for one in config.input] == TYPES
    assert config == ParseDict(server.client.get("/v2/models/mirror/config").json(), type(config)())
    for describe in (client.get_model_metadata, client.get_model_config, client.get_inference_statistics):
        assert refusal(describe, "plain", "2")[0] == "NOT_FOUND"


def test_every_datatype_comes_back_as_it_went(client):
    result = client.infer("mirror", [tensor(name, sample(name)) for name in TYPES], request_id="é")
    response = result.get_response()
    assert (response.model_name, response.model_version, response.id) == ("mirror", "1", "é")
    for name in TYPES:
        np.testing.assert_array_equal(result.as_numpy(f"{name}_OUT"), sample(name), strict=True)


def test_typed_contents_are_answered_with_raw_ones(channel):
    fields = {"BOOL": "bool", "INT64": "int64", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64"}
    fields |= {f"{sign}INT{bits}": f"{sign.lower()}int" for sign in ("", "U") for bits in (8, 16, 32)}
    fields |= {"STRING": "bytes"}
    inputs = [
        {"name": name, "datatype": name.replace("STRING", "BYTES"), "shape": [3]}
        | {"contents": {f"{field}_contents": sample(name).tolist()}}
        for name, field in fields.items()
    ]
    result = infer(channel, inputs=inputs)
    assert len(result.get_response().raw_output_contents) == len(fields)
    for name in fields:
        np.testing.assert_array_equal(result.as_numpy(f"{name}_OUT"), sample(name), strict=True)


@pytest.mark.parametrize(
    ("changes", "raw", "cause"),
    [
        ({"contents": {"int_contents": [1]}}, [b"a"], "has contents, beside raw_input_contents"),
        ({}, [b"a", b"b"], "1 inputs, but 2 raw_input_contents"),
        ({}, [b"ab"], "Expected 1, got 2"),
        ({"contents": {"int_contents": [300]}}, [], "outside the range of INT8"),
        ({"contents": {"int_contents": [1, 2]}}, [], "2 values"),
        ({"contents": {"fp32_contents": [1]}}, [], "belong in int_contents"),
        ({"name": "FP16", "datatype": "FP16"}, [], "send it in raw_input_contents"),
        ({"datatype": "INT7"}, [b"a"], "INT7"),
        ({"shape": [-1]}, [b"a"], "negative size"),
        ({"shape": [1] * 33}, [b"a"], "more than 32 dimensions"),
        ({"name": "other"}, [b"a"], "unexpected inference input 'other'"),
        ({"name": "STRING", "datatype": "BYTES", "contents": {"bytes_contents": [b"", b""]}}, [], "shape"),
    ],
)
def test_a_faulty_input_is_named(channel, changes, raw, cause):
    entry = {"name": "INT8", "datatype": "INT8", "shape": [1]} | changes
    status, message = refusal(infer, channel, inputs=[entry], raw_input_contents=raw)
    assert status == "INVALID_ARGUMENT"
    assert cause in message


@pytest.mark.parametrize(
    ("count", "cause"), [(2**14, "unexpected inference output ''"), (2**14 + 1, "more than 16,384")]
)
def test_a_flood_of_outputs_is_refused_before_they_are_read(channel, count, cause):
    assert cause in refusal(infer, channel, outputs=[{}] * count)[1]


def test_bytes_that_are_no_message_are_refused(channel):
    method = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    assert refusal(method, b"\xff") == ("INVALID_ARGUMENT", "The message is not a valid ModelInferRequest.")


def test_a_message_may_be_larger_than_the_defaults_of_grpc_and_of_handrail(client):
    array = np.arange(9 * 2**20)
    np.testing.assert_array_equal(
        client.infer("mirror", [tensor("INT64", array)]).as_numpy("INT64_OUT"), array
    )


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_a_request_may_be_compressed(client, algorithm):
    result = client.infer("plain", steps(["say", "a" * 5000]), compression_algorithm=algorithm)
    assert said(result) == "a" * 5000


def test_only_the_requested_outputs_come_back_and_one_may_be_classified(client):
    inputs = [tensor("FP32", np.array([0.25, 2, 1], np.float32)), tensor("BOOL", sample("BOOL"))]
    result = client.infer("mirror", inputs, outputs=[triton.InferRequestedOutput("FP32_OUT", class_count=2)])
    assert [output.name for output in result.get_response().outputs] == ["FP32_OUT"]
    assert result.as_numpy("FP32_OUT").tolist() == [b"2.000000:1", b"1.000000:2"]


def test_parameters_keep_their_types_both_ways(client, channel):
    given = {"flag": True, "count": -3, "share": 0.5, "word": "é"}
    seen = said(client.infer("plain", steps(["parameters"]), parameters=given, priority=1, timeout=10**9))
    assert json.dumps(seen, sort_keys=True) == json.dumps(given, sort_keys=True)
    tags = client.infer("plain", steps(["tag", {"flag": False, "count": 0, "word": "é"}])).get_response()
    kinds = {name: tag.WhichOneof("parameter_choice") for name, tag in tags.parameters.items()}
    assert kinds == {"flag": "bool_param", "count": "int64_param", "word": "string_param"}
    assert tags.parameters["word"].string_param == "é"
    assert refusal(infer, channel, parameters={"x": {}})[1] == "The parameter 'x' has no value."


def test_matching_metadata_becomes_parameters(client):
    headers = {"x-team": "blue", "x-team-bin": b"\xff", "x-other": "unseen"}
    assert said(client.infer("plain", steps(["parameters"]), headers=headers)) == {"x-team": "blue"}


@pytest.mark.parametrize("size", [17_000, 300_000])
def test_metadata_is_passed_on_whole_or_refused(client, size):
    headers = {"x-team": "a" * 15_000}
    assert said(client.infer("plain", steps(["parameters"]), headers=headers)) == headers
    headers = {"x-team": "a" * size}
    assert refusal(client.infer, "plain", steps(["parameters"]), headers=headers)[0] == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize(
    ("code", "status"),
    [
        *((code, code) for code in ("UNKNOWN", "INTERNAL", "NOT_FOUND", "UNAVAILABLE", "ALREADY_EXISTS")),
        *(("CANCELLED", "CANCELLED"), ("INVALID_ARG", "INVALID_ARGUMENT"), ("UNSUPPORTED", "UNIMPLEMENTED")),
    ],
)
def test_a_models_error_keeps_its_code_and_its_words(client, code, status):
    words = "100% 틀림\nsecond line"
    assert refusal(client.infer, "plain", steps(["fail", words, code])) == (status, words)


def test_a_long_error_keeps_its_status_and_both_of_its_ends(client):
    words = f"first {'틀' * 50_000} last"
    status, message = refusal(client.infer, "plain", steps(["fail", words, "NOT_FOUND"]))
    assert (status, message[:7], message[-6:]) == ("NOT_FOUND", "first 틀", "틀 last")


def test_cancelling_a_call_cancels_the_work(client, tmp_path):
    began, ended = tmp_path / "began", tmp_path / "ended"
    inputs = steps(["touch", began], ["await cancel"], ["touch", ended], ["say", 0])
    call = client.async_infer("plain", inputs, lambda result, error: None)
    wait_until(began.exists)
    call.cancel()
    wait_until(ended.exists)


def test_statistics_count_a_request(client):
    [before] = client.get_inference_statistics("plain").model_stats
    client.infer("plain", steps(["say", 0]))
    after = {model.name: model for model in client.get_inference_statistics().model_stats}["plain"]
    assert after.inference_stats.success.count == before.inference_stats.success.count + 1
    assert after.inference_stats.compute_infer.ns > before.inference_stats.compute_infer.ns
    assert [batch.batch_size for batch in after.batch_stats] == [1]


def test_a_model_is_loaded_and_unloaded(server, client):
    def state():
        index = {model.name: model for model in client.get_model_repository_index().models}
        return index["decoupled"].state, index["decoupled"].reason

    assert state() == ("", "")
    client.load_model("decoupled")
    assert state() == ("READY", "")
    assert refusal(client.infer, "decoupled", steps(["say", 0]))[0] == "UNIMPLEMENTED"
    config = server.client.get("/v2/models/decoupled/config").json()
    client.load_model("decoupled", config=json.dumps(config | {"model_transaction_policy": {}}))
    assert said(client.infer("decoupled", steps(["say", 0]))) == 0
    client.unload_model("decoupled", unload_dependents=True)
    wait_until(lambda: state() == ("UNAVAILABLE", "unloaded"))
    assert refusal(client.load_model, "plain", config="{}", files={"file:1/a": b""})[0] == "UNIMPLEMENTED"


def test_cleaning_up_shared_memory_is_harmless(client):
    client.unregister_system_shared_memory()
    client.unregister_cuda_shared_memory("region")
    assert not client.get_system_shared_memory_status().regions
    assert not client.get_cuda_shared_memory_status().regions


def test_shared_memory_is_refused_with_the_flag_that_allows_it(client):
    shared = triton.InferInput("INT8", [1], "INT8").set_shared_memory("region", 1)
    for status, message in (
        refusal(client.register_system_shared_memory, "region", "/key", 1),
        refusal(client.infer, "mirror", [shared]),
    ):
        assert (status, "--allow-client-shm" in message) == ("UNIMPLEMENTED", True)


def test_the_rest_is_refused_by_name(client):
    refusals = {
        "CudaSharedMemoryRegister": refusal(client.register_cuda_shared_memory, "region", b"AAAA", 0, 1),
        "TraceSetting": refusal(client.get_trace_settings),
        "LogSettings": refusal(client.get_log_settings),
    }
    for name, (status, message) in refusals.items():
        assert status == "UNIMPLEMENTED"
        assert name in message


def test_the_asyncio_client_gets_each_answer_of_a_burst(server):
    async def ask_all():
        async with triton_aio.InferenceServerClient(server.grpc_address) as client:
            assert await client.is_server_ready()
            return await asyncio.gather(*(client.infer("plain", steps(["say", n])) for n in range(300)))

    assert [said(result) for result in asyncio.run(ask_all())] == list(range(300))

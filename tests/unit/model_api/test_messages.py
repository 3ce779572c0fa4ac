"""The module as a model's author uses it in a test: with no server."""

import json
import threading

import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from handrail.core.tensors import unpack_strings
from triton_python_backend_utils._tensors import from_wire, to_wire

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def a_request(**options):
    return pb_utils.InferenceRequest(inputs=[], requested_output_names=[], model_name="net", **options)


def test_requests_and_responses_work_without_a_server():
    tensor = pb_utils.Tensor("X", np.arange(3))
    request = pb_utils.InferenceRequest(
        inputs=[tensor], requested_output_names=["Y"], model_name="net", parameters={"k": 1}
    )
    assert pb_utils.get_input_tensor_by_name(request, "X").as_numpy().tolist() == [0, 1, 2]
    assert pb_utils.get_input_tensor_by_name(request, "Y") is None
    assert (request.requested_output_names(), request.parameters()) == ({"Y"}, '{"k":1}')
    assert pb_utils.get_output_tensor_by_name(pb_utils.InferenceResponse([tensor]), "X") is tensor


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3).T,
        np.arange(6.0)[::2],
        np.array([1, 2], ">i4"),
        np.array(2.5),
        np.ones((0, 2)),
    ],
    ids=["transposed", "strided", "big-endian", "no dimensions", "empty"],
)
def test_any_memory_layout_keeps_its_values(array):
    restored = from_wire(to_wire(pb_utils.Tensor("X", array))).as_numpy()
    assert (restored.shape, restored.tolist()) == (array.shape, array.tolist())


def test_contiguous_numbers_are_not_copied():
    array = np.ones(4, np.float32)
    assert np.shares_memory(pb_utils.Tensor("X", array).as_numpy(), array)


@pytest.mark.parametrize(
    ("array", "elements"),
    [
        (np.array([b"\xff\0", "é", 7, None], object), [b"\xff\0", b"\xc3\xa9", b"7", b"None"]),
        (np.array([b"a", b"bc"]), [b"a", b"bc"]),
        (np.array("é"), [b"\xc3\xa9"]),
    ],
)
def test_strings_and_objects_become_bytes(array, elements):
    assert unpack_strings(to_wire(pb_utils.Tensor("X", array))) == elements


def test_config_types_map_to_numpys_own_classes():
    names = ("TYPE_BOOL", "TYPE_INT64", "TYPE_UINT64", "TYPE_FP16", "TYPE_STRING")
    assert list(map(pb_utils.triton_string_to_numpy, names)) == [
        bool,
        np.int64,
        np.uint64,
        np.float16,
        np.object_,
    ]
    config = {"input": [{"name": "X"}], "output": [{"name": "Y"}]}
    assert pb_utils.get_input_config_by_name(config, "X") == {"name": "X"}
    assert pb_utils.get_output_config_by_name(config, "X") is None
    assert not pb_utils.using_decoupled_model_transaction_policy(config)


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda: pb_utils.Tensor("X", [1]), TypeError, "NumPy array"),
        (lambda: pb_utils.Tensor("", np.ones(1)), pb_utils.TritonModelException, "empty"),
        (lambda: pb_utils.Tensor("X", np.ones(1, complex)), pb_utils.TritonModelException, "complex128"),
        (lambda: pb_utils.InferenceResponse([None]), pb_utils.TritonModelException, "NoneType"),
        (lambda: pb_utils.InferenceResponse(error="no"), TypeError, "TritonError"),
        (
            lambda: pb_utils.InferenceResponse(parameters={"k": []}),
            pb_utils.TritonModelException,
            "bool/int/str, found type <class 'list'> for 'k'",
        ),
        (lambda: pb_utils.InferenceRequest(inputs=[], model_name="net"), TypeError, "requested_output_names"),
        (lambda: a_request(request_id=7), TypeError, "request_id must be a str or bytes, not int"),
        (lambda: a_request(timeout=0.5), TypeError, "float"),
        (lambda: a_request().exec(), pb_utils.TritonModelException, r"exec\(\) needs a server"),
        (lambda: a_request().set_release_flags(3), pb_utils.TritonModelException, "release flag"),
        (lambda: pb_utils.load_model("net"), pb_utils.TritonModelException, "needs a server"),
        (lambda: pb_utils.load_model("net", files={"f": b""}), pb_utils.TritonModelException, "uploading"),
        (lambda: pb_utils.get_model_dir(), pb_utils.TritonModelException, "being served"),
        (lambda: pb_utils.Logger.log("text", 99), TypeError, "log level"),
        (lambda: pb_utils.Logger.log_info(None), TypeError, "NoneType"),
        (lambda: pb_utils.deserialize_bytes_tensor(b"\5\0\0\0ab"), ValueError, "cut short"),
        (lambda: pb_utils.triton_string_to_numpy("TYPE_BF16"), KeyError, "TYPE_BF16"),
    ],
)
def test_a_mistake_is_reported_where_it_is_made(mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake()


def test_bytes_stand_for_text():
    request = pb_utils.InferenceRequest(
        b"r", inputs=[], requested_output_names=[b"Y", "Y"], model_name=b"net"
    )
    assert (request.request_id(), request.requested_output_names()) == ("r", {"Y"})
    assert pb_utils.Tensor("é".encode(), np.ones(1)).name() == "é"
    assert pb_utils.TritonError(b"bad \xff").message() == r"bad \xff"


def test_the_native_module_needs_no_server_either():
    from c_python_backend_utils import Tensor

    assert Tensor is pb_utils.Tensor


def test_type_codes_are_tritons():
    types = [bool, np.uint8, np.uint64, np.int8, np.int64, np.float16, np.float64, np.object_]
    codes = [1, 2, 5, 6, 9, 10, 12, 13]
    assert list(map(pb_utils.triton_to_numpy_type, [*codes, 0, 14])) == [*types, None, None]
    assert list(map(pb_utils.numpy_to_triton_type, [*types, complex])) == [*codes, None]
    assert list(map(pb_utils.numpy_to_triton_type, [np.dtype("f4"), np.bool_, np.bytes_])) == [11, 1, 13]
    assert pb_utils.Tensor("X", np.ones(1, np.int32)).triton_dtype() == 8


def test_strings_pass_through_the_serialisers():
    packed = pb_utils.serialize_byte_tensor(np.array([[b"a\0"], [""], [7]], object))
    assert packed == b"\2\0\0\0a\0" + b"\0\0\0\0" + b"\1\0\0\0" + b"7"
    assert pb_utils.deserialize_bytes_tensor(packed).tolist() == [b"a\0", b"", b"7"]
    assert pb_utils.serialize_byte_tensor(np.array([], object)) == ()
    assert pb_utils.serialize_byte_tensor(np.ones(1)) is None


def test_a_request_takes_what_a_caller_passes_on():
    memory = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_GPU, 0)
    request = a_request(preferred_memory=memory, trace=a_request().trace(), correlation_id=np.uint64(7))
    request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_ALL)
    assert json.dumps([request.correlation_id(), request.trace().get_context()]) == "[7, null]"


def test_a_senders_responses_are_kept_as_they_were_sent():
    sender, reused = a_request().get_response_sender(), np.zeros(1)

    def stream():
        for value in (1, 2):
            reused[0] = value
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", reused)]))
        sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("no")), FINAL)

    threading.Thread(target=stream).start()
    *values, last = sender.responses()
    assert [response.output_tensors()[0].as_numpy()[0] for response in values] == [1, 2]
    assert last.error().message() == "no"


def test_a_sender_keeps_tritons_rules():
    sender = a_request().get_response_sender()
    for arguments, cause in [
        ((), "must be provided"),
        ((None, 2), "Unsupported flag"),
        (("text",), "not str"),
    ]:
        with pytest.raises(pb_utils.TritonModelException, match=cause):
            sender.send(*arguments)
    with pytest.raises(TimeoutError, match="no final flag"):
        sender.responses(timeout_s=0)
    sender.send(flags=FINAL)
    with pytest.raises(
        pb_utils.TritonModelException, match=r"^Unable to send response. Response sender has been closed.$"
    ):
        sender.send(pb_utils.InferenceResponse())
    assert sender.responses() == []


def test_a_test_can_cancel_its_request():
    request = a_request()
    assert not request.is_cancelled()
    request.get_response_sender().cancel()
    assert request.is_cancelled()


def test_log_lines_reach_logging_with_their_caller(caplog):
    pb_utils.Logger.log_warn("100% sure")
    (record,) = caplog.records
    assert (record.levelname, record.getMessage(), record.pathname) == ("WARNING", "100% sure", __file__)

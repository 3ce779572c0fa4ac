"""The module as a model's author uses it in a test: with no server."""

import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from handrail.core.tensors import unpack_strings
from triton_python_backend_utils._tensors import from_wire, to_wire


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
        (lambda: pb_utils.Tensor.from_dlpack("X", None), pb_utils.TritonModelException, "support DLPack"),
        (lambda: pb_utils.MetricFamily, AttributeError, "support custom metrics"),
    ],
)
def test_a_mistake_is_reported_where_it_is_made(mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake()

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

import triton_python_backend_utils as pb_utils
from triton_python_backend_utils._tensors import from_wire, to_wire

DTYPES = {
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
    "INT64": torch.int64,
    "FP16": torch.float16,
    "FP32": torch.float32,
    "BF16": torch.bfloat16,
}


@pytest.mark.parametrize("offer", [to_dlpack, lambda tensor: tensor], ids=["capsule", "object"])
@pytest.mark.parametrize(("datatype", "dtype"), DTYPES.items())
def test_torch_tensors_cross_the_wire_and_come_back(datatype, dtype, offer):
    original = torch.arange(6).reshape(2, 3).to(dtype)
    sent = to_wire(pb_utils.Tensor.from_dlpack("X", offer(original)))
    assert (sent.datatype, sent.shape) == (datatype, (2, 3))
    received = from_wire(sent)
    for restored in (from_dlpack(received.to_dlpack()), from_dlpack(received)):
        torch.testing.assert_close(restored, original, rtol=0, atol=0)


@pytest.mark.parametrize(
    "original",
    [torch.arange(6.0).reshape(2, 3).T, torch.arange(6.0)[2:], torch.tensor(2.5), torch.ones(0, 2)],
    ids=["transposed", "offset", "no dimensions", "empty"],
)
def test_any_memory_layout_keeps_its_values(original):
    restored = from_wire(to_wire(pb_utils.Tensor.from_dlpack("X", original)))
    torch.testing.assert_close(from_dlpack(restored), original)


def test_memory_is_shared_in_both_directions():
    original = torch.zeros(2)
    tensor = pb_utils.Tensor.from_dlpack("X", to_dlpack(original))
    tensor.as_numpy()[0] = 1
    from_dlpack(tensor.to_dlpack())[1] = 2
    assert original.tolist() == np.from_dlpack(tensor).tolist() == [1, 2]


def test_memory_lives_exactly_as_long_as_its_last_user():
    array = np.ones(3)
    alive = weakref.ref(array)
    view = pb_utils.Tensor.from_dlpack("X", array.__dlpack__()).as_numpy()
    del array
    gc.collect()
    assert alive() is not None
    del view
    assert alive() is None


def test_a_read_only_array_is_never_written_through():
    frozen = np.frombuffer(b"\1\2", np.uint8)
    from_dlpack(pb_utils.Tensor.from_dlpack("X", frozen).to_dlpack()).zero_()
    assert frozen.tolist() == [1, 2]


def use_twice():
    capsule = to_dlpack(torch.ones(1))
    return [pb_utils.Tensor.from_dlpack("X", capsule) for _ in range(2)]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (use_twice, "unused DLPack capsule"),
        (lambda: pb_utils.Tensor.from_dlpack("X", [1]), "not list"),
        (lambda: pb_utils.Tensor.from_dlpack("X", torch.ones(1, dtype=torch.complex64)), "no datatype"),
        (
            lambda: pb_utils.Tensor.from_dlpack("X", torch.ones(1).bfloat16()).as_numpy(),
            "^Tensor dtype is BF16 and cannot be converted to NumPy",
        ),
        (
            lambda: pb_utils.Tensor("X", np.array([b"a"])).to_dlpack(),
            "^DLPack does not have support for string tensors.$",
        ),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises(pb_utils.TritonModelException, match=cause):
        mistake()


def test_the_module_brings_in_neither_torch_nor_protobuf():
    code = "import sys, triton_python_backend_utils; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "google.protobuf", "grpc"} & set(modules.split())

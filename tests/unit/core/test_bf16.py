import pytest

from handrail.core.errors import HandrailError
from handrail.core.requests import TensorRequest
from handrail.core.signature import Signature, TensorSpec
from handrail.core.tensors import BF16, Tensor


def test_an_element_of_bf16_has_two_bytes():
    signature = Signature({"X": TensorSpec("X", BF16, (3,), (3,))}, {}, max_batch_size=0)
    inputs = (Tensor("X", BF16, (3,), bytes(6)),)
    assert signature.admit(TensorRequest(inputs)).inputs == inputs
    with pytest.raises(HandrailError, match="Expected 6, got 12"):
        signature.admit(TensorRequest((Tensor("X", BF16, (3,), bytes(12)),)))

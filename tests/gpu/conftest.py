"""These tests use the GPU if there is one. Otherwise kernels run on the CPU, in Triton's interpreter."""

import pytest
import torch

# The interpreter's products are wrong in bfloat16.
_TYPES = ["float16", "float32", *(["bfloat16"] if torch.cuda.is_available() else [])]


@pytest.fixture
def device():
    torch.manual_seed(0)
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=_TYPES)
def dtype(request):
    return getattr(torch, request.param)

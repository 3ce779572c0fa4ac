"""These tests use the GPU if there is one. Otherwise kernels run on the CPU, in Triton's interpreter."""

import warnings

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


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """Rows that pad a graph's step are never written. Whatever they hold must reach no other row."""
    if torch.cuda.is_available():
        return
    new_empty = torch.Tensor.new_empty

    def new_dirty(self, *shape, **options):
        tensor = new_empty(self, *shape, **options)
        return tensor.fill_(torch.finfo(tensor.dtype).max ** 0.75) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_dirty)
    # The interpreter sums those rows with NumPy, which warns where a GPU does not.
    warnings.filterwarnings("ignore", "(overflow|invalid value) encountered", RuntimeWarning, "numpy")

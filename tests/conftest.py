"""What every test may use."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it as it is imported

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # whichever library imports ONNX Runtime first

pytest.register_assert_rewrite("tests.support")

_UNHURRIED = settings(database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("quick", _UNHURRIED, derandomize=True, max_examples=100)
settings.register_profile("long", _UNHURRIED, derandomize=False, max_examples=3000, print_blob=True)
settings.load_profile("quick")  # unless --hypothesis-profile names the other


def pytest_itemcollected(item):
    needs_gpu = item.get_closest_marker("cuda")
    if needs_gpu or item.path.is_relative_to(Path(__file__).with_name("gpu")):
        item.add_marker("gpu")
    if needs_gpu and not torch.cuda.is_available():
        item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def _one_thread_for_each_server():
    """Two files run at once, and a server's threads would wait for the other file's core at every barrier.

    Engines in this process keep all of theirs, and so do the servers of the guide's test.
    """
    torch.set_num_threads(torch.get_num_threads())
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def smollm2_folder():
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "generation_config.json", "model.safetensors", "*token*.json"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))

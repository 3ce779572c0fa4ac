"""What every test may use."""

from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def smollm2_folder():
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "generation_config.json", "model.safetensors", "*token*.json"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))

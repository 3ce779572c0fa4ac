"""The checkpoints that every side is given."""

from pathlib import Path

from huggingface_hub import snapshot_download

TEXT_MODELS = {"135m": "SmolLM2-135M-Instruct", "360m": "SmolLM2-360M-Instruct"}
VISION_MODEL = "SmolVLM2-256M-Video-Instruct"


def checkpoint(model: str) -> Path:
    repository = model if "/" in model else f"HuggingFaceTB/{model}"
    files = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=files, ignore_patterns="*/*"))

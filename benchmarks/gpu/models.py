"""The shapes that are measured, and how work on a device is timed."""

import gc
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, Qwen3Config

from benchmarks.gpu.workload import TOY, Size
from benchmarks.random_weights import QWEN3_8B, random_tensors

_TOY_DECODER = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 2048,
    "max_position_embeddings": 512,
}


def text_config(size: Size) -> Qwen3Config:
    return Qwen3Config.from_dict(_TOY_DECODER) if size == TOY else QWEN3_8B


def build_peer(config: PreTrainedConfig, device: str, kind: Any = AutoModelForCausalLM) -> Any:
    """transformers' model, with the weights that the engine is given."""
    with torch.device(device):
        model = kind.from_config(config, dtype=torch.bfloat16)
    tensors = random_tensors(model, device)
    for name, weight in model.state_dict().items():
        weight.copy_(tensors[name])
    release_memory()
    return model.eval()


def release_memory() -> None:
    """To the other processes on the card."""
    gc.collect()
    torch.cuda.empty_cache()


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def median_seconds(work: Callable[[], object], rounds: int = 5) -> float:
    times = []
    for _ in range(rounds):
        synchronize()
        started = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - started)
    return median(times)

"""Random weights for a model's shape. A weight depends on its name alone, so every process has the same."""

import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, Qwen3Config

from handrail.engine.checkpoint_files import LazyTensors

QWEN3_8B = Qwen3Config.from_dict(
    {
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
    }
)
FIRST_WORD = 259  # the special tokens and the bytes come before it
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_LOGIT_SPREAD = 4  # a few tokens then hold most of the probability, as with a trained model


def without_weights(config: PreTrainedConfig, kind: Any = AutoModelForCausalLM) -> Any:
    with torch.device("meta"):
        return kind.from_config(config)


def count_layer_weights(config: PreTrainedConfig) -> int:
    """Those in the matrices of the decoder's layers."""
    return sum(one.numel() for one in without_weights(config).model.layers.parameters() if one.dim() == 2)


def random_tensors(model: torch.nn.Module, device: str) -> LazyTensors:
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    return LazyTensors({name: partial(_draw, name, shape, device) for name, shape in shapes.items()})


def _draw(name: str, shape: torch.Size, device: str) -> Tensor:
    """A matrix keeps the size of its input, so activations stay far from float16's limit."""
    tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
    if len(shape) == 1:
        return tensor.fill_(name.endswith(".weight"))
    bound = (3 / shape[1:].numel()) ** 0.5
    tensor.uniform_(-bound, bound, generator=torch.Generator(device).manual_seed(crc32(name.encode())))
    if name == "lm_head.weight":
        tensor.mul_(_LOGIT_SPREAD)[:FIRST_WORD] = 0  # so a reply is all words, and never ends early
    return tensor


def write_checkpoint(
    config: PreTrainedConfig, folder: Path, device: str = "cpu", kind: Any = AutoModelForCausalLM
) -> None:
    """Every layer has the values of the first, as a CPU is slow to draw them."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = random_tensors(without_weights(config, kind), device)
    read = cache(lambda name: tensors[name].cpu())
    shards: dict[Path, dict[str, Tensor]] = defaultdict(dict)
    for name in tensors:
        layer = _LAYER.search(name)
        file = folder / f"model-{layer[0] if layer else 'rest'}.safetensors"
        shards[file][name] = read(_LAYER.sub("0", name))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_file, shards.values(), shards))
    files = {name: file.name for file, shard in shards.items() for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.save_pretrained(folder)

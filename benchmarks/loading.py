"""Peak memory while a checkpoint loads, beside what its weights take once they are loaded. It needs Linux.

Weights are random, in published shapes. Each load has a process of its own, which has first loaded a tiny
model of the family, so that the libraries are in its baseline.
"""

import argparse
import gc
import json
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.random_weights import write_checkpoint
from handrail.core.specs import EngineOptions, Weights
from handrail.engine.checkpoint_files import read_config
from handrail.engine.loader import load_network
from handrail.engine.ops import choose_ops
from handrail.system.memory import resident_bytes, trim_heap
from handrail.targets.weight_sizes import held_bytes, measure_folder
from handrail.worker.runtimes.generate.fallback.architecture import read_architecture
from handrail.worker.runtimes.generate.fallback.loading import load_model

TARGET = 1.25
_FIELDS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "tie_word_embeddings"),
)
_TINY = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 512}
_GRANITE = dict(zip(_FIELDS, ("granite", 28, 1024, 2048, 16, 4, 100352, True), strict=True))
_PHI = dict(zip(_FIELDS, ("phi", 24, 2048, 8192, 32, 32, 51200, False), strict=True))
_MOE = dict(zip(_FIELDS, ("granitemoe", 24, 1024, 512, 16, 8, 49155, True), strict=True))
_MOE |= {"num_local_experts": 32, "num_experts_per_tok": 8}
# The shape, and whether its layers are stored in FP8.
CHECKPOINTS: dict[str, tuple[dict[str, Any], bool]] = {
    "granite-350m": (_GRANITE, False),
    "phi-1.5": (_PHI, False),
    "granite-1b-a400m": (_MOE, False),
    "granite-350m-fp8": (_GRANITE, True),
    "granite-1b-a400m-fp8": (_MOE, True),
}


def write(shape: dict[str, Any], folder: Path, *, is_fp8: bool) -> None:
    write_checkpoint(transformers.AutoConfig.for_model(**shape), folder)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        if shape["tie_word_embeddings"] and tensors.pop("lm_head.weight", None) is not None:
            del index["weight_map"]["lm_head.weight"]
        elif not is_fp8:
            continue
        for name in [name for name in tensors if is_fp8 and "_proj" in name]:
            scales = tensors[name].abs().amax(-1, keepdim=True).float() / 448
            tensors[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], index["weight_map"][f"{name}_scale_inv"] = scales, file.name
        save_file(tensors, part := file.with_suffix(".part"))
        part.replace(file)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if is_fp8:
        config = read_config(folder) | {"quantization_config": {"quant_method": "fp8"}}
        (folder / "config.json").write_text(json.dumps(config))


def load(folder: Path, weights: Weights, path: str) -> object:
    options = EngineOptions(weights, "cpu", weight_cache_bytes=0)
    if path == "generate":
        return load_model(folder, read_architecture(folder), options)
    return load_network(folder, read_config(folder), choose_ops(weights, "cpu"), options)


def measure(root: Path, weights: Weights, path: str) -> tuple[int, int]:
    """The bytes over the baseline: at the peak, and afterwards."""
    readings, models = [], []
    for name in ("tiny", "whole"):
        models.append(load(root / name, weights, path))
        gc.collect()
        trim_heap()
        readings.append(resident_bytes())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - readings[0], readings[1] - readings[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", nargs="+", choices=CHECKPOINTS, default=CHECKPOINTS)
    parser.add_argument("--weights", nargs="+", type=Weights, default=[Weights.INT8, Weights.INT4])
    parser.add_argument("--paths", nargs="+", choices=("engine", "generate"), default=["engine"])
    options, ratios = parser.parse_args(), []
    # Forked from a server that has imported all and done nothing, so no earlier peak counts.
    (context := get_context("forkserver")).set_forkserver_preload(["__main__"])
    for name in options.checkpoints:
        shape, is_fp8 = CHECKPOINTS[name]
        with tempfile.TemporaryDirectory() as folder:
            write(shape | _TINY, (root := Path(folder)) / "tiny", is_fp8=is_fp8)
            write(shape, root / "whole", is_fp8=is_fp8)
            size = measure_folder(root / "whole")
            assert size is not None
            for path, weights in ((path, one) for path in options.paths for one in options.weights):
                with ProcessPoolExecutor(1, context) as process:
                    peak, after = process.submit(measure, root, weights, path).result()
                estimate = held_bytes(size, "engine", weights, on_gpu=False)[0]
                # The lower of the two, so that memory which is never given back does not pass for weights.
                ratios.append(peak / min(after, estimate))
                sizes = f"peak {peak >> 20}, afterwards {after >> 20}, estimated {int(estimate) >> 20} MiB"
                print(f"{name}, {weights.value}, {path}: {sizes}; {ratios[-1]:.2f}x", flush=True)
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()

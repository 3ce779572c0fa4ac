"""What a model's files say about the memory that it will take, before it has ever loaded."""

from dataclasses import dataclass
from pathlib import Path

from handrail.core.specs import EngineSpec, PipelineSpec, RuntimeSpec, TritonSpec, Weights
from handrail.targets.weight_sizes import Runner, held_bytes, measure_folder

_TORCH_BYTES = 500 * 2**20  # of a process that has imported torch and transformers


@dataclass(frozen=True, slots=True)
class MemoryEstimate:
    likely_bytes: int = 0
    least_bytes: int = 0  # 0: the files cannot tell, as the user's code may load anything or nothing


def estimate_memory(spec: RuntimeSpec, copies: int) -> MemoryEstimate:
    if isinstance(spec, TritonSpec) and spec.only_completes_config:
        return MemoryEstimate()
    if not isinstance(spec, EngineSpec | PipelineSpec):
        size = measure_folder(Path(spec.model_folder))
        return MemoryEstimate(copies * int(size.stored_bytes + _TORCH_BYTES) if size else 0)
    if (size := measure_folder(Path(spec.folder))) is None:
        return MemoryEstimate(_TORCH_BYTES)
    runner: Runner = "engine" if isinstance(spec, EngineSpec) else "pipeline"
    weights = spec.options.weights if isinstance(spec, EngineSpec) else Weights.AUTO
    # Only the worker knows which device it will find.
    sizes = [int(held_bytes(size, runner, weights, on_gpu=on_gpu)[0]) for on_gpu in (False, True)]
    return MemoryEstimate(copies * (max(sizes) + _TORCH_BYTES), min(sizes))

"""What a model's files say about the memory that it will take, before it has ever loaded."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from handrail.core.specs import (
    ONNX_BACKEND,
    EngineSpec,
    PipelineSpec,
    RuntimeSpec,
    TritonSpec,
    exported_file,
)
from handrail.targets.weight_sizes import Runner, held_bytes, measure_folder

_TORCH_BYTES = 500 * 2**20  # of a process that has imported torch and transformers
_ONNX_RUNTIME_BYTES = 100 * 2**20


@dataclass(frozen=True, slots=True)
class MemoryEstimate:
    likely_bytes: int = 0
    least_bytes: int = 0  # 0: the files cannot tell, as the user's code may load anything or nothing


def estimate_memory(spec: RuntimeSpec, copies: int) -> MemoryEstimate:
    if isinstance(spec, TritonSpec) and (file := exported_file(spec)):
        base = _ONNX_RUNTIME_BYTES if spec.backend == ONNX_BACKEND else _TORCH_BYTES
        return MemoryEstimate(copies * (base + _exported_bytes(file, Path(spec.model_folder))))
    if isinstance(spec, TritonSpec) and spec.only_completes_config:
        return MemoryEstimate()
    if not isinstance(spec, EngineSpec | PipelineSpec):
        size = measure_folder(Path(spec.model_folder))
        return MemoryEstimate(copies * int(size.stored_bytes + _TORCH_BYTES) if size else 0)
    if (size := measure_folder(Path(spec.folder))) is None:
        return MemoryEstimate(_TORCH_BYTES)
    runner: Runner = "engine" if isinstance(spec, EngineSpec) else "pipeline"
    # Only the worker knows which device it will find.
    sizes = [
        int(held_bytes(size, runner, spec.options.weights, on_gpu=on_gpu)[0]) for on_gpu in (False, True)
    ]
    return MemoryEstimate(copies * (max(sizes) + _TORCH_BYTES), min(sizes))


def _exported_bytes(file: Path, model_folder: Path) -> int:
    """In a version's folder, whatever is not another model is taken for an ONNX graph's external data."""
    with suppress(OSError):  # the load reports it
        is_shared = file.parent == model_folder
        own = (
            one
            for one in file.parent.iterdir()
            if one.name.startswith(file.name) or not (is_shared or one.suffix == file.suffix)
        )
        return sum(one.stat().st_size for one in own if one.is_file())
    return 0

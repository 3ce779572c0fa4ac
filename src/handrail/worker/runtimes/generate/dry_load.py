"""Loads a checkpoint with stand-ins for its weights, to learn which path it takes. `handrail check` runs it.

The arguments are the folder and those of its adapters. The last line printed is a `ServingPath` as JSON.
None of the checkpoint's own code runs, even where it is trusted.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import EngineSpec, Weights
from handrail.engine.checkpoint_files import check_remote_code, read_json, reading
from handrail.engine.models import build_network
from handrail.engine.models.modules.dry_run import DryOps, invent_tensors
from handrail.engine.models.modules.experts import find_experts
from handrail.engine.models.quantised import check_quantisation
from handrail.targets.remote_code import trusts_remote_code
from handrail.targets.serving_path import ServingPath
from handrail.worker.runtimes.generate.fallback.architecture import read_architecture
from handrail.worker.runtimes.generate.runtime import read_implemented_config

_MOST_UNEXCHANGED = 2**28


def find_path(spec: EngineSpec) -> ServingPath:
    try:
        return _load(spec)
    except HandrailError as error:
        return ServingPath(refusal=error.message)


def _load(spec: EngineSpec) -> ServingPath:
    check_remote_code(folder := Path(spec.folder))
    try:
        check_quantisation(config := read_implemented_config(spec))
        architecture = read_architecture(folder)
        with reading("model", folder), torch.device("meta"):
            blank = architecture.model_class._from_config(architecture.config, attn_implementation="eager")
        if _count_unexchanged(blank) > _MOST_UNEXCHANGED:
            return ServingPath()
        plain = {**config, "quantization_config": None}
        network = build_network(plain, invent_tensors(blank), DryOps(Weights.EXACT))
    except HandrailError as error:
        if error.code is not ErrorCode.UNSUPPORTED:
            raise
        if not (trusts_remote_code() and "auto_map" in read_json(folder / "config.json")):
            read_architecture(folder)  # generate() may refuse it too
        return ServingPath(why_not_engine=error.clause)
    return ServingPath(network.description, tries_pictures=architecture.sees and bool(network.why_not_fused))


def _count_unexchanged(model: nn.Module) -> int:
    """The weights that the model's own code multiplies by, whose stand-ins cost as much as the real ones."""
    experts = {module for _, module in find_experts(model)}
    kept = (one for one in model.modules() if not isinstance(one, nn.Linear | nn.Embedding | Conv1D))
    return sum(one.numel() for module in kept if module not in experts for one in module.parameters(False))


if __name__ == "__main__":
    folder, *adapters = sys.argv[1:]
    print(json.dumps(asdict(find_path(EngineSpec(folder, adapters={one: one for one in adapters})))))

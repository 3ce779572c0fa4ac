"""How a checkpoint with no handler will be served, and whether it fits."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from handrail.check.findings import CheckReport, Finding, Kind, Severity
from handrail.check.machine import Machine
from handrail.check.packages import is_installed
from handrail.check.sizes import measure
from handrail.core.specs import EngineSpec, PipelineSpec, Weights
from handrail.targets.generation_options import list_unimplemented
from handrail.targets.weight_files import find_weights, stored_config
from handrail.targets.weight_sizes import Runner, find_quantisation, gibibytes, held_bytes, suggest_format

# The front may not import the engine; a test holds this list to the engine's own.
FUSED_MODEL_TYPES = ("idefics3", "llama", "llava", "llava_next", "mistral", "qwen2", "qwen3", "smolvlm")


def check_checkpoint(
    name: str, spec: EngineSpec | PipelineSpec, hub_id: str | None, machine: Machine
) -> CheckReport:
    """`hub_id` is set if the spec's folder is a copy without the weights."""
    folder = Path(spec.folder)
    way, runner = _way(spec)
    facts, findings = [f"{name} will be served {way}."], []
    if not (is_installed("torch") and is_installed("transformers")):
        problem, remedy = "A checkpoint needs torch and transformers.", "Install Handrail's 'engine' extra."
        findings.append(Finding(Kind.IMPORT, Severity.ERROR, folder, None, problem, remedy))
    if (size := measure(hub_id or spec.folder)) is None:
        if hub_id or any(map(find_weights, folder.glob("*/"))):
            return CheckReport((*facts, "Its size is not known."), tuple(findings))
        problem, remedy = "No weights can be read in this folder.", "Download its weights again."
        return CheckReport(
            tuple(facts), (*findings, Finding(Kind.TARGET, Severity.ERROR, folder, None, problem, remedy))
        )
    weights = spec.options.weights if isinstance(spec, EngineSpec) else Weights.AUTO
    if weights is Weights.AUTO and not machine.has_x86_kernels:
        weights = Weights.EXACT
    size = replace(size, quantisation=find_quantisation(stored_config(folder)))  # the Hub's metadata lacks it
    needed, form = held_bytes(size, runner, weights, on_gpu=machine.has_cuda)
    need = (
        f"Its weights need about {gibibytes(needed)} {form}, going by {size.evidence}; "
        f"this machine has {gibibytes(machine.memory_bytes)} of memory"
    )
    if machine.has_cuda:
        facts.append(f"{need}, and a GPU whose memory is not checked.")
    elif machine.holds(needed):
        facts.append(f"{need}, so they fit.")
    else:
        remedy = suggest_format(size, runner, machine.room_bytes, on_gpu=False)
        findings.append(Finding(Kind.MODEL_SIZE, Severity.ERROR, folder, None, f"{need}.", remedy))
    return CheckReport(tuple(facts), tuple(findings))


def _way(spec: EngineSpec | PipelineSpec) -> tuple[str, Runner]:
    if isinstance(spec, PipelineSpec):
        return f"by the {spec.task} pipeline", "pipeline"
    config = stored_config(folder := Path(spec.folder))
    adapted = ", with the adapter as its default" if spec.default_adapter else ""
    if reason := _why_not_engine(config, stored_config(folder, "generation_config.json") or config):
        return f"through transformers' generate(){adapted}, as the engine lacks {reason}", "engine"
    if (kind := config.get("model_type")) in FUSED_MODEL_TYPES:
        return f"on the engine's fused layers{adapted}", "engine"
    return (
        f"on the engine through transformers' modules{adapted}, as there are no fused layers for {kind}; "
        "if they fail the proof at the start, through generate()"
    ), "engine"


def _why_not_engine(config: dict[str, Any], generation: dict[str, Any]) -> str | None:
    """As far as the files tell."""
    if config.get("is_encoder_decoder"):
        return "encoder-decoders"
    if "vision_config" in config and config.get("model_type") not in FUSED_MODEL_TYPES:
        return "its vision tower"
    if config.get("quantization_config") is not None and find_quantisation(config) is None:
        return "its quantisation"
    return f"its {options}" if (options := list_unimplemented(generation)) else None

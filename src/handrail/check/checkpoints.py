"""How a checkpoint with no handler will be served, and whether it fits."""

from dataclasses import replace
from pathlib import Path

from handrail.check.findings import CheckReport, Finding, Kind, Severity
from handrail.check.machine import Machine
from handrail.check.packages import is_installed
from handrail.check.sizes import measure
from handrail.core.specs import EngineSpec, PipelineSpec, Weights
from handrail.system.installation import install_command
from handrail.targets.serving_path import ServingPath, ask_path
from handrail.targets.weight_files import find_weights, stored_config
from handrail.targets.weight_sizes import Runner, find_quantisation, gibibytes, held_bytes, suggest_format


def check_checkpoint(
    name: str, spec: EngineSpec | PipelineSpec, hub_id: str | None, machine: Machine
) -> CheckReport:
    """`hub_id` is set if the spec's folder is a copy without the weights."""
    folder = Path(spec.folder)
    has_engine = is_installed("torch") and is_installed("transformers")
    runner: Runner = "engine" if isinstance(spec, EngineSpec) else "pipeline"
    findings = []
    if isinstance(spec, PipelineSpec):
        facts = [f"{name} will be served by the {spec.task} pipeline."]
        if spec.options.weights not in (Weights.AUTO, Weights.EXACT):
            flag = f"--weights {spec.options.weights.value}"
            facts.append(f"{flag} needs the engine to take this model; only the start can tell.")
    elif (path := ask_path(spec, machine.variables) if has_engine else ServingPath()).refusal:
        return CheckReport((), (Finding(Kind.TARGET, Severity.ERROR, folder, None, path.refusal, ""),))
    else:
        facts = [f"{name} will be served {_describe(path, is_adapted=bool(spec.default_adapter))}."]
    if not has_engine:
        problem = "A checkpoint needs torch and transformers."
        remedy = f"Install the 'engine' extra: {install_command('engine')}"
        findings.append(Finding(Kind.IMPORT, Severity.ERROR, folder, None, problem, remedy))
    if (size := measure(hub_id or spec.folder)) is None:
        if hub_id or any(map(find_weights, folder.glob("*/"))):
            return CheckReport((*facts, "Its size is not known."), tuple(findings))
        problem, remedy = "No weights can be read in this folder.", "Download its weights again."
        return CheckReport(
            tuple(facts), (*findings, Finding(Kind.TARGET, Severity.ERROR, folder, None, problem, remedy))
        )
    weights = spec.options.weights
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


def _describe(path: ServingPath, *, is_adapted: bool) -> str:
    adapted = "with the adapter as its default, " if is_adapted else ""
    if path.why_not_engine:
        return f"{adapted}through transformers' generate(), as {path.why_not_engine}"
    if not path.layers:
        return f"{adapted}on the engine or through transformers' generate(); only the start can tell"
    unless = (
        "; or through generate(), if its pictures fail the proof at the start" if path.tries_pictures else ""
    )
    return f"{adapted}on the engine, through {path.layers}{unless}"

"""Whether a model's code would gain from `--accelerate`, and whether it is safe under `--overlap`.

There, a request that waits inside generate() lets another run the same code.
"""

import json

from handrail.check.analysis import ModelCode
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.hazards import files, hidden, locks, objects
from handrail.check.hazards.analysis import HazardAnalysis
from handrail.check.hazards.generating import answers_by_generating
from handrail.check.hazards.lazy_loading import find_first_uses
from handrail.core.specs import HandlerSpec, TritonSpec

_RULES = (
    hidden.find_hidden_code,
    files.find_shared_files,
    locks.find_held_locks,
    objects.find_shared_changes,
    objects.find_shared_arguments,
)


def calls_generate(spec: HandlerSpec | TritonSpec) -> bool:
    """Whether answering may reach transformers' generate(). False for code that cannot be read."""
    try:
        analysis = HazardAnalysis(ModelCode.of(spec))
        return analysis.program.imports("transformers", "peft") and answers_by_generating(analysis)
    except Exception:  # this is only for a hint, which must never keep a server from starting
        return False


def runs_sequences(spec: HandlerSpec | TritonSpec) -> bool:
    """Such a model never overlaps: a sequence's next request is sent as soon as its instance is free."""
    return isinstance(spec, TritonSpec) and "sequence_batching" in json.loads(spec.config_json or "{}")


def overlap_hazards(spec: HandlerSpec | TritonSpec) -> list[Finding]:
    """Errors, in the order of files and lines, with at most one of a kind on a line."""
    code = ModelCode.of(spec)
    try:
        findings = list(code.sources.faults.values()) or _find_hazards(code)
    except RecursionError:
        findings = [_unreadable(code, "This code nests too deeply to be checked")]
    return code.in_order({(one.file, one.line, one.kind): one for one in findings}.values())


def _find_hazards(code: ModelCode) -> list[Finding]:
    analysis = HazardAnalysis(code)
    if analysis.entry is None:
        method = f"{code.class_name}.{code.answering_method}"
        return [_unreadable(code, f"No method {method} is defined in the model's files")]
    if first_uses := find_first_uses(analysis):
        analysis = HazardAnalysis(code, first_uses)
    return [finding for rule in _RULES for finding in rule(analysis)]


def _unreadable(code: ModelCode, cause: str) -> Finding:
    problem = f"{cause}, so nothing shows that requests stay apart."
    return Finding(Kind.HIDDEN_CODE, Severity.ERROR, code.file, 1, problem, hidden.REMEDY)

"""Whether a model's code would gain from `--accelerate`, and whether it is safe under `--overlap`.

There, a request that waits inside generate() lets another run the same code.
"""

import json
from collections.abc import Iterator
from dataclasses import replace

from handrail.check.analysis import CodeAnalysis
from handrail.check.code import ModelCode, analyse
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.flow import RequestFlow
from handrail.check.hazards import files, hidden, locks, objects
from handrail.check.hazards.generating import answers_by_generating
from handrail.check.hazards.lazy_loading import find_first_uses
from handrail.check.hazards.phases import Phases
from handrail.check.hazards.sharing import SharingAnalysis
from handrail.check.machine import Conditions, Machine
from handrail.check.packages import Packages
from handrail.check.sources import Sources
from handrail.core.specs import HandlerSpec, TritonSpec


def calls_generate(spec: HandlerSpec | TritonSpec) -> bool:
    """Whether answering may reach transformers' generate(). False for code that cannot be read."""
    code = ModelCode.of(spec)
    try:
        analysis = _study(code, code.read())
        return analysis.program.imports("transformers", "peft") and answers_by_generating(
            analysis, Phases(analysis)
        )
    except Exception:  # this is only for a hint, which must never keep a server from starting
        return False


def runs_sequences(spec: HandlerSpec | TritonSpec) -> bool:
    """Such a model never overlaps: a sequence's next request is sent as soon as its instance is free."""
    return isinstance(spec, TritonSpec) and "sequence_batching" in json.loads(spec.config_json or "{}")


def overlap_hazards(spec: HandlerSpec | TritonSpec) -> list[Finding]:
    """Errors, in the order of files and lines, with at most one of a kind on a line."""
    code = ModelCode.of(spec)
    try:
        sources = code.read()
        findings = list(sources.faults.values()) or list(_find_hazards(code, _study(code, sources)))
    except RecursionError:
        findings = [_unreadable(code, "This code nests too deeply to be checked")]
    return code.in_order({(one.file, one.line, one.kind): one for one in findings}.values())


def _study(code: ModelCode, sources: Sources) -> CodeAnalysis:
    """No hazard depends on the machine or on its packages."""
    return analyse(code, sources, Conditions(Machine(memory_bytes=0)), Packages({}))


def _find_hazards(code: ModelCode, analysis: CodeAnalysis) -> Iterator[Finding]:
    if analysis.entry is None:
        yield _unreadable(
            code, f"No method {code.class_name}.{code.answering_method} is defined in the model's files"
        )
        return
    phases = Phases(analysis)
    analysis = replace(analysis, flow=RequestFlow(analysis.program, analysis.entry, phases.functions))
    sharing = SharingAnalysis(analysis, phases)
    if first_uses := find_first_uses(analysis, phases, sharing):
        phases = Phases(analysis, first_uses)
        analysis = replace(analysis, flow=RequestFlow(analysis.program, analysis.entry, phases.functions))
        sharing = SharingAnalysis(analysis, phases)
    yield from hidden.find_hidden_code(analysis, phases)
    yield from files.find_shared_files(analysis, phases)
    yield from locks.find_held_locks(analysis, phases)
    yield from objects.find_shared_changes(analysis, phases, sharing)
    yield from objects.find_shared_arguments(analysis, phases, sharing)


def _unreadable(code: ModelCode, cause: str) -> Finding:
    problem = f"{cause}, so nothing shows that requests stay apart."
    return Finding(Kind.HIDDEN_CODE, Severity.ERROR, code.file, 1, problem, hidden.REMEDY)

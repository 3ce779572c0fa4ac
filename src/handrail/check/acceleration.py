"""Checks code as it would be served with or without `--accelerate` and `--overlap`."""

from collections.abc import Iterable
from pathlib import Path

from handrail.check.analysis import ModelCode
from handrail.check.code import Rule, check_code
from handrail.check.findings import Finding, Kind, Severity
from handrail.check.machine import Conditions
from handrail.check.overlap import calls_generate, overlap_hazards, runs_sequences
from handrail.core.specs import HandlerSpec, TritonSpec


def check_served_code(
    spec: HandlerSpec | TritonSpec,
    hub_id: str | None,
    conditions: Conditions,
    extra_rules: Iterable[Rule] = (),
) -> list[Finding]:
    code = ModelCode.of(spec, hub_id)
    findings = check_code(code, conditions, extra_rules)
    would_gain = calls_generate(spec)
    # The flag covers a whole repository, and leaves alone those of its models that do not generate.
    if conditions.overlap and (would_gain or isinstance(spec, HandlerSpec)) and not runs_sequences(spec):
        hazards = overlap_hazards(spec)
        told = {(one.file, one.line, one.kind) for one in hazards}
        findings = code.in_order(
            [*(one for one in findings if (one.file, one.line, one.kind) not in told), *hazards]
        )
    if would_gain == conditions.accelerate:
        return findings
    if would_gain:
        problem = "This code calls generate(), which the engine can run faster."
        remedy = (
            "Serve with --accelerate; check with --accelerate --overlap to see if requests may share a batch."
        )
    else:
        problem = "No call of transformers' generate() was found, and --accelerate speeds up nothing else."
        remedy = "Leave the flag out, unless a library makes that call."
    return [*findings, Finding(Kind.ACCELERATE, Severity.NOTE, Path(spec.file), None, problem, remedy)]

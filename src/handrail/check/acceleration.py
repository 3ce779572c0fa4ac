"""Checks code as it would be served with or without `--accelerate` and `--overlap`."""

from collections.abc import Iterable
from pathlib import Path

from handrail.check.analysis import ModelCode
from handrail.check.code import Rule, check_code
from handrail.check.encoders import loads_encoder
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
    encodes = not would_gain and loads_encoder(spec)
    if (would_gain or encodes) == conditions.accelerate or (encodes and conditions.machine.has_cuda):
        return findings
    if encodes:
        problem = "This code loads an encoder, which the engine may run faster on a CPU."
        remedy = "Serve with --accelerate, and call the model in float32 under torch.no_grad()."
    elif would_gain:
        problem = "This code calls generate(), which the engine can run faster."
        remedy = (
            "Serve with --accelerate; check with --accelerate --overlap to see if requests may share a batch."
        )
    else:
        problem = "No encoder and no call of generate() was found, and --accelerate speeds up nothing else."
        remedy = "Leave the flag out, unless a library has one."
    return [*findings, Finding(Kind.ACCELERATE, Severity.NOTE, Path(spec.file), None, problem, remedy)]

"""Reads the user's code before it is served: is it safe under `--overlap`, or in want of `--accelerate`?

The analysis is slow to import, so these import it themselves, and are called on a thread.
"""

import logging
from dataclasses import replace

from handrail.core.errors import HandrailError
from handrail.core.specs import HandlerSpec, RuntimeSpec, TritonSpec
from handrail.logs.lines import announce
from handrail.wire.frames import Load


def vet_overlap(load: Load) -> Load:
    """Due before every worker's load, as the code may have been edited since the last."""
    from handrail.check.overlap import calls_generate, overlap_hazards, runs_sequences

    spec = load.spec
    assert isinstance(spec, HandlerSpec | TritonSpec)
    if isinstance(spec, TritonSpec) and runs_sequences(spec):
        return _left_alone(load, f"'{spec.name}' must run a sequence's requests in order")
    if not (hazards := overlap_hazards(spec)):
        return load
    if isinstance(spec, TritonSpec) and not calls_generate(spec):
        # The flag covers a whole repository, whose other models may keep what state they like.
        return _left_alone(load, f"'{spec.name}' shares state and shows no call of generate()")
    lines = (f"{one.file}:{one.line or 1}: {one.problem} {one.remedy}" for one in hazards)
    raise HandrailError("\n".join(["it is not safe under --overlap; --accelerate alone is.", *lines]))


def _left_alone(load: Load, cause: str) -> Load:
    assert load.acceleration
    logging.getLogger("handrail").warning("%s, so --overlap leaves it alone.", cause)
    return replace(load, acceleration=replace(load.acceleration, overlaps=False))


def find_shared_file(spec: HandlerSpec | TritonSpec) -> str | None:
    """Why two processes of this code might swap their users' data, if they might."""
    from handrail.check.analysis import ModelCode
    from handrail.check.hazards.analysis import HazardAnalysis
    from handrail.check.hazards.files import find_shared_files

    try:
        finding = next(find_shared_files(HazardAnalysis(ModelCode.of(spec))), None)
    except Exception:  # the code may be for another Python, and is then the worker's to judge
        return "its code could not be checked for fixed paths"
    return f"both versions might use the file in {finding.file}:{finding.line}" if finding else None


def suggest_acceleration(name: str, spec: RuntimeSpec) -> None:
    if isinstance(spec, HandlerSpec | TritonSpec):
        from handrail.check.encoders import loads_encoder
        from handrail.check.overlap import calls_generate

        if calls_generate(spec):
            announce(f"'{name}' calls generate(); --accelerate runs that on the engine.")
        elif loads_encoder(spec):
            announce(f"'{name}' loads an encoder; on a CPU, --accelerate may run that faster.")

"""Checks a target against this machine, without loading it."""

from handrail.core.errors import HandrailError
from handrail.hosting.check.findings import Finding, Report
from handrail.hosting.check.machine import Conditions, this_machine
from handrail.hosting.check.targets import check_target
from handrail.hosting.targets import find_aliases

__all__ = ["Finding", "Report", "check"]


def check(target: str, aliases: dict[str, str], *, compat: bool, accelerate: bool, overlap: bool) -> Report:
    if overlap and not accelerate:
        raise HandrailError("--overlap needs --accelerate.")
    try:
        conditions = Conditions(this_machine(), find_aliases(aliases), compat, accelerate, overlap)
        return check_target(target, conditions)
    except OSError as error:
        raise HandrailError(f"Cannot read '{error.filename or target}': {error.strerror}.") from error

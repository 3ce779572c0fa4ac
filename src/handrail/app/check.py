"""Checks targets against this machine, without loading them."""

from dataclasses import replace
from pathlib import Path

from handrail.app.targets import ResolvedTarget, refuse_own_unused, refuse_unused
from handrail.check.findings import CheckReport, Finding, Kind, Severity
from handrail.check.machine import Conditions, Machine, this_machine
from handrail.check.targets import check_target
from handrail.core.errors import HandrailError
from handrail.settings.keys import KeySecrets
from handrail.settings.options import Settings, TargetSettings
from handrail.settings.toml_file import naming_origin
from handrail.targets.resolve import find_aliases, find_locally, locate_draft

__all__ = ["CheckReport", "Finding", "check", "check_keys"]


def check(settings: Settings) -> CheckReport:
    targets = [
        *settings.targets,
        *(TargetSettings(path, settings.model) for path in settings.triton.repositories),
    ]
    if not targets:
        raise HandrailError("The file names no model to check.")
    machine, reports, resolved = this_machine(), [], []
    for target in targets:
        reports.append(report := _check(target, machine))
        if report.found:
            resolved.append(ResolvedTarget(target, report.found))
            refuse_own_unused(resolved[-1])
    if len(resolved) == len(targets):  # or else a setting may be meant for one of the others
        refuse_unused(settings.requirements, resolved)
    return CheckReport.joined(reports)


def check_keys(settings: Settings, file: Path) -> CheckReport:
    """Only a warning, as the secrets may be kept from everyone but the server."""
    try:
        KeySecrets().read(settings.server.access)
    except HandrailError as error:
        remedy = "The server needs every key's secret. Ignore this if only the server is given them."
        return CheckReport((), (Finding(Kind.TARGET, Severity.WARNING, file, None, error.message, remedy),))
    return CheckReport((), ())


def _check(target: TargetSettings, machine: Machine) -> CheckReport:
    own, code, draft = target.settings, target.settings.code, target.settings.engine.draft_model
    machine = replace(machine, variables={**machine.variables, **own.environment})
    with naming_origin(target.origin):
        try:
            aliases = find_aliases(own.aliases)
            if draft is not None and find_locally(draft, aliases):  # one on the Hub would be downloaded
                locate_draft(draft, aliases)
            overlap, weights = code.overlap and code.accelerate, own.engine.weights
            conditions = Conditions(machine, aliases, code.compat, code.accelerate, overlap, weights)
            return check_target(target.text, conditions)
        except OSError as error:
            name = error.filename or target.text
            raise HandrailError(f"Cannot read '{name}': {error.strerror}.") from error

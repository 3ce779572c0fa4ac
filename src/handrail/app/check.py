"""Checks targets against this machine, without loading them."""

from contextlib import suppress
from dataclasses import replace

from handrail.app.targets import ResolvedTarget, identify, refuse_own_unused, refuse_unused
from handrail.check.findings import CheckReport, Finding
from handrail.check.machine import Conditions, Machine, this_machine
from handrail.check.targets import check_target
from handrail.core.errors import HandrailError
from handrail.core.specs import NO_DRAFTS
from handrail.settings.options import ModelGroup, Settings, TargetSettings
from handrail.settings.toml_file import naming_origin
from handrail.targets.resolve import find_aliases, find_locally, needs_base, split_name

__all__ = ["CheckReport", "Finding", "check"]


def check(settings: Settings) -> CheckReport:
    targets = [
        *settings.targets,
        *(TargetSettings(path, settings.model) for path in settings.triton.repositories),
    ]
    if not targets:
        raise HandrailError("The file names no model to check.")
    if not any(target.settings.code.accelerate for target in targets):
        refuse_unused((one for one in settings.requirements if one.group is ModelGroup.ACCELERATED), [])
    machine = this_machine()
    reports = [_check(target, machine, has_company=len(targets) > 1) for target in targets]
    has_weights = any(one.group is ModelGroup.ENGINE_USERS for one in settings.requirements)
    if has_weights or any(target.origin for target in targets):
        resolved = [one for one in map(_identify_if_local, targets, reports) if one]
        if len(resolved) == len(targets):
            refuse_unused(settings.requirements, resolved)
    return CheckReport(
        tuple(fact for report in reports for fact in report.facts),
        tuple(finding for report in reports for finding in report.findings),
        tuple(draft for report in reports for draft in report.drafts),
    )


def _check(target: TargetSettings, machine: Machine, *, has_company: bool) -> CheckReport:
    own, code = target.settings, target.settings.code
    machine = replace(machine, variables={**machine.variables, **own.environment})
    with naming_origin(target.origin):
        try:
            plain = Conditions(machine, find_aliases(own.aliases), weights=own.engine.weights)
            overlap = code.overlap and code.accelerate
            conditions = replace(plain, compat=code.compat, accelerate=code.accelerate, overlap=overlap)
            if has_company and conditions != plain:
                # A checkpoint refuses these settings, which may be meant for the file's other models.
                with suppress(HandrailError):
                    return check_target(target.text, conditions)
                conditions = plain
            return check_target(target.text, conditions)
        except OSError as error:
            name = error.filename or target.text
            raise HandrailError(f"Cannot read '{name}': {error.strerror}.") from error


def _identify_if_local(target: TargetSettings, report: CheckReport) -> ResolvedTarget | None:
    """Refuses the target's own unused settings. Identifying one on the Hub would download its weights."""
    path = find_locally(split_name(target.text)[1], target.settings.aliases)
    if not path or needs_base(path):
        return None
    try:
        resolved = identify(_without_hub_draft(target))
    except HandrailError:
        if report.will_fail:  # it has the cause, with a remedy
            return None
        raise
    refuse_own_unused(resolved)
    return resolved


def _without_hub_draft(target: TargetSettings) -> TargetSettings:
    """A draft has no bearing on what the target is, and locating one on the Hub would download it."""
    own, draft = target.settings, target.settings.engine.draft_model
    if draft is None or find_locally(draft, own.aliases):
        return target
    return replace(target, settings=replace(own, engine=replace(own.engine, draft=NO_DRAFTS)))

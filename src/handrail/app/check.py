"""Checks a target against this machine, without loading it."""

from handrail.core.errors import HandrailError
from handrail.hosting.check.findings import Finding, Report
from handrail.hosting.check.machine import Conditions, this_machine
from handrail.hosting.check.targets import check_target
from handrail.hosting.targets import find_path

__all__ = ["Finding", "Report", "check"]


def check(target: str, aliases: dict[str, str], *, compat: bool) -> Report:
    folders = {}
    for hub_id, folder in aliases.items():
        if not ((path := find_path(folder)) and path.is_dir()):
            raise HandrailError(f"The alias of '{hub_id}' must be a folder, and '{folder}' is not one.")
        folders[hub_id] = str(path)
    try:
        return check_target(target, Conditions(this_machine(), folders, compat))
    except OSError as error:
        raise HandrailError(f"Cannot read '{error.filename or target}': {error.strerror}.") from error

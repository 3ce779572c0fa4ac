"""What loading would find wrong with a config, placed on the line that it speaks of."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from handrail.check.findings import Finding, Kind, Severity
from handrail.check.triton.api import suggest
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.repository import Repository
from handrail.schemas.model_config import CONFIG_FILE
from handrail.targets.plan import ModelPlan
from handrail.targets.triton_models import ModelSource
from handrail.triton.completion import may_be_incomplete
from handrail.triton.ensemble.steps import check_ensemble, member_names
from handrail.triton.execution_env import PARAMETER, execution_env_path
from handrail.triton.planning import config_of
from handrail.triton.scheduling import scheduler_for
from handrail.triton.scheduling.clock import LoopClock
from handrail.triton.warmup import read_warm_ups

_PLACE = re.compile(rf"{re.escape(CONFIG_FILE)}, line (\d+)(?:, column \d+)?: ")
_COMMENT = re.compile(r"""^((?:[^#"']|"[^"]*"|'[^']*')*)#.*""")


def config_fault(source: ModelSource, cause: str, remedy: str = "", kind: Kind = Kind.TARGET) -> Finding:
    """`cause` is a load error's text."""
    cause = cause.removeprefix(f"The Triton model '{source.path}' cannot be served: ").rstrip(".")
    file = source.folder / CONFIG_FILE
    line: int | None
    if place := _PLACE.match(cause):
        cause, line = cause[place.end() :], int(place[1])
    elif file.is_file():
        line = line_about(file, cause)
    else:
        file, line = source.path, None
    return Finding(kind, Severity.ERROR, file, line, f"'{source.name}' cannot be served: {cause}.", remedy)


def line_about(file: Path, cause: str) -> int | None:
    """The first line with the most telling thing that a message names: a value, a string, then a field."""
    try:
        lines = [_COMMENT.sub(r"\1", line) for line in file.read_text(errors="replace").splitlines()]
    except OSError:
        return None
    quoted = [rf"""["']{re.escape(text)}["']""" for _, text in re.findall(r"""(?<!\w)(["'])(.+?)\1""", cause)]
    constants = [
        rf"\b{word}\b" for word in re.findall(r"\b[A-Z]+_[A-Z_]+\b", cause) if "such as" not in cause
    ]
    words = sorted(re.findall(r"[a-z_]+", cause), key=lambda word: ("_" in word, len(word)), reverse=True)
    for pattern in (*constants, *quoted, *(rf"\b{word}\s*[:{{\[<]" for word in words)):
        if number := next((number for number, line in enumerate(lines, 1) if re.search(pattern, line)), None):
            return number
    return None


def check_options(plan: ModelPlan, *, has_all_files: bool) -> None:
    """Raises what loading would, once it came to the environment, the scheduler and the warm-up."""
    assert plan.code_folder
    assert plan.info.signature
    if (path := execution_env_path(plan)) and not path.exists():
        raise HandrailError(f"{PARAMETER} names '{path}', which does not exist")
    if not may_be_incomplete(plan):
        config = config_of(plan.info)
        scheduler_for(config, LoopClock(lambda: None))
        if has_all_files:
            read_warm_ups(config, plan.info.signature, plan.code_folder)


def find_ensemble_faults(
    source: ModelSource, plan: ModelPlan, planned: dict[str, list[ModelPlan]]
) -> Iterator[Finding]:
    """`planned` has every model's name, with no plans for one that cannot be served."""
    config = config_of(plan.info)
    members = [name for name in member_names(config) if name]
    for name in members:
        if name not in planned:
            remedy = suggest(name, planned) or "Add it to the repository, or serve it as another TARGET."
            yield config_fault(
                source,
                f"a step names '{name}', which is not among the models checked",
                remedy,
                Kind.MISSING_MODEL,
            )
        elif not planned[name]:
            yield config_fault(
                source, f"a step names '{name}', which cannot be served", "Mend that model first."
            )
    # A hook's tensors are known only once it has run.
    if all(planned.get(name) and not any(map(may_be_incomplete, planned[name])) for name in members):
        try:
            check_ensemble(
                config,
                cast(Repository, _PlannedRepository([one for plans in planned.values() for one in plans])),
            )
        except HandrailError as error:
            yield config_fault(source, error.message)


@dataclass(frozen=True, slots=True)
class _PlannedRepository:
    """As much of a Repository as an ensemble's checks ask of one."""

    plans: Sequence[ModelPlan]

    def find(self, name: str, version: int | None = None) -> SimpleNamespace:
        found = [
            one.info for one in self.plans if one.info.name == name and version in (None, one.info.version)
        ]
        if not found:
            raise HandrailError(f"There is no model '{name}'.", ErrorCode.NOT_FOUND)
        return SimpleNamespace(info=found[-1])

"""Checks a TARGET of any kind. A Hub repository gives up its code and settings only, never its weights."""

import tempfile
from dataclasses import replace
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import EngineOptions, EngineSpec, HandlerSpec, PipelineSpec, TritonSpec
from handrail.hosting.check.checkpoints import check_checkpoint
from handrail.hosting.check.code import TRITON_CLASS, Code, check_code
from handrail.hosting.check.findings import Finding, Kind, Report, Severity
from handrail.hosting.check.machine import Conditions
from handrail.hosting.hub import cached_folder
from handrail.hosting.plan import ModelPlan
from handrail.hosting.targets import base_of, find_locally, needs_base, plan_target, split_name

_SMALL_FILES = (
    *("*.py", "*.pbtxt", "*requirements*.txt", "*constraints*.txt", "README.md"),
    *("config.json", "adapter_config.json", "modules.json", "model_index.json", "config_sentence_*.json"),
)


def check_target(target: str, conditions: Conditions) -> Report:
    """Raises only if the target cannot be found, or if a flag does not apply to it."""
    name, location = split_name(target)
    with tempfile.TemporaryDirectory() as scratch:
        copies = _Copies(Path(scratch), conditions)
        path = copies.locate(location)
        try:
            aliases = copies.locate_base(path)
            planned = f"{name}={path}" if name else str(path)
            plans = plan_target(planned, EngineOptions(), aliases, conditions.machine.variables)
        except HandrailError as error:
            reports = [_unservable(path, error, conditions)]
        else:
            reports = [_check_plan(plan, copies.hub_ids, conditions) for plan in plans]
        findings = dict.fromkeys(copies.rename(one) for report in reports for one in report.findings)
    return Report(tuple(fact for report in reports for fact in report.facts), tuple(findings))


def _check_plan(plan: ModelPlan, hub_ids: dict[Path, str], conditions: Conditions) -> Report:
    spec, folder = plan.spec, plan.code_folder
    if isinstance(spec, EngineSpec | PipelineSpec):
        if conditions.compat:
            raise HandrailError("--compat applies to handlers and Triton models, and there is none here.")
        return check_checkpoint(plan.info.name, spec, hub_ids.get(Path(spec.folder)), conditions.machine)
    assert folder
    assert isinstance(spec, HandlerSpec | TritonSpec)
    is_handler = isinstance(spec, HandlerSpec)
    code = Code(Path(spec.file), getattr(spec, "class_name", TRITON_CLASS), folder, hub_ids.get(folder))
    way = "a handler" if is_handler else f"version {plan.info.version} of a Triton model"
    return Report((f"{plan.info.name} will be served as {way}.",), tuple(check_code(code, conditions)))


def _unservable(path: Path, error: HandrailError, conditions: Conditions) -> Report:
    """A Triton model's code is still worth reading when its configuration is at fault."""
    findings = [Finding(Kind.TARGET, Severity.ERROR, path, None, error.message, "")]
    if path.is_file():
        is_triton = path.suffix == ".py" and TRITON_CLASS.encode() in path.read_bytes()
        codes = [Code(path, TRITON_CLASS, path.parent)] if is_triton else []
    else:
        files = sorted([*path.glob("[0-9]*/model.py"), *path.glob("*/[0-9]*/model.py")])
        codes = [Code(file, TRITON_CLASS, file.parents[1]) for file in files]
    return Report((), (*findings, *(one for code in codes for one in check_code(code, conditions))))


class _Copies:
    """Kept out of the Hub's cache, where a repository without its weights would pass for a whole one."""

    def __init__(self, scratch: Path, conditions: Conditions) -> None:
        self.hub_ids: dict[Path, str] = {}
        self._scratch = scratch
        self._aliases = dict(conditions.aliases)

    def locate(self, location: str) -> Path:
        if path := find_locally(location, self._aliases):
            return path
        folder = self._fetch(location)
        self.hub_ids[folder] = location
        return folder

    def locate_base(self, path: Path) -> dict[str, str]:
        """The aliases, and one for an adapter's base model, which planning would otherwise download."""
        has_code = (path / "handler.py").is_file() or (path / "pipeline.py").is_file()
        if needs_base(path) and not has_code and (base := base_of(path)):
            return {**self._aliases, base: str(self.locate(base))}
        return self._aliases

    def rename(self, finding: Finding) -> Finding:
        """A copy's files are shown under the repository's id."""
        for folder, hub_id in self.hub_ids.items():
            if finding.file.is_relative_to(folder):
                file = hub_id / finding.file.relative_to(folder)
                return replace(finding, file=file, problem=finding.problem.replace(str(folder), hub_id))
        return finding

    def _fetch(self, hub_id: str) -> Path:
        from huggingface_hub import HfApi, snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        try:
            files = HfApi().list_repo_files(hub_id)
            folder = self._scratch / str(len(self.hub_ids)) / Path(hub_id).name
            with disable_progress_bars():
                snapshot_download(
                    hub_id, cache_dir=self._scratch, local_dir=folder, allow_patterns=list(_SMALL_FILES)
                )
        except Exception as error:  # which types mean "no network" depends on the Hub client's HTTP library
            if cached := cached_folder(hub_id):
                return cached
            cause = str(error).partition("\n")[0] or type(error).__name__
            message = f"'{hub_id}' is not a file or a folder, and the Hub does not give it: {cause}"
            raise HandrailError(message, ErrorCode.NOT_FOUND) from error
        # The rest stand as empty files, so that what is looked for by name is found.
        for file in (folder / name for name in files if ".." not in name and not name.startswith("/")):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        return folder

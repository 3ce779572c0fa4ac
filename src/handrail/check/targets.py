"""Checks a TARGET of any kind. A Hub repository gives up its code and settings only, never its weights."""

import tempfile
from dataclasses import replace
from pathlib import Path

from handrail.check.acceleration import check_served_code
from handrail.check.checkpoints import check_checkpoint
from handrail.check.findings import CheckReport, Finding, Kind, Severity
from handrail.check.machine import Conditions
from handrail.check.triton.models import check_models
from handrail.core.errors import HandrailError
from handrail.core.specs import EngineOptions, EngineSpec, PipelineSpec
from handrail.schemas.model_config import MODEL_FILE
from handrail.targets.hub.cache import find_snapshot
from handrail.targets.hub.download import look_up
from handrail.targets.resolve import (
    base_of,
    base_revision,
    find_locally,
    identify_target,
    needs_base,
    split_name,
)
from handrail.targets.triton_models import Location

_SMALL_FILES = (
    *("*.py", "*.pbtxt", "*requirements*.txt", "*constraints*.txt", "README.md"),
    *("*config.json", "modules.json", "model_index.json", "config_sentence_*.json"),
)


def check_target(target: str, conditions: Conditions) -> CheckReport:
    """Raises only if the target cannot be found."""
    name, location = split_name(target)
    with tempfile.TemporaryDirectory() as scratch:
        copies = _RepositoryCopies(Path(scratch), conditions)
        path = copies.locate(location)
        if path in copies.hub_ids:  # a cached copy's folder is named after its commit
            name = name or Path(location).name
        report = _check_path(name, path, copies, conditions)
        findings = tuple(map(copies.rename, report.findings))
        drafts = tuple(replace(one, file=copies.shown(one.file)) for one in report.drafts)
        return replace(report, findings=findings, drafts=drafts)


def _check_path(
    name: str | None, path: Path, copies: "_RepositoryCopies", conditions: Conditions
) -> CheckReport:
    target, options = f"{name}={path}" if name else str(path), EngineOptions(conditions.weights)
    try:
        found = identify_target(target, options, copies.locate_base(path), conditions.machine.variables)
    except HandrailError as error:
        refusal = Finding(Kind.TARGET, Severity.ERROR, path, None, error.message, "")
        # A folder with only a model.py lacks just the config, which can be drafted.
        file = path / MODEL_FILE
        sources = Location(file, name or path.name).scan() if file.is_file() else []
        report = check_models(sources, conditions, copies.hub_ids.get(path))
        return CheckReport((), (refusal, *report.findings), report.drafts)
    if isinstance(found, Location):
        report = check_models(found.scan(), conditions, copies.hub_ids.get(path))
    elif isinstance(spec := found.spec, EngineSpec | PipelineSpec):
        hub_id = copies.hub_ids.get(Path(spec.folder))
        report = check_checkpoint(found.info.name, spec, hub_id, conditions.machine)
    else:
        findings = check_served_code(spec, copies.hub_ids.get(Path(spec.model_folder)), conditions)
        report = CheckReport((f"{found.info.name} will be served as a handler.",), tuple(findings))
    return replace(report, found=found)


class _RepositoryCopies:
    """Kept out of the Hub's cache, where a repository without its weights would pass for a whole one."""

    def __init__(self, scratch: Path, conditions: Conditions) -> None:
        self.hub_ids: dict[Path, str] = {}
        self._scratch = scratch
        self._aliases = dict(conditions.aliases)

    def locate(self, location: str, revision: str | None = None) -> Path:
        if path := find_locally(location, self._aliases):
            return path
        folder = self._fetch(location, revision)
        self.hub_ids[folder] = location
        return folder

    def locate_base(self, path: Path) -> dict[str, str]:
        """The aliases, and one for an adapter's base model, which planning would otherwise download."""
        has_code = (path / "handler.py").is_file() or (path / "pipeline.py").is_file()
        if needs_base(path) and not has_code and (base := base_of(path)):
            return {**self._aliases, base: str(self.locate(base, base_revision(path)))}
        return self._aliases

    def rename(self, finding: Finding) -> Finding:
        problem = finding.problem
        for folder, hub_id in self.hub_ids.items():
            problem = problem.replace(str(folder), hub_id)
        return replace(finding, file=self.shown(finding.file), problem=problem)

    def shown(self, file: Path) -> Path:
        """A copy's files are shown under the repository's id."""
        copies = (folder for folder in self.hub_ids if file.is_relative_to(folder))
        return next((self.hub_ids[folder] / file.relative_to(folder) for folder in copies), file)

    def _fetch(self, hub_id: str, revision: str | None) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        from handrail.targets.hub.errors import explain_lookup

        cached = find_snapshot(hub_id, revision)
        try:
            files = look_up(hub_id, revision, None, cached).files
            folder = self._scratch / str(len(self.hub_ids)) / Path(hub_id).name
            with disable_progress_bars():
                snapshot_download(
                    hub_id,
                    revision=revision,
                    cache_dir=self._scratch,
                    local_dir=folder,
                    allow_patterns=list(_SMALL_FILES),
                )
        except Exception as error:  # which types mean "no network" depends on the Hub client's HTTP library
            if cached and not cached.missing:
                return cached.folder
            raise explain_lookup(hub_id, revision, None, error, cached) from error
        # The rest stand as empty files, so that what is looked for by name is found.
        for file in (folder / name for name in files if ".." not in name and not name.startswith("/")):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        return folder

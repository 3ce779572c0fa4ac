"""Checks each Triton model under a path, so that one's faults hide none of another's."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

from handrail.check.acceleration import check_served_code
from handrail.check.analysis import CodeAnalysis, ModelCode
from handrail.check.code import Rule
from handrail.check.findings import CheckReport, ConfigDraft, Finding, Kind, Severity
from handrail.check.machine import Conditions
from handrail.check.triton import api, configs, exported, rules
from handrail.check.triton.config_inference import infer_config
from handrail.core.errors import HandrailError
from handrail.core.specs import PYTHON_BACKEND, TritonSpec, exported_file
from handrail.schemas.model_config import CONFIG_FILE, MODEL_FILE, Config, read_config
from handrail.targets.plan import ModelPlan
from handrail.targets.triton_models import ModelSource, versions_in
from handrail.triton.config_draft import draft_config
from handrail.triton.devices import Devices
from handrail.triton.execution_env import PARAMETER
from handrail.triton.planning import SERVE_THE_REST, plan_model

_CONFIG_RULES = (
    rules.find_undeclared_inputs,
    rules.find_undeclared_outputs,
    rules.find_ignored_requests,
    rules.find_decoupled_returns,
)
_KINDS = {
    "ensemble": "an ensemble",
    "onnxruntime_onnx": "an ONNX model",
    "pytorch_libtorch": "a TorchScript model",
}
_ABOUT_PACKAGES = (Kind.IMPORT, Kind.UNDECLARED_NEED, Kind.OUTDATED_CALL)


@dataclass(frozen=True)
class _NoGpus(Devices):
    @cached_property
    def gpu_count(self) -> int:
        return 0


def check_models(sources: list[ModelSource], conditions: Conditions, hub_id: str | None) -> CheckReport:
    machine = conditions.machine
    devices = (Devices if machine.has_cuda else _NoGpus)(machine.variables, falls_back=conditions.compat)
    planned: dict[str, list[ModelPlan]] = {source.name: [] for source in sources}
    faults: dict[str, list[Finding]] = {source.name: [] for source in sources}
    notes: list[Finding] = []
    for source in sources:
        try:
            plans = plan_model(source, devices.place)
            if exported_file(plans[0].spec):
                plans = [
                    exported.read_export(one, devices.place, has_all_files=hub_id is None) for one in plans
                ]
                notes += exported.find_unused_options(plans[0], source.folder / CONFIG_FILE)
            if not plans[0].info.is_ensemble:
                configs.check_options(plans[0], has_all_files=hub_id is None)
            planned[source.name] = plans
        except HandrailError as error:
            faults[source.name] = [configs.config_fault(source, error.message)]
    for source in sources:
        if (plans := planned[source.name]) and plans[0].info.is_ensemble:
            faults[source.name] = list(configs.find_ensemble_faults(source, plans[0], planned))
    served = [plan for name, plans in planned.items() for plan in plans if not faults[name]]
    reports = [CheckReport(tuple(map(_describe, served)), tuple(notes))]
    for source in sources:
        advised = (
            replace(one, remedy=f"{one.remedy} {SERVE_THE_REST}".strip()) for one in faults[source.name]
        )
        reports.append(CheckReport((), tuple(advised if served else faults[source.name])))
        reports.append(_check_code(source, planned, conditions, hub_id))
    return CheckReport.joined(reports)


def _describe(plan: ModelPlan) -> str:
    kind = _KINDS.get(plan.info.platform, "a Triton model")
    return f"{plan.info.name} will be served as version {plan.info.version} of {kind}."


def _check_code(
    source: ModelSource, planned: dict[str, list[ModelPlan]], conditions: Conditions, hub_id: str | None
) -> CheckReport:
    """The code is worth reading even if its config is at fault."""
    config = None
    with suppress(HandrailError):
        config = read_config(source.folder / CONFIG_FILE, source.name)
    findings: list[Finding] = []
    drafts: list[ConfigDraft] = []
    for spec in _specs(source, planned[source.name], config):
        code = ModelCode.of(spec, hub_id)
        has_hook = _has_hook(code)
        found = check_served_code(spec, hub_id, conditions, _rules(None if has_hook else config, planned))
        has_own_packages = config and PARAMETER in config["parameters"]
        findings += [one for one in found if not (has_own_packages and one.kind in _ABOUT_PACKAGES)]
        if not (has_hook or (source.folder / CONFIG_FILE).exists()):
            drafts = list(_draft(code, conditions))  # the latest version's
    if drafts and planned[source.name]:
        problem = f"With no {CONFIG_FILE}, '{source.name}' loads with no inputs and no outputs."
        findings.insert(
            0, Finding(Kind.TARGET, Severity.WARNING, source.path, None, problem, "Start from the draft.")
        )
    return CheckReport((), tuple(findings), tuple(drafts))


def _specs(source: ModelSource, plans: list[ModelPlan], config: Config | None) -> list[TritonSpec]:
    if plans:
        return [
            plan.spec
            for plan in plans
            if isinstance(plan.spec, TritonSpec) and plan.spec.backend == PYTHON_BACKEND
        ]
    name = config["default_model_filename"] if config else MODEL_FILE
    if config and not (config["backend"] == PYTHON_BACKEND and name.endswith(".py")):
        return []
    folders = [source.folder / str(version) for version in versions_in(source.folder)] or [source.folder]
    files = [source.file] if source.file else [folder / name for folder in folders]
    files = [file for file in files if file.suffix != ".onnx"]
    return [TritonSpec(str(file), str(source.folder), source.name, 1, "") for file in files if file.is_file()]


def _rules(config: Config | None, models: Collection[str]) -> list[Rule]:
    against_config: list[Rule] = [partial(rule, config) for rule in _CONFIG_RULES] if config else []
    return [api.find_api_faults, partial(rules.find_unknown_callees, models), *against_config]


def _has_hook(code: ModelCode) -> bool:
    return any(b"def auto_complete_config" in file.read_bytes() for file in code.sources.trees)


def _draft(code: ModelCode, conditions: Conditions) -> Iterator[ConfigDraft]:
    with suppress(RecursionError):  # the check of the code has reported it
        if code.file in code.sources.trees and (analysis := CodeAnalysis(code, conditions)).entry:
            yield ConfigDraft(code.folder / CONFIG_FILE, draft_config(infer_config(analysis)))

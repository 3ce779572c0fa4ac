"""Divides the models among deployments, and refuses what cannot work on a cluster. Ray is not needed yet."""

import os
from collections import Counter
from dataclasses import replace

from handrail.app.planning import plan_targets
from handrail.app.replicas import ReplicaBuilder
from handrail.app.targets import ResolvedTarget
from handrail.app.triton_targets import TritonTargets
from handrail.app.workers import count_copies
from handrail.cluster.units import DeclaredModel, Layout, Unit, deployment_name
from handrail.core.errors import HandrailError
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.specs import EngineSpec, HandlerSpec
from handrail.schemas.model_config import Config
from handrail.settings.options import ControlMode, ModelSettings, Scaling, Settings
from handrail.settings.toml_file import naming_origin
from handrail.targets.plan import ModelPlan
from handrail.triton.planning import config_of

# The requests that are taken to keep a replica busy if they share the engine's batch.
_BATCHED_REQUESTS = 8
# These say what a model is, so its workers must have the command's and not only their node's.
_MODEL_VARIABLES = ("HF_TASK", "HF_DEFAULT_PIPELINE_NAME", "HF_TRUST_REMOTE_CODE")


def plan_layout(settings: Settings) -> Layout:
    """Find and download the models."""
    _refuse_changes(settings)
    resolved = [_with_variables(one) for one in plan_targets(settings)]
    fixed = [(one, one.found) for one in resolved if isinstance(one.found, ModelPlan)]
    sharers: Counter[str] = Counter()
    for one, plan in fixed:
        sharers[_handler_file(plan)] += _scaling(one).most
    units: list[Unit] = []
    for one, plan in fixed:
        builder = ReplicaBuilder((one,), settings.triton, _scaling(one), sharers[_handler_file(plan)])
        with naming_origin(one.target.origin):
            units.append(_fixed_unit(plan, one.target.settings, builder, units))
    if located := [one for one in resolved if not isinstance(one.found, ModelPlan)]:
        units.append(_triton_unit(located, settings, units))
    names = [name for one in resolved for name in one.names()]
    names += [declared.info.name for unit in units for declared in unit.models]
    return Layout(tuple(units), tuple(dict.fromkeys(names)), settings.triton.control.has_strict_readiness)


def _refuse_changes(settings: Settings) -> None:
    control = settings.triton.control
    changes_adapters = any(one.allows_adapter_changes for one in _all_settings(settings))
    residencies = [one.residency for one in _all_settings(settings)]
    scales_to_zero = "--replicas 0:N lets an unused model go"
    for is_asked, flag, reason in (
        (settings.model.code.reload, "--reload", "other nodes run copies of the code"),
        (
            settings.server.allows_model_changes,
            "--allow-model-changes",
            "deployments are laid out at the start",
        ),
        (changes_adapters, "--allow-lora-changes", "a change would reach only one replica"),
        (
            control.mode is not ControlMode.NONE,
            f"--model-control-mode={control.mode.value}",
            "a load would reach only one replica",
        ),
        (not control.exits_on_error, "--exit-on-error=false", "replicas could serve different models"),
        (settings.triton.log.file, "--log-file", "Ray keeps the log of each replica"),
        (any(one.is_lazy for one in residencies), "--lazy", scales_to_zero),
        (any(one.idle_unload_s for one in residencies), "--idle-unload", scales_to_zero),
        (settings.memory_budget_bytes, "--memory-budget", "Ray places replicas by --cpus and --gpus"),
    ):
        if is_asked:
            raise HandrailError(f"{flag} cannot be used on a Ray cluster: {reason}.")


def _all_settings(settings: Settings) -> list[ModelSettings]:
    return [settings.model, *(target.settings for target in settings.targets)]


def _with_variables(resolved: ResolvedTarget) -> ResolvedTarget:
    own = resolved.target.settings
    variables = {name: os.environ[name] for name in _MODEL_VARIABLES if name in os.environ} | own.environment
    return replace(resolved, target=replace(resolved.target, settings=replace(own, environment=variables)))


def _scaling(resolved: ResolvedTarget) -> Scaling:
    return resolved.target.settings.scaling


def _handler_file(plan: ModelPlan) -> str:
    return os.path.realpath(plan.spec.file) if isinstance(plan.spec, HandlerSpec) else ""


def _fixed_unit(plan: ModelPlan, own: ModelSettings, builder: ReplicaBuilder, earlier: list[Unit]) -> Unit:
    if plan.code_folder is None and own.engine.device.startswith("cuda") and not builder.scaling.gpus:
        raise HandrailError(f"--device {own.engine.device} needs --gpus on a Ray cluster.")
    engine = plan.spec if isinstance(plan.spec, EngineSpec) else None
    copies = count_copies(plan, own)
    is_batched = engine is not None or (own.code.overlap and plan.code_folder is not None)
    return Unit(
        deployment_name(plan.info.name, [unit.name for unit in earlier]),
        (DeclaredModel(plan.info, own.queue, engine),),
        builder.scaling,
        copies,
        copies * (_BATCHED_REQUESTS if is_batched else 1),
        builder,
        adapters=engine.adapters if engine else {},
    )


def _triton_unit(resolved: list[ResolvedTarget], settings: Settings, earlier: list[Unit]) -> Unit:
    scaling, located = _scaling(resolved[0]), TritonTargets(resolved)
    if any(_scaling(one) != scaling for one in resolved):
        raise HandrailError("Triton models are one deployment, so their replicas, cpus and gpus must agree.")
    other_names = [declared.info.name for unit in earlier for declared in unit.models]
    # No instance is placed here: the GPUs that count are those of the replicas' nodes.
    planner = replace(located.planner(other_names, tracks_files=False), place=dict)
    sources = planner.scan()
    jobs = planner.plan(sources, sources, {})
    if faults := [job.fault for job in jobs if job.fault]:
        raise HandrailError("\n".join(faults))
    if not jobs:
        raise HandrailError("The repository holds no model, and none can be loaded later on a Ray cluster.")
    configs = {job.name: config_of(job.plans[0].info) for job in jobs}
    stateful = [name for name, config in configs.items() if "sequence_batching" in config]
    if stateful and scaling.least != scaling.most:
        cause = f"'{stateful[0]}' has sequence_batching, and scaling down would lose its sequences"
        raise HandrailError(f"--replicas needs one number here: {cause}.")
    return Unit(
        deployment_name("triton", [unit.name for unit in earlier]),
        tuple(
            DeclaredModel(ModelInfo(name, ModelKind.TRITON), located.settings_of(name).queue)
            for name in sources
        ),
        scaling,
        copies=1,
        concurrency=max(map(_rows_at_once, configs.values())),
        build=ReplicaBuilder(tuple(resolved), settings.triton, scaling, sharers=1),
        has_sequences=bool(stateful),
    )


def _rows_at_once(config: Config) -> int:
    instances = sum(group["count"] for group in config.get("instance_group", ()))
    is_batched = "dynamic_batching" in config or "sequence_batching" in config
    return int(max(instances, 1) * max(config["max_batch_size"] if is_batched else 1, 1))

"""What each target turns out to be, and whether the settings given for it suit that."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache

from handrail.app.extras import lacks_engine, refuse_if_engine_needed
from handrail.core.errors import HandrailError
from handrail.core.model import ModelKind
from handrail.core.specs import EngineSpec, PipelineSpec, Weights
from handrail.settings.options import (
    LOCAL,
    ModelGroup,
    ModelRequirement,
    ModelSettings,
    Settings,
    TargetSettings,
)
from handrail.settings.toml_file import naming_origin
from handrail.targets.container_variables import target_from_variables
from handrail.targets.environments import find_python
from handrail.targets.plan import ModelPlan
from handrail.targets.resolve import (
    find_aliases,
    identify_target,
    locate_draft,
    locate_repository,
    split_name,
)
from handrail.targets.triton_models import Location

_NAMING_VARIABLES = frozenset({"HF_MODEL_DIR", "HF_MODEL_ID"})
_DESCRIPTIONS = {
    ModelGroup.CHECKPOINTS: "checkpoints",
    ModelGroup.WEIGHT_HOLDERS: "checkpoints and accelerated code",
    ModelGroup.GENERATORS: "checkpoints that generate",
    ModelGroup.ENGINE_USERS: "checkpoints that generate",
    ModelGroup.HANDLERS: "handlers and pipelines",
    ModelGroup.NOT_TRITON: "checkpoints and handlers",
    ModelGroup.TRITON: "Triton models",
    ModelGroup.CODE: "handlers and Triton models",
}


@dataclass(frozen=True, slots=True)
class ResolvedTarget:
    target: TargetSettings
    found: ModelPlan | Location

    @property
    def adapters(self) -> dict[str, str]:
        """Their folders by name, with those that the server's `--lora` gave it."""
        spec = self.found.spec if isinstance(self.found, ModelPlan) else None
        return spec.adapters if isinstance(spec, EngineSpec) else {}

    def has_same_workers(self, other: "ResolvedTarget") -> bool:
        """By what the user wrote, as a Hub id may have come to mean a newer revision."""
        return (self.target.text, self.target.settings) == (other.target.text, other.target.settings)

    def names(self) -> list[str]:
        """Of its models. A repository is scanned for them."""
        found = self.found
        return [found.info.name] if isinstance(found, ModelPlan) else [one.name for one in found.scan()]

    def belongs_to(self, group: ModelGroup) -> bool:
        plan = self.found if isinstance(self.found, ModelPlan) else None
        kind = plan.info.kind if plan else ModelKind.TRITON
        is_code = plan is None or plan.code_folder is not None
        is_accelerated = is_code and self.target.settings.code.accelerate
        return {
            ModelGroup.CHECKPOINTS: not is_code,
            ModelGroup.WEIGHT_HOLDERS: not is_code or is_accelerated,
            ModelGroup.GENERATORS: kind is ModelKind.ENGINE,
            ModelGroup.ENGINE_USERS: kind is ModelKind.ENGINE or is_accelerated,
            ModelGroup.HANDLERS: kind is ModelKind.HANDLER,
            ModelGroup.NOT_TRITON: kind is not ModelKind.TRITON,
            ModelGroup.TRITON: kind is ModelKind.TRITON,
            ModelGroup.CODE: is_code,
            ModelGroup.ACCELERATED: is_accelerated,
        }[group]


def resolve_targets(settings: Settings) -> list[ResolvedTarget]:
    """Hub repositories are downloaded. In the targets' settings, aliases, drafts and Pythons are located."""
    shared = settings.model
    repositories = dict.fromkeys(map(locate_repository, settings.triton.repositories))
    targets = settings.targets
    runs_here = settings.ray in (None, LOCAL)  # other nodes have packages of their own
    may_start_empty = settings.server.allows_model_changes and _NAMING_VARIABLES.isdisjoint(
        {**os.environ, **shared.environment}
    )
    if not (targets or repositories or may_start_empty):
        targets = (TargetSettings(_named_by_variables(shared, runs_here=runs_here), shared),)
    for target in (*targets, *(TargetSettings(str(one.path), shared) for one in repositories)):
        if runs_here and lacks_engine(target.settings):
            _vet_for_base_install(target)
    resolved = []
    for target in targets:
        resolved.append(_identify(target))
        refuse_own_unused(resolved[-1])  # before the next download
    resolved += [
        ResolvedTarget(_with_folders(TargetSettings(str(one.path), shared)), one) for one in repositories
    ]
    refuse_unused(settings.requirements, resolved)
    find_each_once = cache(find_python)
    return [_with_python(limit_shared_weights(one, resolved), find_each_once) for one in resolved]


def limit_shared_weights(one: ResolvedTarget, neighbours: Iterable[ResolvedTarget]) -> ResolvedTarget:
    """A server's quantised format is chosen for its large models, and would move an embedder's vectors."""
    plan = one.found
    if not (isinstance(plan, ModelPlan) and isinstance(spec := plan.spec, PipelineSpec)):
        return one
    is_own = any(given.group is ModelGroup.WEIGHT_HOLDERS for given in one.target.requirements)
    is_for_others = any(other.belongs_to(ModelGroup.ENGINE_USERS) for other in neighbours)
    if is_own or not is_for_others or spec.options.weights is Weights.EXACT:
        return one
    spec = replace(spec, options=replace(spec.options, weights=Weights.AUTO))
    return replace(one, found=replace(plan, spec=spec))


def _identify(target: TargetSettings) -> ResolvedTarget:
    with naming_origin(target.origin):
        target = _with_folders(target)
        own = target.settings
        variables = {**os.environ, **own.environment}
        return ResolvedTarget(target, identify_target(target.text, own.engine, own.aliases, variables))


def refuse_own_unused(resolved: ResolvedTarget) -> None:
    with naming_origin(resolved.target.origin):
        refuse_unused(resolved.target.requirements, [resolved], "this model is not one")


def refuse_unused(
    requirements: Iterable[ModelRequirement], resolved: list[ResolvedTarget], lack: str = "there is none here"
) -> None:
    for requirement in requirements:
        if any(one.belongs_to(requirement.group) for one in resolved):
            continue
        if requirement.group is ModelGroup.ACCELERATED:
            raise HandrailError(f"{requirement.label} needs --accelerate.")
        raise HandrailError(f"{requirement.label} applies to {_DESCRIPTIONS[requirement.group]}, and {lack}.")


def _named_by_variables(shared: ModelSettings, *, runs_here: bool) -> str:
    variables, aliases = {**os.environ, **shared.environment}, find_aliases(shared.aliases)
    hub_id = variables.get("HF_MODEL_ID")
    # Given an alias for the id, this downloads nothing, and returns the id only if no folder goes before it.
    if (
        hub_id
        and runs_here
        and lacks_engine(shared)
        and target_from_variables(variables, {hub_id: ""}) == hub_id
    ):
        _vet_for_base_install(TargetSettings(hub_id, shared))
    return target_from_variables(variables, aliases)


def _vet_for_base_install(target: TargetSettings) -> None:
    with naming_origin(target.origin):
        own = replace(target.settings, aliases=find_aliases(target.settings.aliases))
        refuse_if_engine_needed(split_name(target.text)[1], own, {**os.environ, **own.environment})


def _with_folders(target: TargetSettings) -> TargetSettings:
    aliases, engine = find_aliases(target.settings.aliases), target.settings.engine
    if engine.draft_model is not None:
        engine = replace(engine, draft=str(locate_draft(engine.draft_model, aliases)))
    return replace(target, settings=replace(target.settings, aliases=aliases, engine=engine))


def _with_python(resolved: ResolvedTarget, find: Callable[[str], str]) -> ResolvedTarget:
    target, code = resolved.target, resolved.target.settings.code
    if code.python is None or not resolved.belongs_to(ModelGroup.CODE):
        return resolved
    with naming_origin(target.origin):
        settings = replace(target.settings, code=replace(code, python=find(code.python)))
    return replace(resolved, target=replace(target, settings=settings))

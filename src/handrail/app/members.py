"""What each target turns out to be, and whether the settings given for it suit that."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

from handrail.app.extras import lacks_engine, refuse_if_engine_needed
from handrail.core.errors import HandrailError
from handrail.core.model import ModelKind
from handrail.settings.options import LOCAL, Demand, ModelSettings, Settings, Subject, Target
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
from handrail.targets.variables import target_from_variables

_DESCRIPTIONS = {
    Subject.CHECKPOINTS: "checkpoints",
    Subject.GENERATORS: "checkpoints that generate",
    Subject.ENGINE_USERS: "checkpoints that generate",
    Subject.HANDLERS: "handlers and pipelines",
    Subject.NOT_TRITON: "checkpoints and handlers",
    Subject.TRITON: "Triton models",
    Subject.CODE: "handlers and Triton models",
}


@dataclass(frozen=True, slots=True)
class Member:
    target: Target
    found: ModelPlan | Location

    def is_one_of(self, subject: Subject) -> bool:
        plan = self.found if isinstance(self.found, ModelPlan) else None
        kind = plan.info.kind if plan else ModelKind.TRITON
        is_code = plan is None or plan.code_folder is not None
        is_accelerated = is_code and self.target.settings.code.accelerate
        return {
            Subject.CHECKPOINTS: not is_code,
            Subject.GENERATORS: kind is ModelKind.ENGINE,
            Subject.ENGINE_USERS: kind is ModelKind.ENGINE or is_accelerated,
            Subject.HANDLERS: kind is ModelKind.HANDLER,
            Subject.NOT_TRITON: kind is not ModelKind.TRITON,
            Subject.TRITON: kind is ModelKind.TRITON,
            Subject.CODE: is_code,
            Subject.ACCELERATED: is_accelerated,
        }[subject]


def find_members(settings: Settings) -> list[Member]:
    """Hub repositories are downloaded. In the members' settings, aliases, drafts and Pythons are located."""
    shared = settings.shared
    repositories = dict.fromkeys(map(locate_repository, settings.triton.repositories))
    targets = settings.targets
    runs_here = settings.ray in (None, LOCAL)  # other nodes have packages of their own
    if not (targets or repositories):
        targets = (Target(_named_by_variables(shared, runs_here=runs_here), shared),)
    for target in (*targets, *(Target(str(one.path), shared) for one in repositories)):
        if runs_here and lacks_engine(target.settings):
            _vet_for_base_install(target)
    members = []
    for target in targets:
        members.append(identify(target))
        refuse_own_idle(members[-1])  # before the next download
    members += [Member(_with_folders(Target(str(one.path), shared)), one) for one in repositories]
    refuse_idle(settings.demands, members)
    find_each_once = cache(find_python)
    return [_with_python(member, find_each_once) for member in members]


def identify(target: Target) -> Member:
    with naming_origin(target):
        target = _with_folders(target)
        own = target.settings
        variables = {**os.environ, **own.environment}
        return Member(target, identify_target(target.text, own.engine, own.aliases, variables))


def refuse_own_idle(member: Member) -> None:
    with naming_origin(member.target):
        refuse_idle(member.target.demands, [member], "this model is not one")


def refuse_idle(demands: Iterable[Demand], members: list[Member], lack: str = "there is none here") -> None:
    for demand in demands:
        if any(member.is_one_of(demand.subject) for member in members):
            continue
        if demand.subject is Subject.ACCELERATED:
            raise HandrailError(f"{demand.label} needs --accelerate.")
        raise HandrailError(f"{demand.label} applies to {_DESCRIPTIONS[demand.subject]}, and {lack}.")


@contextmanager
def naming_origin(target: Target) -> Iterator[None]:
    try:
        yield
    except HandrailError as error:
        if target.origin is None:
            raise
        raise HandrailError(f"{target.origin}: {error.message}", error.code) from error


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
        _vet_for_base_install(Target(hub_id, shared))
    return target_from_variables(variables, aliases)


def _vet_for_base_install(target: Target) -> None:
    with naming_origin(target):
        own = replace(target.settings, aliases=find_aliases(target.settings.aliases))
        refuse_if_engine_needed(split_name(target.text)[1], own, {**os.environ, **own.environment})


def _with_folders(target: Target) -> Target:
    aliases, engine = find_aliases(target.settings.aliases), target.settings.engine
    if engine.draft_model is not None:
        engine = replace(engine, draft=str(locate_draft(engine.draft_model, aliases)))
    return replace(target, settings=replace(target.settings, aliases=aliases, engine=engine))


def _with_python(member: Member, find: Callable[[str], str]) -> Member:
    target, code = member.target, member.target.settings.code
    if code.python is None or not member.is_one_of(Subject.CODE):
        return member
    with naming_origin(target):
        settings = replace(target.settings, code=replace(code, python=find(code.python)))
    return replace(member, target=replace(target, settings=settings))

"""From settings to plans: what each target is, with its limits and adapters. Nothing is started."""

import asyncio
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from handrail.app.targets import ResolvedTarget, resolve_targets
from handrail.core.errors import HandrailError
from handrail.core.specs import TritonSpec
from handrail.repository.load_jobs import name_clash
from handrail.settings.options import Settings
from handrail.settings.toml_file import naming_origin
from handrail.supervisor.adapters import attach_adapters
from handrail.system.threads import start_daemon
from handrail.targets.plan import ModelPlan
from handrail.targets.resolve import find_aliases


def plan_targets(settings: Settings) -> list[ResolvedTarget]:
    """Their names have been checked, and their plans have their limits and adapters."""
    resolved = resolve_targets(settings)
    fixed = [one for one in resolved if isinstance(one.found, ModelPlan)]
    names = [name for one in resolved for name in one.names()]
    plans = [_own_plan(one) for one in fixed]
    _check_names([plan.info.name for plan in plans], names)
    check_adapter_names([name for one in fixed for name in one.target.adapters], names)
    plans = attach_adapters(plans, settings.adapters, find_aliases(settings.model.aliases))
    final = iter(plans)
    return [replace(one, found=next(final)) if isinstance(one.found, ModelPlan) else one for one in resolved]


async def plan_while_serving(settings: Settings) -> list[ResolvedTarget]:
    """A download holds up neither the event loop nor the server's exit."""
    try:
        outcome = start_daemon("plan", partial(plan_targets, settings))
        return await asyncio.wrap_future(outcome)
    except OSError as error:
        raise HandrailError(f"{error.filename or 'A model'} cannot be read: {error.strerror}.") from error


def _own_plan(resolved: ResolvedTarget) -> ModelPlan:
    """With the limits and the adapters of its target."""
    plan, target = resolved.found, resolved.target
    assert isinstance(plan, ModelPlan)
    assert not isinstance(plan.spec, TritonSpec)
    plan = replace(plan, spec=replace(plan.spec, limits=target.settings.limits))
    with naming_origin(target.origin):
        return attach_adapters([plan], target.adapters, target.settings.aliases)[0]


def _check_names(fixed_names: list[str], names: list[str]) -> None:
    """A clash between Triton models is the repository's to report, as it need not stop the server."""
    uses = Counter(names)
    for name in fixed_names:
        if uses[name] > 1:
            raise HandrailError(name_clash(name, uses[name]))


def check_adapter_names(adapters: Collection[str], names: Collection[str]) -> None:
    """A request may choose an adapter by its name alone."""
    uses = Counter([*adapters, *names])
    if taken := next((name for name in adapters if uses[name] > 1), None):
        raise HandrailError(f"An adapter cannot be named '{taken}', as another adapter or a model is.")

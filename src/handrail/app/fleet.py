"""The models that the settings name, started and stopped together."""

import asyncio
import os
from collections import Counter
from collections.abc import Mapping

from handrail.app.settings import Settings
from handrail.app.workers import supervise
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog, Model, ModelKind
from handrail.core.specs import EngineOptions
from handrail.hosting.adapters import AdaptedModel, attach_adapters
from handrail.hosting.plan import ModelPlan
from handrail.hosting.supervisor import SupervisedModel, run_together
from handrail.hosting.targets import find_aliases, plan_target
from handrail.hosting.variables import target_from_variables


class Fleet:
    def __init__(self, models: list[SupervisedModel], catalog: Catalog, *, reloads: bool) -> None:
        self._models = models
        self._reloads = reloads
        self._watchers: list[asyncio.Task[None]] = []
        self.catalog = catalog

    async def start(self) -> None:
        """Load every model. The first failure ends the other loads, and is raised."""
        started = asyncio.Event()
        if self._reloads:
            from handrail.hosting.reloading import reload_on_edit

            self._watchers = [
                asyncio.create_task(reload_on_edit(model, folder.resolve(), started))
                for model in self._models
                if (folder := model.options.code_folder)
            ]
        await run_together(model.start() for model in self._models)
        started.set()

    async def stop(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        stops = (model.stop() for model in self._models)
        await asyncio.gather(*stops, *([asyncio.wait(self._watchers)] if self._watchers else []))

    def kill(self) -> None:
        for model in self._models:
            model.kill()


def plan_fleet(settings: Settings, *, print_to_stderr: bool = False) -> Fleet:
    """Find and download the models. Nothing is started."""
    aliases = find_aliases(settings.aliases)
    variables = {**os.environ, **settings.environment}
    targets = settings.targets or (target_from_variables(variables, aliases),)
    by_target = [plan_target(target, settings.engine, aliases, variables) for target in targets]
    _check_names(by_target)
    plans = [plan for target_plans in by_target for plan in target_plans]
    _refuse_idle_flags(settings, plans)
    plans = attach_adapters(plans, settings.adapters, aliases)
    models = supervise(plans, settings, aliases, print_to_stderr=print_to_stderr)
    served: list[Model] = [
        AdaptedModel(model, aliases, allows_changes=settings.allows_adapter_changes)
        if model.info.kind is ModelKind.ENGINE
        else model
        for model in models
    ]
    return Fleet(models, Catalog(served), reloads=settings.code.reload)


def _refuse_idle_flags(settings: Settings, plans: list[ModelPlan]) -> None:
    engine, code, default = settings.engine, settings.code, EngineOptions()
    kinds = {plan.info.kind for plan in plans}
    if code.overlap and not code.accelerate:
        raise HandrailError("--overlap needs --accelerate.")
    for_weights = {"--weights": engine.weights is not default.weights, "--cache-memory": engine.cache_bytes}
    for_the_engine = {
        "--media-host": engine.fetching.hosts,
        "--media-root": engine.fetching.root,
        "--lora": settings.adapters,
        "--allow-lora-changes": settings.allows_adapter_changes,
    }
    for_code = {"--python": code.python is not None, "--compat": code.compat, "--reload": code.reload}
    for_code["--accelerate"] = code.accelerate
    groups: list[tuple[str, bool, Mapping[str, object]]] = [
        ("checkpoints that generate", ModelKind.ENGINE in kinds or code.accelerate, for_weights),
        ("checkpoints that generate", ModelKind.ENGINE in kinds, for_the_engine),
        (
            "checkpoints",
            not all(plan.code_folder for plan in plans),
            {"--device": engine.device != default.device},
        ),
        ("handlers and Triton models", any(plan.code_folder for plan in plans), for_code),
        ("handlers and pipelines", ModelKind.HANDLER in kinds, {"--workers": code.workers > 1}),
    ]
    for subject, is_served, flags in groups:
        for flag, is_given in flags.items():
            if is_given and not is_served:
                raise HandrailError(f"{flag} applies to {subject}, and there is none here.")


def _check_names(by_target: list[list[ModelPlan]]) -> None:
    # Within one target a name repeats for each version of a Triton model.
    uses = Counter(name for plans in by_target for name in {plan.info.name for plan in plans})
    for name, count in uses.items():
        if count > 1:
            raise HandrailError(f"{count} models are named '{name}'; tell them apart with NAME=TARGET.")

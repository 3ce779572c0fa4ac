"""The models that the settings name, started and stopped together."""

import asyncio
from collections import Counter

from handrail.app.settings import Settings
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog, Model, ModelKind
from handrail.core.specs import EngineOptions
from handrail.hosting.adapters import AdaptedModel, attach_adapters
from handrail.hosting.plan import ModelPlan
from handrail.hosting.process import WorkerOptions
from handrail.hosting.supervisor import SupervisedModel
from handrail.hosting.targets import find_path, plan_target


class Fleet:
    def __init__(self, models: list[SupervisedModel], catalog: Catalog) -> None:
        self._models = models
        self.catalog = catalog

    async def start(self) -> None:
        """Load every model. The first failure ends the other loads, and is raised."""
        try:
            async with asyncio.TaskGroup() as loads:
                for model in self._models:
                    loads.create_task(model.start())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def stop(self) -> None:
        await asyncio.gather(*(model.stop() for model in self._models))

    def kill(self) -> None:
        for model in self._models:
            model.kill()


def plan_fleet(settings: Settings, *, print_to_stderr: bool = False) -> Fleet:
    """Find and download the models. Nothing is started."""
    aliases = {hub_id: _alias_folder(hub_id, folder) for hub_id, folder in settings.aliases.items()}
    by_target = [plan_target(target, settings.engine, aliases) for target in settings.targets]
    _check_names(by_target)
    plans = [plan for target_plans in by_target for plan in target_plans]
    if all(plan.info.kind is not ModelKind.ENGINE for plan in plans):
        _refuse_engine_settings(settings)
    options = WorkerOptions(settings.environment, aliases, print_to_stderr)
    models = [SupervisedModel(plan, options) for plan in attach_adapters(plans, settings.adapters, aliases)]
    served: list[Model] = [
        AdaptedModel(model, aliases, allows_changes=settings.allows_adapter_changes)
        if model.info.kind is ModelKind.ENGINE
        else model
        for model in models
    ]
    return Fleet(models, Catalog(served))


def _refuse_engine_settings(settings: Settings) -> None:
    options, default = settings.engine, EngineOptions()
    given = {
        "--weights": options.weights is not default.weights,
        "--device": options.device != default.device,
        "--cache-memory": options.cache_bytes,
        "--media-host": options.fetching.hosts,
        "--media-root": options.fetching.root,
        "--lora": settings.adapters,
        "--allow-lora-changes": settings.allows_adapter_changes,
    }
    for flag, is_given in given.items():
        if is_given:
            raise HandrailError(f"{flag} applies to checkpoints; a handler or Triton model loads its own.")


def _alias_folder(hub_id: str, folder: str) -> str:
    path = find_path(folder)
    if not (path and path.is_dir()):
        raise HandrailError(f"The alias of '{hub_id}' must be a folder, and '{folder}' is not one.")
    return str(path)


def _check_names(by_target: list[list[ModelPlan]]) -> None:
    # Within one target a name repeats for each version of a Triton model.
    uses = Counter(name for plans in by_target for name in {plan.info.name for plan in plans})
    for name, count in uses.items():
        if count > 1:
            raise HandrailError(f"{count} models are named '{name}'; tell them apart with NAME=TARGET.")

"""The models that the settings name, started and stopped together."""

import asyncio
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from handrail.app.settings import Settings
from handrail.app.workers import plan_workers
from handrail.core.errors import HandrailError
from handrail.core.limits import DEFAULT_LIMITS, RequestLimits
from handrail.core.model import Catalog, Model, ModelKind
from handrail.core.specs import EngineOptions, TritonSpec
from handrail.hosting.adapters import AdaptedModel, attach_adapters
from handrail.hosting.plan import ModelPlan
from handrail.hosting.supervisor import SupervisedModel, run_together
from handrail.hosting.targets import find_aliases, identify_target, locate_repository
from handrail.hosting.triton.control import ModelRepository
from handrail.hosting.triton.devices import Devices
from handrail.hosting.triton.loader import LoadOptions
from handrail.hosting.triton.locations import Location
from handrail.hosting.triton.orders import name_clash
from handrail.hosting.variables import target_from_variables

_FlagGroup = tuple[str, bool, Mapping[str, object]]  # a kind of model, whether it is served, its flags


class Fleet:
    """Handlers and checkpoints are fixed at the start. Triton models are the repository's."""

    def __init__(
        self, models: list[SupervisedModel], catalog: Catalog, repository: ModelRepository, *, reloads: bool
    ) -> None:
        self._models = models
        self._reloads = reloads
        self._watchers: list[asyncio.Task[None]] = []
        self.catalog = catalog
        self.repository = repository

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
        await run_together([*(model.start() for model in self._models), self.repository.start()])
        started.set()

    async def stop(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        stops = [*(model.stop() for model in self._models), self.repository.stop()]
        await asyncio.gather(*stops, *([asyncio.wait(self._watchers)] if self._watchers else []))

    def kill(self) -> None:
        for model in self._models:
            model.kill()
        self.repository.kill()


def plan_fleet(settings: Settings, *, print_to_stderr: bool = False) -> Fleet:
    """Find and download the models. Nothing is started."""
    aliases = find_aliases(settings.aliases)
    found = _identify_targets(settings, aliases)
    locations = [one for one in found if isinstance(one, Location)]
    plans = [_with_limits(one, settings.limits) for one in found if isinstance(one, ModelPlan)]
    names = _names_in_order(found)
    _check_names([plan.info.name for plan in plans], names)
    _refuse_idle_flags(settings, plans, has_triton=bool(locations))
    plans = attach_adapters(plans, settings.adapters, aliases)
    workers = plan_workers(plans, settings, aliases, print_to_stderr=print_to_stderr)
    models = [SupervisedModel(plan, workers.options(plan), workers.copies(plan)) for plan in plans]
    served = {model.info.name: [_with_adapters(model, settings, aliases)] for model in models}
    catalog = Catalog()
    for name in names:
        catalog.put(name, served.get(name, ()))
    devices = Devices(settings.environment, falls_back=settings.code.compat)
    triton = settings.triton
    options = LoadOptions(
        workers.options, devices, triton.log, triton.control.completes_config, settings.code.reload
    )
    repository = ModelRepository(locations, catalog, triton.control, options)
    repository.prepare()
    return Fleet(models, catalog, repository, reloads=settings.code.reload)


def _identify_targets(settings: Settings, aliases: dict[str, str]) -> list[ModelPlan | Location]:
    variables = {**os.environ, **settings.environment}
    repositories = dict.fromkeys(map(locate_repository, settings.triton.repositories))
    targets = settings.targets or (() if repositories else (target_from_variables(variables, aliases),))
    found = [identify_target(target, settings.engine, aliases, variables) for target in targets]
    return [*found, *repositories]


def _with_limits(plan: ModelPlan, limits: RequestLimits) -> ModelPlan:
    assert not isinstance(plan.spec, TritonSpec)
    return replace(plan, spec=replace(plan.spec, limits=limits))


def _names_in_order(found: list[ModelPlan | Location]) -> list[str]:
    names = []
    for one in found:
        names += [source.name for source in one.scan()] if isinstance(one, Location) else [one.info.name]
    return names


def _check_names(fixed_names: list[str], names: list[str]) -> None:
    """A clash between Triton models is the repository's to report, as it need not stop the server."""
    uses = Counter(names)
    for name in fixed_names:
        if uses[name] > 1:
            raise HandrailError(name_clash(name, uses[name]))


def _with_adapters(model: SupervisedModel, settings: Settings, aliases: dict[str, str]) -> Model:
    if model.info.kind is not ModelKind.ENGINE:
        return model
    return AdaptedModel(model, aliases, allows_changes=settings.allows_adapter_changes)


def _refuse_idle_flags(settings: Settings, plans: list[ModelPlan], *, has_triton: bool) -> None:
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
    groups: list[_FlagGroup] = [
        ("checkpoints that generate", ModelKind.ENGINE in kinds or code.accelerate, for_weights),
        ("checkpoints that generate", ModelKind.ENGINE in kinds, for_the_engine),
        (
            "checkpoints",
            not all(plan.code_folder for plan in plans),
            {"--device": engine.device != default.device},
        ),
        ("handlers and Triton models", has_triton or any(plan.code_folder for plan in plans), for_code),
        ("handlers and pipelines", ModelKind.HANDLER in kinds, {"--workers": code.workers > 1}),
        ("Triton models", has_triton, dict.fromkeys(settings.triton.given_flags, True)),
        *_limit_groups(settings.limits, plans),
    ]
    for subject, is_served, flags in groups:
        for flag, is_given in flags.items():
            if is_given and not is_served:
                raise HandrailError(f"{flag} applies to {subject}, and there is none here.")


def _limit_groups(limits: RequestLimits, plans: list[ModelPlan]) -> list[_FlagGroup]:
    for_images = {
        "--max-pixels": limits.max_image_pixels != DEFAULT_LIMITS.max_image_pixels,
        "--max-media-items": limits.max_media_items != DEFAULT_LIMITS.max_media_items,
    }
    for_checkpoints = {
        "--max-frames": limits.max_frames != DEFAULT_LIMITS.max_frames,
        "--max-clip-seconds": limits.max_video_s != DEFAULT_LIMITS.max_video_s,
        "--max-total-tokens": limits.max_total_tokens,
    }
    for_grammars = {"--max-schema-size": limits.max_schema_characters != DEFAULT_LIMITS.max_schema_characters}
    generates = any(plan.info.kind is ModelKind.ENGINE for plan in plans)
    return [
        ("checkpoints and handlers", bool(plans), for_images),
        ("checkpoints", not all(plan.code_folder for plan in plans), for_checkpoints),
        ("checkpoints that generate", generates, for_grammars),
    ]

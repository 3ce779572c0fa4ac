"""Which adapters a checkpoint has. The front keeps the list, so that a restarted worker has them too."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from dataclasses import replace
from pathlib import Path

from handrail.core.backlog import Backlog
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Done, Event
from handrail.core.model import RESERVED_NAMES, Activity, Cancel, ModelInfo, ModelState, Sink
from handrail.core.requests import (
    GenerationRequest,
    LoadAdapter,
    Request,
    TokenizeRequest,
    UnloadAdapter,
)
from handrail.core.specs import EngineSpec
from handrail.core.streams import ask, pump
from handrail.inputs.generation import check_limits
from handrail.supervisor.model import SupervisedModel
from handrail.targets.plan import ModelPlan
from handrail.targets.resolve import base_of, find_path, locate_adapter
from handrail.timing.record import name_model

_MAX_LOADED_AT_RUN_TIME = 256


def attach_adapters(
    plans: list[ModelPlan], sources: dict[str, str], aliases: dict[str, str]
) -> list[ModelPlan]:
    """Give each adapter to the only checkpoint, or else to the one that it names as its base."""
    specs = {plan.info.name: plan.spec for plan in plans if isinstance(plan.spec, EngineSpec)}
    for name, source in sources.items():
        if name in (*RESERVED_NAMES, *(plan.info.name for plan in plans)):
            raise HandrailError(f"An adapter cannot be named '{name}', which already means a model.")
        folder = locate_adapter(source, aliases)
        owner = next(iter(specs)) if len(specs) == 1 else _find_owner(name, base_of(folder), specs, aliases)
        specs[owner] = replace(specs[owner], adapters={**specs[owner].adapters, name: str(folder)})
    return [replace(plan, spec=specs.get(plan.info.name, plan.spec)) for plan in plans]


def _find_owner(adapter: str, base: str, specs: dict[str, EngineSpec], aliases: dict[str, str]) -> str:
    folder, hub_folder = find_path(aliases.get(base, base)), f"models--{base.replace('/', '--')}"
    for name, spec in specs.items():
        if name == Path(base).name or Path(spec.folder) == folder or hub_folder in Path(spec.folder).parts:
            return name
    raise HandrailError(
        f"The adapter '{adapter}' was made for '{base}', which is none of: {', '.join(specs)}."
    )


class AdaptedModel:
    """A checkpoint's worker, behind the checks of a request's limits and of the right to change adapters."""

    def __init__(self, model: SupervisedModel, aliases: dict[str, str], *, allows_changes: bool) -> None:
        self._model = model
        self._aliases = aliases
        self._allows_changes = allows_changes
        self.changing = asyncio.Lock()  # also held while a new version loads with a copy of the list
        self.successor: AdaptedModel | None = None  # that version, for the changes that waited

    @property
    def info(self) -> ModelInfo:
        return replace(self._model.info, adapters=tuple(self.spec.adapters))

    @property
    def spec(self) -> EngineSpec:
        assert isinstance(self._model.spec, EngineSpec)
        return self._model.spec

    @property
    def state(self) -> ModelState:
        return self._model.state

    @property
    def details(self) -> dict[str, str]:
        return self._model.details

    @property
    def activity(self) -> Activity:
        return self._model.activity

    @property
    def backlog(self) -> Backlog:
        return self._model.backlog

    async def start(self) -> None:
        """A fault in an adapter fails the first load. At any later one, the adapter fails alone."""
        await self._model.start()
        self._keep(self.spec.adapters)

    async def change_adapters(self, wanted: dict[str, str], dropped: Collection[str]) -> None:
        """For the server's own settings. If one of `wanted` does not load, the others are put back."""
        before = self.spec.adapters
        changed = [name for name, folder in wanted.items() if before.get(name) != folder]
        try:
            for name in changed:
                await self._apply(LoadAdapter(name, wanted[name], may_replace=True))
        except HandrailError:
            for name in (name for name in changed if self.spec.adapters.get(name) != before.get(name)):
                await self._apply(
                    LoadAdapter(name, before[name], may_replace=True)
                    if name in before
                    else UnloadAdapter(name)
                )
            raise
        for name in dropped:
            if name in self.spec.adapters and name not in wanted:
                await self._apply(UnloadAdapter(name))

    def submit(self, request: Request, sink: Sink) -> Cancel:
        if isinstance(request, LoadAdapter | UnloadAdapter):
            return pump(self._change(request), sink)
        generation = request.generation if isinstance(request, TokenizeRequest) else request
        assert isinstance(generation, GenerationRequest)
        name_model(
            self._model.info.name, generation.adapter if generation.adapter in self.spec.adapters else None
        )
        check_limits(generation, self.spec.limits)
        return self._model.submit(request, sink)

    async def _change(self, request: LoadAdapter | UnloadAdapter) -> AsyncGenerator[Event, None]:
        if not self._allows_changes:
            message = "Adapters cannot be changed: the server was started without --allow-lora-changes."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
        yield await self._apply(request)

    async def _apply(self, request: LoadAdapter | UnloadAdapter) -> Done:
        async def apply() -> Done:
            async with self.changing:
                if self.successor:
                    return await self.successor._apply(request)
                return await (
                    self._load(request) if isinstance(request, LoadAdapter) else self._unload(request)
                )

        # A caller that leaves halfway must not leave the worker with a list that differs from ours.
        return await asyncio.shield(apply())

    async def _load(self, request: LoadAdapter) -> Done:
        """The adapter that it replaces answers until then, and stays if this one cannot be used."""
        is_new = request.name not in self.spec.adapters
        if not (is_new or request.may_replace):
            raise HandrailError(f"An adapter is already named '{request.name}'; load_inplace replaces it.")
        if is_new and len(self.spec.adapters) >= _MAX_LOADED_AT_RUN_TIME:
            raise HandrailError(f"The model has {len(self.spec.adapters)} adapters; unload one first.")
        folder = str(await asyncio.to_thread(locate_adapter, request.source, self._aliases))
        done = await ask(self._model, replace(request, source=folder), Done)
        self._keep(self.spec.adapters | {request.name: folder})
        return done

    async def _unload(self, request: UnloadAdapter) -> Done:
        adapters = dict(self.spec.adapters)
        if adapters.pop(request.name, None) is None:
            raise HandrailError(f"No adapter is named '{request.name}'.", ErrorCode.NOT_FOUND)
        self._keep(adapters)
        has_worker = self.state not in (ModelState.IDLE, ModelState.WAKE_FAILED)
        return await ask(self._model, request, Done) if has_worker else Done()

    def _keep(self, adapters: dict[str, str]) -> None:
        self._model.spec = replace(self.spec, adapters=adapters, optional_adapters=tuple(adapters))

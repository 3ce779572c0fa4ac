"""Which adapters a checkpoint has. The front keeps the list, so that a restarted worker has them too."""

import asyncio
from collections.abc import AsyncGenerator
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
        self._changing = asyncio.Lock()

    @property
    def info(self) -> ModelInfo:
        return replace(self._model.info, adapters=tuple(self._spec.adapters))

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

    def submit(self, request: Request, sink: Sink) -> Cancel:
        if isinstance(request, LoadAdapter | UnloadAdapter):
            return pump(self._change(request), sink)
        generation = request.generation if isinstance(request, TokenizeRequest) else request
        assert isinstance(generation, GenerationRequest)
        name_model(
            self._model.info.name, generation.adapter if generation.adapter in self._spec.adapters else None
        )
        check_limits(generation, self._spec.limits)
        return self._model.submit(request, sink)

    @property
    def _spec(self) -> EngineSpec:
        assert isinstance(self._model.spec, EngineSpec)
        return self._model.spec

    async def _change(self, request: LoadAdapter | UnloadAdapter) -> AsyncGenerator[Event, None]:
        if not self._allows_changes:
            message = "Adapters cannot be changed: the server was started without --allow-lora-changes."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
        # A client that leaves halfway must not leave the worker with a list that differs from ours.
        yield await asyncio.shield(
            self._load(request) if isinstance(request, LoadAdapter) else self._unload(request)
        )

    async def _load(self, request: LoadAdapter) -> Done:
        async with self._changing:
            if request.name in self._spec.adapters:
                raise HandrailError(f"An adapter is already named '{request.name}'; unload it first.")
            if len(self._spec.adapters) >= _MAX_LOADED_AT_RUN_TIME:
                raise HandrailError(f"The model has {len(self._spec.adapters)} adapters; unload one first.")
            folder = str(await asyncio.to_thread(locate_adapter, request.source, self._aliases))
            done = await ask(self._model, LoadAdapter(request.name, folder), Done)
            self._model.spec = replace(self._spec, adapters={**self._spec.adapters, request.name: folder})
            return done

    async def _unload(self, request: UnloadAdapter) -> Done:
        async with self._changing:
            adapters = dict(self._spec.adapters)
            if adapters.pop(request.name, None) is None:
                raise HandrailError(f"No adapter is named '{request.name}'.", ErrorCode.NOT_FOUND)
            # First, so that an adapter whose folder has gone stops failing the worker's restarts.
            self._model.spec = replace(self._spec, adapters=adapters)
            return await ask(self._model, request, Done)

"""Answers what a Triton model asks of the server: other models' work, loading, and its own metrics."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from handrail.core.errors import HandrailError
from handrail.core.events import Done, Event, Readiness, Reading
from handrail.core.repository import Repository
from handrail.core.upstream import (
    CallModel,
    ChangeSeries,
    DeclareFamily,
    IsModelReady,
    LoadModel,
    Question,
    Series,
    UnloadModel,
)


class RepositoryServices:
    """For one loaded version of a model."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    async def answer(self, question: Question) -> AsyncGenerator[Event, None]:
        match question:
            case CallModel(name, version, request):
                # The caller may be ready first, and unlike a client it does not know to try again.
                await self._repository.wait_for_load(name)
                async with aclosing(self._repository.find(name, version).submit(request)) as events:
                    async for event in events:
                        yield event
            case LoadModel(name, config_json):
                await self._repository.load(name, config_json)
                yield Done()
            case UnloadModel(name, with_dependents):
                await self._repository.unload(name, with_dependents=with_dependents)
                yield Done()
            case IsModelReady(name, version):
                yield Readiness(await self._is_ready(name, version))
            case DeclareFamily():
                self._repository.custom_metrics.declare_family(question, self)
                yield Done()
            case Series():
                yield Reading(self._repository.custom_metrics.declare(question, self).value)

    def change(self, change: ChangeSeries) -> None:
        self._repository.custom_metrics.change(change)

    def close(self) -> None:
        """Its workers have gone."""
        self._repository.custom_metrics.release(self)

    async def _is_ready(self, name: str, version: int | None) -> bool:
        try:
            model = self._repository.find(name, version)
        except HandrailError:
            return False
        return await model.is_ready()

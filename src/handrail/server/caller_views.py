"""The catalog and the repository as the current caller may see them. The protocols get only these.

A model that a key may not use is one that does not exist. An ensemble's steps, which no client chooses,
use the real ones. So does `triton.services`, which checks a model's own calls itself.
"""

from collections.abc import Iterator

from handrail.core.access import current_caller, require_admin
from handrail.core.custom_metrics import CustomMetrics
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog, Model, ModelsByName
from handrail.core.repository import IndexEntry, Repository, TensorModel


class CallerCatalog(Catalog):
    def __init__(self, whole: Catalog) -> None:
        self._whole = whole

    @property
    def _by_name(self) -> dict[str, list[Model]]:  # type: ignore[override]
        by_name, allowed = self._whole._by_name, current_caller.get().models
        return by_name if allowed is None else {name: by_name[name] for name in by_name if name in allowed}

    @property
    def is_ready(self) -> bool:
        """Of the whole server, which anyone may ask."""
        return self._whole.is_ready


class CallerRepository:
    def __init__(self, whole: Repository) -> None:
        self._whole = whole

    @property
    def custom_metrics(self) -> CustomMetrics:
        return self._whole.custom_metrics

    def __iter__(self) -> Iterator[TensorModel]:
        caller = current_caller.get()
        return (model for model in self._whole if caller.may_use(model.info.name))

    def versions(self, name: str) -> list[TensorModel]:
        return (self._whole if current_caller.get().may_use(name) else ModelsByName(self)).versions(name)

    def find(self, name: str, version: int | None = None) -> TensorModel:
        return (self._whole if current_caller.get().may_use(name) else ModelsByName(self)).find(name, version)

    async def wait_for_load(self, name: str) -> None:
        if current_caller.get().may_use(name):
            await self._whole.wait_for_load(name)

    def index(self) -> list[IndexEntry]:
        caller = current_caller.get()
        return [entry for entry in self._whole.index() if caller.may_use(entry.name)]

    def failures(self) -> dict[str, str]:
        caller = current_caller.get()
        return {name: cause for name, cause in self._whole.failures().items() if caller.may_use(name)}

    async def check_ready(self) -> None:
        try:
            await self._whole.check_ready()
        except HandrailError as error:
            if current_caller.get().models is None:
                raise
            raise HandrailError("Not ready.", error.code) from None  # the cause names models

    async def load(self, name: str, config_json: str | None = None) -> None:
        require_admin()
        await self._whole.load(name, config_json)

    async def unload(self, name: str, *, with_dependents: bool = False) -> None:
        require_admin()
        await self._whole.unload(name, with_dependents=with_dependents)

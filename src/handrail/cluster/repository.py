"""The cluster's models as KServe's protocols see them. The set never changes once it has loaded."""

import asyncio
from collections.abc import Iterable, Iterator

from handrail.core.custom_metrics import CustomMetrics
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import Catalog, ModelKind, ModelsByName, ModelState
from handrail.core.repository import IndexEntry, IndexState, TensorModel
from handrail.repository.entries import index_entry
from handrail.repository.views import tensor_view

_FIXED = "Models cannot be loaded or unloaded on a Ray cluster."


class ClusterRepository:
    def __init__(self, catalog: Catalog, *, has_strict_readiness: bool) -> None:
        self.custom_metrics = CustomMetrics()  # stays empty: each replica keeps its own
        self._catalog = catalog
        self._has_strict_readiness = has_strict_readiness
        self._loading = {model.info.name for model in catalog if model.info.kind is ModelKind.TRITON}
        self._served = ModelsByName(tensor_view(one) for one in catalog if one.info.name not in self._loading)
        self._loaded = asyncio.Event()

    def __iter__(self) -> Iterator[TensorModel]:
        return iter(self._served)

    def publish(self, triton_models: Iterable[TensorModel]) -> None:
        """Their tensors are known only once a replica has run `auto_complete_config`."""
        by_name = ModelsByName(triton_models)
        for name in self._loading:
            self._served.put(name, by_name.versions(name))
            self._catalog.put(name, by_name.versions(name))
        self._loading = set()
        self._loaded.set()

    def versions(self, name: str) -> list[TensorModel]:
        if name in self._loading:
            raise HandrailError(f"The model '{name}' is still loading.", ErrorCode.UNAVAILABLE)
        return self._served.versions(name)

    def find(self, name: str, version: int | None = None) -> TensorModel:
        self.versions(name)
        return self._served.find(name, version)

    async def wait_for_load(self, name: str) -> None:
        if name in self._loading:
            await self._loaded.wait()

    def index(self) -> list[IndexEntry]:
        rows = [IndexEntry(name, None, IndexState.LOADING) for name in self._loading]
        return sorted([*rows, *map(index_entry, self._served)], key=lambda row: row.name)

    def failures(self) -> dict[str, str]:
        return {}  # the replicas load, and Ray has their causes

    async def check_ready(self) -> None:
        if self._loaded.is_set() and not self._has_strict_readiness:
            return
        if unready := {
            one.info.name: one.state for one in self._catalog if one.state is not ModelState.READY
        }:
            states = ", ".join(f"'{name}' is {state.value}" for name, state in unready.items())
            raise HandrailError(f"Not ready: {states}.", ErrorCode.UNAVAILABLE)

    async def load(self, name: str, config_json: str | None = None) -> None:
        raise HandrailError(_FIXED, ErrorCode.UNAVAILABLE)

    async def unload(self, name: str, *, with_dependents: bool = False) -> None:
        raise HandrailError(_FIXED, ErrorCode.UNAVAILABLE)

"""The models as KServe's protocols, ensembles and other models see them: all take tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from handrail.core.custom_metrics import CustomMetrics
from handrail.core.model import Model
from handrail.core.statistics import Statistics


class TensorModel(Model, Protocol):
    """Its `info` has a signature and a config, and `submit` takes a TensorRequest just as a client sent it.

    The model checks the request, counts it, and sends TensorResults that are ready for the client.
    """

    @property
    def statistics(self) -> Statistics: ...

    async def is_ready(self) -> bool:
        """Unlike `state`, this also asks the model's own `is_ready`."""


class IndexState(Enum):
    READY = "READY"
    UNAVAILABLE = "UNAVAILABLE"
    LOADING = "LOADING"
    UNLOADING = "UNLOADING"


@dataclass(frozen=True, slots=True)
class IndexEntry:
    name: str
    version: int | None = None  # this and the state are None for a model that was never loaded
    state: IndexState | None = None
    reason: str = ""


class Repository(Protocol):
    @property
    def custom_metrics(self) -> CustomMetrics: ...

    def __iter__(self) -> Iterator[TensorModel]:
        """Every served version of every model."""

    def versions(self, name: str) -> list[TensorModel]:
        """Lowest first. An unknown name is NOT_FOUND, as in `find`."""

    def find(self, name: str, version: int | None = None) -> TensorModel: ...

    async def wait_for_load(self, name: str) -> None:
        """Return at once unless the model is loading with no version in service. The load may fail."""

    def index(self) -> list[IndexEntry]:
        """Also the models that failed, were unloaded or were never loaded; by name, then version."""

    def failures(self) -> dict[str, str]:
        """By name, why the last load or reload failed. An older version may still be serving."""

    async def check_ready(self) -> None:
        """Raise UNAVAILABLE, naming the cause, unless the server as a whole is ready."""

    async def load(self, name: str, config_json: str | None = None) -> None:
        """Load or reload a model, and return when it can answer."""

    async def unload(self, name: str, *, with_dependents: bool = False) -> None: ...

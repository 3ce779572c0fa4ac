"""Models that start and stop together, on this machine or on a cluster."""

from typing import Protocol

from handrail.core.model import Catalog
from handrail.core.repository import Repository


class ModelManager(Protocol):
    @property
    def catalog(self) -> Catalog: ...

    @property
    def repository(self) -> Repository: ...

    async def start(self) -> None:
        """Load every model, or raise the first failure."""

    async def stop(self) -> None: ...

    def kill(self) -> None:
        """Fail every open request now. `stop` must still be awaited."""

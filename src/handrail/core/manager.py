"""Models that start and stop together, on this machine or on a cluster."""

from typing import Any, Protocol

from handrail.core.model import Catalog
from handrail.core.repository import Repository


class ModelControl(Protocol):
    """Changes to a running server. Each returns when it is in force; after an error, nothing has changed."""

    async def put(self, name: str, table: dict[str, Any]) -> bool:
        """`table` is like one of a settings file's `[[models]]`. Returns whether the name is new."""

    async def remove(self, name: str) -> None: ...

    async def unload(self, name: str) -> None:
        """It stays listed, and its next request loads it again."""

    async def load(self, name: str) -> None: ...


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

"""The adapters that requests may choose by name."""

import threading
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.adapters import build_adapter
from handrail.engine.models import Network
from handrail.engine.models.projection import Adapter
from handrail.runtimes.generate.checkpoint import StoredTensors, read_json


def read_adapter(folder: Path, network: Network) -> Adapter:
    config, tensors = read_json(folder / "adapter_config.json"), StoredTensors(folder, "adapter_model")
    try:
        return build_adapter(config, tensors, network)
    except HandrailError as error:
        raise HandrailError(
            f"The adapter in {folder} cannot be used: {error.message}.", error.code
        ) from error


class AdapterShelf:
    """Any thread may use it. A request keeps the adapter that it began with, even if that is unloaded."""

    def __init__(self, network: Network, default_folder: str | None) -> None:
        self._network = network
        self._default = read_adapter(Path(default_folder), network) if default_folder else None
        self._lock = threading.Lock()
        self._by_name: dict[str, Adapter] = {}

    def load(self, name: str, folder: str) -> None:
        adapter = read_adapter(Path(folder), self._network)
        with self._lock:
            self._by_name[name] = adapter

    def unload(self, name: str) -> None:
        with self._lock:
            self._by_name.pop(name, None)

    def find(self, name: str | None) -> Adapter | None:
        with self._lock:
            if name is None or name in self._by_name:
                return self._default if name is None else self._by_name[name]
            loaded = ", ".join(self._by_name) or "none"
        raise HandrailError(f"No adapter is named '{name}'; this model has: {loaded}.", ErrorCode.NOT_FOUND)

"""The adapters that requests may choose by name."""

import logging
import threading
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.adapters import build_adapter
from handrail.engine.models import Network
from handrail.engine.models.projection import Adapter
from handrail.runtimes.generate.checkpoint import StoredTensors, read_json, read_template


def read_adapter(folder: Path, network: Network, name: str = "adapter") -> Adapter:
    try:
        config, tensors = read_json(folder / "adapter_config.json"), StoredTensors(folder, "adapter_model")
        return build_adapter(config, tensors, network)
    except HandrailError as error:
        raise unusable(error, folder, name) from error


def unusable(error: HandrailError, folder: Path, name: str) -> HandrailError:
    """A client may be told this, and the folder of a Hub id is in the server's cache."""
    cause = error.message.replace(str(folder), "its folder").removesuffix(".")
    return HandrailError(f"The {name} cannot be used: {cause}.", error.code)


class AdapterShelf:
    """Any thread may use it. A request keeps the adapter that it began with, even if that is unloaded."""

    def __init__(self, network: Network, default_folder: str | None, chat_template: object) -> None:
        self._chat_template = chat_template
        self._network = network
        self._default = read_adapter(Path(default_folder), network) if default_folder else None
        self._lock = threading.Lock()
        self._by_name: dict[str, Adapter] = {}

    def load(self, name: str, folder: str) -> None:
        adapter = read_adapter(Path(folder), self._network, f"adapter '{name}'")
        if read_template(Path(folder)) not in (None, self._chat_template):
            remedy = "Serve it as a TARGET of its own to use that."
            logging.getLogger("handrail").warning(
                "The adapter '%s' has another chat template. %s", name, remedy
            )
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

"""The adapters that requests may choose by name."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from handrail.core.errors import ErrorCode, HandrailError, reportable
from handrail.core.specs import EngineSpec
from handrail.engine.adapters import build_adapter
from handrail.engine.checkpoint_files import StoredTensors, read_json
from handrail.engine.models import Network
from handrail.engine.models.projection import Adapter

_Variant = TypeVar("_Variant")


def read_adapter(folder: Path, network: Network, tokenizer_size: int = 0) -> Adapter:
    config, tensors = read_json(folder / "adapter_config.json"), StoredTensors(folder, "adapter_model")
    return build_adapter(config, tensors, network, tokenizer_size)


def adapter_folders(spec: EngineSpec) -> list[Path]:
    return [Path(folder) for folder in (spec.default_adapter, *spec.adapters.values()) if folder]


class AdapterRegistry(Generic[_Variant]):
    """Any thread may `find`. A request keeps the variant that it began with, even if that is unloaded."""

    def __init__(self, spec: EngineSpec, base: _Variant, read: Callable[[Path], _Variant]) -> None:
        self._read_variant = read
        self.default = self._read(spec.default_adapter, "adapter") if spec.default_adapter else base
        self._lock = threading.Lock()
        self._by_name: dict[str, _Variant] = {}
        self.unread: dict[str, str] = {}  # the folders of the optional ones that failed, by name
        for name, folder in spec.adapters.items():
            try:
                self.load(name, folder)
            except Exception as error:
                if name not in spec.optional_adapters:
                    raise
                logging.getLogger("handrail").error("%s Its requests try again.", reportable(error))
                self.unread[name] = folder

    def load(self, name: str, folder: str) -> None:
        variant = self._read(folder, f"adapter '{name}'")
        with self._lock:
            self._by_name[name] = variant
            self.unread.pop(name, None)

    def unload(self, name: str) -> None:
        with self._lock:
            self._by_name.pop(name, None)
            self.unread.pop(name, None)

    def find(self, name: str | None) -> _Variant:
        with self._lock:
            if name is None or name in self._by_name:
                return self.default if name is None else self._by_name[name]
            loaded = ", ".join(self._by_name) or "none"
        raise HandrailError(f"No adapter is named '{name}'; this model has: {loaded}.", ErrorCode.NOT_FOUND)

    def _read(self, folder: str, name: str) -> _Variant:
        try:
            if not Path(folder).is_dir():
                raise HandrailError("its folder has gone")
            return self._read_variant(Path(folder))
        except HandrailError as error:
            # A client may be told this, and the folder of a Hub id is in the server's cache.
            cause = error.message.replace(folder, "its folder").removesuffix(".")
            raise HandrailError(f"The {name} cannot be used: {cause}.", error.code) from error

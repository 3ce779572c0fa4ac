"""LoRA adapters through PEFT. They share one base model, so none may change its weights."""

import itertools
import logging
import warnings
from pathlib import Path
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.adapters import ACCEPTED_VALUES, MAX_RANK
from handrail.runtimes.generate.adapters import unusable
from handrail.runtimes.generate.checkpoint import StoredTensors, read_json

# Options that alter the base model, act only through PEFT's own `generate`, or import a module by name.
_ACCEPTED_VALUES: dict[str, tuple[object, ...]] = {
    **ACCEPTED_VALUES,
    "alora_invocation_tokens": (),
    "arrow_config": (),
    "layer_replication": (),
    "megatron_config": (),
}


class Adapters:
    """Any thread may `find`; the rest belongs to the model's thread. The name None is the default's."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._peft: Any = None
        # PEFT puts a name into module paths, so it is given one of ours.
        self._keys: dict[str | None, str] = {}
        self._fresh_keys = (f"adapter{number}x" for number in itertools.count())

    def find(self, name: str | None) -> str | None:
        keys = self._keys.copy()
        if name is None or name in keys:
            return keys.get(name)
        loaded = ", ".join(filter(None, keys)) or "none"
        raise HandrailError(f"No adapter is named '{name}'; this model has: {loaded}.", ErrorCode.NOT_FOUND)

    def select(self, name: str | None) -> None:
        if (key := self.find(name)) is not None:
            self._peft.base_model.enable_adapter_layers()
            self._peft.set_adapter(key, inference_mode=True)
        elif self._peft is not None:
            self._peft.base_model.disable_adapter_layers()

    def load(self, name: str | None, folder: Path) -> None:
        key = next(self._fresh_keys)
        try:
            config = read_json(folder / "adapter_config.json")
            _check_config(config)
            _check_tensors(StoredTensors(folder, "adapter_model"), config.get("modules_to_save") or [])
            self._attach(key, folder)
        except HandrailError as error:
            self._detach(key)
            raise unusable(error, folder, f"adapter '{name}'" if name else "adapter") from error
        replaced, self._keys[name] = self._keys.get(name), key
        self._detach(replaced)

    def unload(self, name: str) -> None:
        self._detach(self._keys.pop(name, None))

    def _attach(self, key: str, folder: Path) -> None:
        import peft  # slow, and most servers have no adapter

        try:
            config: Any = peft.LoraConfig.from_pretrained(str(folder))
            # Layers left behind by a failure must add nothing, so they start at zero.
            config.inference_mode, config.init_lora_weights = True, True
            if self._peft is None:
                self._peft = peft.PeftModel(self._model, config, key)
            else:
                self._peft.add_adapter(key, config)
            device = str(self._model.device)
            report = self._peft.load_adapter(folder, key, torch_device=device, strict_adapter_check="ignore")
        except Exception as error:
            logging.getLogger("handrail").warning("PEFT refused the adapter in %s: %s", folder, error)
            if "size mismatch" in str(error):
                raise HandrailError("it was made for another model, or with another rank") from error
            raise HandrailError(str(error).strip().partition("\n")[0].rstrip(".")) from error
        if report.unexpected_keys or report.missing_keys:
            raise HandrailError("its layers are not this model's, so it was made for another")

    def _detach(self, key: str | None) -> None:
        if self._peft is None or key not in self._peft.peft_config:
            return
        with warnings.catch_warnings(action="ignore"):  # that another adapter has become the active one
            self._peft.delete_adapter(key)
        if not self._peft.peft_config:
            self._peft.unload()
            self._peft = None


def _check_config(config: dict[str, Any]) -> None:
    for option, accepted in _ACCEPTED_VALUES.items():
        if (value := config.get(option)) and value not in accepted:
            raise HandrailError(f"its {option} ({value!r}) is not supported", ErrorCode.UNSUPPORTED)
    for rank in (config.get("r", 8), *(config.get("rank_pattern") or {}).values()):
        if not (isinstance(rank, int) and 1 <= rank <= MAX_RANK):
            raise HandrailError(f"its rank is {rank!r}, not a whole number from 1 to {MAX_RANK}")


def _check_tensors(tensors: StoredTensors, copied_modules: list[str]) -> None:
    own_parts = (".lora_", ".trainable_tokens_delta", *(f"{module}." for module in copied_modules))
    for name, tensor in tensors.items():
        if not any(part in name for part in own_parts):
            raise HandrailError(f"its '{name}' would overwrite the base model", ErrorCode.UNSUPPORTED)
        if not tensor.isfinite().all():
            raise HandrailError(f"'{name}' holds a value that is not finite")

"""Adjusts the arguments of `from_pretrained` and `pipeline`: devices, quantisation and precision."""

import copy
import sys
from typing import Any

from handrail.patches.compat.devices import DeviceMapper
from handrail.patches.compat.fixes import FixLog
from handrail.system import memory

_QUANTISING_OPTIONS = ("load_in_4bit", "load_in_8bit", "bnb_4bit_", "llm_int8_")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def place_devices(args: list[Any], kwargs: dict[str, Any], devices: DeviceMapper) -> None:
    """Libraries act on a device's name before torch sees it, so it is translated for them too."""
    for name in kwargs.keys() & {"device", "device_map", "torch_device"}:
        if isinstance(given := kwargs[name], dict):
            kwargs[name] = {part: devices.place(device) for part, device in given.items()}
        else:
            kwargs[name] = devices.place(given)
    if any(map(devices.is_missing, kwargs.get("max_memory") or ())):
        devices.note()
        kwargs["max_memory"] = None  # its share for the CPU was meant for the overflow only


def fit_weights(args: list[Any], kwargs: dict[str, Any], fixes: FixLog) -> None:
    torch, transformers = sys.modules["torch"], sys.modules["transformers"]
    is_version_4 = transformers.__version__.startswith("4.")
    if not is_version_4:
        _gather_quantising_options(kwargs, transformers, fixes)
    cls, *given = args
    source = given[0] if given else kwargs.get("pretrained_model_name_or_path")
    needed = _fp32_bytes(cls, source, kwargs, torch, follows_config=not is_version_4)
    room = memory.memory_limit_bytes() * memory.SHARE_FOR_WEIGHTS - memory.resident_bytes()
    if needed > room:
        fixes.note(
            f"{cls.__name__} needs {needed / 2**30:.1f} GiB as fp32 and "
            f"{max(room, 0) / 2**30:.1f} GiB are to be had, so it loads as bf16"
        )
        name = "torch_dtype" if is_version_4 and "dtype" not in kwargs else "dtype"
        kwargs.pop("torch_dtype", None)
        kwargs[name] = torch.bfloat16


def _gather_quantising_options(kwargs: dict[str, Any], transformers: Any, fixes: FixLog) -> None:
    options = {name: kwargs.pop(name) for name in list(kwargs) if name.startswith(_QUANTISING_OPTIONS)}
    asked = next((name for name in ("load_in_4bit", "load_in_8bit") if options.get(name)), None)
    if asked:
        if kwargs.get("quantization_config") is not None:
            raise ValueError(f"Pass either {asked}=True or quantization_config, not both.")
        kwargs["quantization_config"] = transformers.BitsAndBytesConfig(**options)
        fixes.note(f"{asked}=True is passed as quantization_config=BitsAndBytesConfig({asked}=True)")
    elif options:
        fixes.note(f"left out {', '.join(options)}, as no quantisation is asked for")


def _fp32_bytes(cls: Any, source: Any, kwargs: dict[str, Any], torch: Any, *, follows_config: bool) -> int:
    """What this load would put in main memory as fp32; 0 if it is another kind of load."""
    goes_to_gpu = kwargs.get("device_map") not in (None, "cpu") and torch.cuda.device_count()
    if goes_to_gpu or any(kwargs.get(name) for name in ("quantization_config", *_QUANTISING_OPTIONS)):
        return 0
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype") or ("auto" if follows_config else None)
    if dtype != "auto" and not _is_fp32(dtype, torch):
        return 0
    try:
        config = kwargs.get("config") or source
        if not hasattr(config, "to_dict"):
            config = cls.config_class.from_pretrained(
                config, **{name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
            )
        stored = vars(config).get("dtype") or vars(config).get("torch_dtype")
        if getattr(config, "quantization_config", None) or (dtype == "auto" and not _is_fp32(stored, torch)):
            return 0
        # An empty model gives the count whatever the files' format, and before any of them is downloaded.
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return 4 * sum(int(weight.numel()) for weight in cls(copy.deepcopy(config)).parameters())
    except Exception:  # the load itself will report what is wrong, or may know a way that this does not
        return 0


def _is_fp32(dtype: Any, torch: Any) -> bool:
    return (dtype or torch.get_default_dtype()) in (torch.float32, "float32", "float")

"""How large a model is, found without downloading its weights."""

import re
from pathlib import Path

from handrail.targets.hub.cache import find_snapshot
from handrail.targets.weight_sizes import WeightSize, measure_folder, type_bytes

_HUB_TIMEOUT_S = 5
_NAMED_SIZE = re.compile(r"(?<![a-z\d.])(?:(\d{1,3})x)?(\d{1,4}(?:\.\d+)?)([bm])(?![a-z\d])", re.IGNORECASE)
_NAMED_QUANTISATION = re.compile(r"4-?bit|awq|gptq|int4|nf4|gguf", re.IGNORECASE)


def measure(source: str) -> WeightSize | None:
    """For a folder or a Hub id."""
    if Path(source).is_absolute():
        return measure_folder(Path(source))
    cached = find_snapshot(source)
    size = measure_folder(cached.folder, "its cached files") if cached else None
    return size or _from_hub(source) or _from_name(source)


def _from_hub(hub_id: str) -> WeightSize | None:
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(hub_id, timeout=_HUB_TIMEOUT_S)
    except Exception:  # which types mean "no network" depends on the Hub client's HTTP library
        return None
    if not (info.safetensors and (counts := info.safetensors.parameters)):
        return None
    stored = sum(count * type_bytes(kind) for kind, count in counts.items())
    is_quantised = bool((info.config or {}).get("quantization_config"))
    total, coded = sum(counts.values()), 0
    floats = {kind: count for kind, count in counts.items() if kind in ("BF16", "F16", "F32")} or counts
    if is_quantised:  # the Hub counts such weights before packing
        stored, coded = min(stored, total), total - sum(floats.values())
    dtype = max(floats, key=floats.__getitem__)
    return WeightSize(total, stored, is_quantised, "the Hub's metadata", dtype, coded=coded)


def _from_name(hub_id: str) -> WeightSize | None:
    found = list(_NAMED_SIZE.finditer(hub_id.rpartition("/")[2]))
    if not found:
        return None
    # A name may also hold a context length, such as 1M.
    counts = {float(m[1] or 1) * float(m[2]) * (1e9 if m[3] in "bB" else 1e6): m[0] for m in found}
    count, is_quantised = max(counts), bool(_NAMED_QUANTISATION.search(hub_id))
    stored, evidence = count * (0.6 if is_quantised else 2), f"the '{counts[count]}' in its name"
    return WeightSize(count, stored, is_quantised, evidence, coded=count * is_quantised)

"""How large a model is, found without downloading its weights."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handrail.hosting.hub import cached_folder

_HUB_TIMEOUT_S = 5
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_NAMED_SIZE = re.compile(r"(?<![a-z\d.])(?:(\d{1,3})x)?(\d{1,4}(?:\.\d+)?)([bm])(?![a-z\d])", re.IGNORECASE)
_NAMED_QUANTISATION = re.compile(r"4-?bit|awq|gptq|int4|nf4|gguf", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Size:
    parameters: float
    stored_bytes: float
    is_quantised: bool  # then it stays as it is stored
    evidence: str  # completes "going by"


def measure(source: str) -> Size | None:
    """For a folder or a Hub id."""
    if Path(source).is_absolute():
        return _from_files(Path(source), "its files")
    cached = cached_folder(source)
    return (cached and _from_files(cached, "its cached files")) or _from_hub(source) or _from_name(source)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _from_files(folder: Path, evidence: str) -> Size | None:
    config = read_config(folder)
    is_half = "16" in str(config.get("dtype") or config.get("torch_dtype"))
    is_quantised = bool(config.get("quantization_config"))
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
            files = [*folder.glob(f"{stem}.{suffix}"), *folder.glob(f"{stem}-*.{suffix}")]
            stored, is_whole = sum(file.stat().st_size for file in files), True
            if (index := folder / f"{stem}.{suffix}.index.json").is_file():
                listing = json.loads(index.read_bytes())
                # A download may have stopped after some of the shards.
                if not (is_whole := set(listing["weight_map"].values()) <= {file.name for file in files}):
                    stored = int(listing["metadata"]["total_size"])
            if stored:
                is_counted = is_whole and suffix == "safetensors"
                count = sum(map(_count_parameters, files)) if is_counted else stored / (2 if is_half else 4)
                return Size(count, stored, is_quantised, evidence)
    return None


def _count_parameters(file: Path) -> int:
    with file.open("rb") as stream:
        header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), _MAX_HEADER_BYTES)))
    return sum(math.prod(entry["shape"]) for name, entry in header.items() if name != "__metadata__")


def _from_hub(hub_id: str) -> Size | None:
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(hub_id, timeout=_HUB_TIMEOUT_S)
    except Exception:  # which types mean "no network" depends on the Hub client's HTTP library
        return None
    if not (info.safetensors and (counts := info.safetensors.parameters)):
        return None
    bits = {kind: int(found[0]) if (found := re.search(r"\d+", kind)) else 8 for kind in counts}
    stored = sum(count * bits[kind] / 8 for kind, count in counts.items())
    is_quantised = bool((info.config or {}).get("quantization_config"))
    if is_quantised:  # the Hub may count such weights before packing
        stored = min(stored, sum(counts.values()))
    return Size(sum(counts.values()), stored, is_quantised, "the Hub's metadata")


def _from_name(hub_id: str) -> Size | None:
    found = list(_NAMED_SIZE.finditer(hub_id.rpartition("/")[2]))
    if not found:
        return None
    # A name may also hold a context length, such as 1M.
    counts = {float(m[1] or 1) * float(m[2]) * (1e9 if m[3] in "bB" else 1e6): m[0] for m in found}
    count, is_quantised = max(counts), bool(_NAMED_QUANTISATION.search(hub_id))
    return Size(
        count, count * (0.6 if is_quantised else 2), is_quantised, f"the '{counts[count]}' in its name"
    )

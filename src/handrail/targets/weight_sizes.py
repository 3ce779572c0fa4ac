"""How much memory a checkpoint's weights will take, from its files' headers and with no torch."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from handrail.core.errors import HandrailError
from handrail.core.specs import Weights
from handrail.targets.weight_files import stored_config, weight_files

Runner = Literal["engine", "fallback", "pipeline"]

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_PICKLED_TYPES = {b"BFloat16": "BF16", b"Half": "F16", b"Float": "F32"}
QUANTISED_BYTES = {Weights.INT8: 8.5 / 8, Weights.INT4: 4.5 / 8, Weights.NF4: 4.5 / 8}  # with their scales
_SMALLER: dict[Runner, tuple[Weights, ...]] = {
    "engine": (Weights.INT8, Weights.INT4),
    "fallback": (Weights.NF4,),
    "pipeline": (),
}


@dataclass(frozen=True, slots=True)
class WeightSize:
    parameters: float
    stored_bytes: float
    is_quantised: bool  # then it stays as it is stored
    evidence: str  # completes "going by"
    dtype: str = "BF16"  # of most of the parameters, as safetensors spells it
    embeddings: int = 0  # parameters of the table of token embeddings
    is_tied: bool = False  # the files hold that table once, though it is the output layer too


def measure_folder(folder: Path, evidence: str = "its files") -> WeightSize | None:
    """None unless every file of the weights is there and readable."""
    counts: Counter[str] = Counter()
    try:
        files = weight_files(folder)
        for file in files:
            counts.update(_count_safetensors(file) if file.suffix == ".safetensors" else _count_pickle(file))
        stored_bytes, dtype = sum(file.stat().st_size for file in files), counts.most_common()[0][0]
    except (HandrailError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    config = stored_config(folder)
    is_tied = bool(config.get("tie_word_embeddings"))
    is_quantised = bool(config.get("quantization_config"))
    return WeightSize(
        counts.total(), stored_bytes, is_quantised, evidence, dtype, _embeddings(config), is_tied
    )


def held_bytes(size: WeightSize, runner: Runner, weights: Weights, *, on_gpu: bool) -> tuple[float, str]:
    """With words for the form. For the engine, `weights` is `Ops.weights`, where AUTO means 16 bits."""
    stored_width = size.stored_bytes / max(size.parameters, 1)
    if size.is_quantised:
        return size.stored_bytes, "as they are stored"
    tables = size.embeddings * (1 if size.is_tied else 2)
    layers = max(size.parameters - tables, 0)
    if runner != "engine":
        width = stored_width if on_gpu else 4
        if weights is Weights.NF4:
            return layers * QUANTISED_BYTES[weights] + tables * width, "as nf4"
        return size.parameters * width, "as they are stored" if on_gpu else "as fp32"
    if weights in QUANTISED_BYTES:
        width, form = QUANTISED_BYTES[weights], f"as {weights.value}"
    elif on_gpu or weights is Weights.AUTO or size.dtype == "BF16":
        width, form = 2, "in 16 bits"
    else:
        width, form = 4, "as fp32"
    # The engine packs an output layer of its own, in no fewer than 8 bits, beside the table as it is stored.
    return layers * width + size.embeddings * (stored_width + max(width, QUANTISED_BYTES[Weights.INT8])), form


def suggest_format(size: WeightSize, runner: Runner, room_bytes: float, *, on_gpu: bool) -> str:
    """What to do about weights that do not fit: the most accurate format that does."""
    for weights in _SMALLER[runner]:
        if (needed := held_bytes(size, runner, weights, on_gpu=on_gpu)[0]) <= room_bytes:
            return f"Serve with --weights {weights.value}, which needs about {gibibytes(needed)}."
    return "Serve a smaller model."


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"


def type_bytes(dtype: str) -> float:
    return int(bits[0]) / 8 if (bits := re.search(r"\d+", dtype)) else 1


def _count_safetensors(file: Path) -> Counter[str]:
    with file.open("rb") as stream:
        header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), _MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    counts: Counter[str] = Counter()
    for entry in header.values():
        counts[entry["dtype"]] += math.prod(entry["shape"])
    return counts


def _count_pickle(file: Path) -> Counter[str]:
    """Its list of tensors comes first, and spells out their types; nothing is unpickled."""
    with file.open("rb") as stream:
        named = re.search(rb"(BFloat16|Half|Float)Storage", stream.read(2**20))
    dtype = _PICKLED_TYPES[named[1]] if named else "F32"
    return Counter({dtype: int(file.stat().st_size / type_bytes(dtype))})


def _embeddings(config: dict[str, Any]) -> int:
    with suppress(KeyError, TypeError, ValueError):
        text = config.get("text_config") or config
        return int(text["vocab_size"]) * int(text["hidden_size"])
    return 0

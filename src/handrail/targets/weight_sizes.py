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
from handrail.targets.quantisation import Quantisation, read_quantisation
from handrail.targets.weight_files import stored_config, weight_files

Runner = Literal["engine", "pipeline"]  # a model on generate() has the engine's layers

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_PICKLED_TYPES = {b"BFloat16": "BF16", b"Half": "F16", b"Float": "F32"}
QUANTISED_BYTES = {Weights.INT8: 8.5 / 8, Weights.INT4: 4.5 / 8, Weights.NF4: 4.5 / 8}  # with their scales
SENSITIVE_END = 8  # under `nf4`, one in so many of the MLPs at each end has a matrix in 8 bits
_KEPT_BYTES = 5 / 8  # a 4-bit code with a float32 scale for each 32
_CODED = "coded"  # in place of a type
_DESCRIBES_CODES = re.compile(r"(_scale(_inv|s)?|_zero_point|_shape|g_idx|\.qzeros|\.scales)$|\.weight\.")


@dataclass(frozen=True, slots=True)
class WeightSize:
    parameters: float
    stored_bytes: float
    is_quantised: bool
    evidence: str  # completes "going by"
    dtype: str = "BF16"  # of most of the parameters, as safetensors spells it
    embeddings: int = 0  # parameters of the table of token embeddings
    is_tied: bool = False  # the files hold that table once, though it is the output layer too
    quantisation: Quantisation | None = None  # if the engine reads it
    coded: float = 0  # the parameters that are stored as its codes
    sensitive: int = 0  # at most so many of the layers' take 8 bits under `nf4`


def measure_folder(folder: Path, evidence: str = "its files") -> WeightSize | None:
    """None unless every file of the weights is there and readable."""
    counts: Counter[str] = Counter()
    config = stored_config(folder)
    quantisation = find_quantisation(config)
    try:
        files = weight_files(folder)
        for file in files:
            is_safe = file.suffix == ".safetensors"
            counts.update(_count_safetensors(file, quantisation) if is_safe else _count_pickle(file))
        stored_bytes, parameters = sum(file.stat().st_size for file in files), counts.total()
        coded, dtype = counts.pop(_CODED, 0), counts.most_common()[0][0]
    except (HandrailError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    is_quantised, is_tied = bool(config.get("quantization_config")), bool(config.get("tie_word_embeddings"))
    stored = parameters, stored_bytes, is_quantised, evidence, dtype
    return WeightSize(*stored, _embeddings(config), is_tied, quantisation, coded, _sensitive(config))


def find_quantisation(config: dict[str, Any]) -> Quantisation | None:
    with suppress(HandrailError):
        return read_quantisation(config)
    return None


def held_bytes(size: WeightSize, runner: Runner, weights: Weights, *, on_gpu: bool) -> tuple[float, str]:
    """With words for the form. For the engine, `weights` is `Ops.weights`, where AUTO means 16 bits."""
    method = size.quantisation.method if size.quantisation else None
    # transformers has no kernels for these on a CPU.
    is_unpacked = runner == "engine" or (method in ("fp8", "compressed-tensors", "mxfp4") and not on_gpu)
    if size.is_quantised and not (method and is_unpacked):
        return size.stored_bytes, "as they are stored"
    stored_width = type_bytes(size.dtype) if method else size.stored_bytes / max(size.parameters, 1)
    tables = size.embeddings * (1 if size.is_tied else 2)
    layers = max(size.parameters - tables, 0)
    if runner != "engine" and weights in QUANTISED_BYTES and not on_gpu:
        packed = max(size.parameters - size.embeddings, 0) * QUANTISED_BYTES[weights]
        if size.dtype == "F32":  # its matrices are packed straight from the mapped files
            return packed + size.embeddings * 4, f"as {weights.value}"
        return packed + size.parameters * 4, f"while they pass through fp32 to {weights.value}"
    if runner != "engine":
        width = stored_width if on_gpu else 4
        return size.parameters * width, "as they are stored" if on_gpu else "as fp32"
    keeps_codes = size.quantisation is not None and size.quantisation.keeps_four_bits
    if weights in QUANTISED_BYTES:
        width, form = QUANTISED_BYTES[weights], f"as {weights.value}"
    elif on_gpu or (weights is Weights.AUTO and not keeps_codes) or size.dtype == "BF16":
        width, form = 2, "in 16 bits"
    else:
        width, form = 4, "as fp32"
    coded, coded_width = min(size.coded, layers), width
    if keeps_codes and weights not in QUANTISED_BYTES:
        coded_width, form = _KEPT_BYTES, "in their own 4 bits"
    elif coded and weights is Weights.EXACT and not on_gpu:  # a code times its scale outgrows bfloat16
        coded_width, form = 4, "as fp32"
    # The engine packs an output layer of its own, in no fewer than 8 bits, beside the table as it is stored.
    both_tables = size.embeddings * (stored_width + max(width, QUANTISED_BYTES[Weights.INT8]))
    wider = min(size.sensitive, layers) if weights is Weights.NF4 and method != "bitsandbytes" else 0
    added = wider * (QUANTISED_BYTES[Weights.INT8] - width)
    return coded * coded_width + (layers - coded) * width + added + both_tables, form


def suggest_format(size: WeightSize, runner: Runner, room_bytes: float, *, on_gpu: bool) -> str:
    """What to do about weights that do not fit: the most accurate format that does."""
    for weights in (Weights.INT8, Weights.INT4) if runner == "engine" else ():
        if (needed := held_bytes(size, runner, weights, on_gpu=on_gpu)[0]) <= room_bytes:
            return f"Serve with --weights {weights.value}, which needs about {gibibytes(needed)}."
    return "Serve a smaller model."


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"


def type_bytes(dtype: str) -> float:
    return int(bits[0]) / 8 if (bits := re.search(r"\d+", dtype)) else 1


def _count_safetensors(file: Path, quantisation: Quantisation | None) -> Counter[str]:
    with file.open("rb") as stream:
        header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), _MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    counts: Counter[str] = Counter()
    for name, entry in header.items():
        dtype, count = entry["dtype"], math.prod(entry["shape"])
        if quantisation and _DESCRIBES_CODES.search(name):
            continue
        # bitsandbytes may call its bytes any type, but always stores one column.
        if quantisation and (
            dtype in ("I32", "U8") or (name.endswith(".weight") and entry["shape"][1:] == [1])
        ):
            counts[_CODED] += int(count * 8 * type_bytes(dtype)) // quantisation.bits
        else:
            counts[_CODED if quantisation and type_bytes(dtype) == 1 else dtype] += count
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


def _sensitive(config: dict[str, Any]) -> int:
    """The products for queries, keys and values, the second of the MLPs at either end, and the last MLP."""
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        text = config.get("text_config") or config
        width, heads = int(text["hidden_size"]), int(text["num_attention_heads"])
        all_heads = heads + 2 * int(text.get("num_key_value_heads") or heads)
        depth, size = int(text["num_hidden_layers"]), int(text.get("head_dim") or width // heads)
        inner = int(text.get("intermediate_size") or 0)
        of_mlps = 2 * (depth // SENSITIVE_END) + 2 if depth >= SENSITIVE_END else 0
        return width * (depth * all_heads * size + of_mlps * inner)
    return 0

"""What a checkpoint's quantization_config means for the engine, found with no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError

_Settings = Mapping[str, Any]
_GROUP = 32  # the kernels take one scale for a multiple of so many inputs
_COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized"),
)


@dataclass(frozen=True, slots=True)
class Quantisation:
    method: str
    bits: int  # of a code; the fewest, where layers differ
    keeps_four_bits: bool = False  # otherwise its matrices are unpacked to floats
    block: tuple[int, int] | None = None  # the outputs and inputs of a scale, where the last may have fewer
    zero_offset: int = 0  # what the stored zero points lack


def read_quantisation(config: Mapping[str, Any]) -> Quantisation | None:
    """One that the engine would not read faithfully is refused, with the code UNSUPPORTED."""
    settings = config.get("quantization_config")
    if settings is None:
        return None
    try:
        # Early versions of transformers wrote no method, as there was only this one.
        is_early = "load_in_4bit" in settings or "load_in_8bit" in settings
        method = settings.get("quant_method", "bitsandbytes" if is_early else "an unnamed method")
        method = getattr(method, "value", method)  # a live model's config holds an enum
        if method not in _READERS:
            raise _refusal(method)
        return _READERS[method](settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _refusal(f"settings in an unknown form ({error!r})") from error


def _refusal(found: str) -> HandrailError:
    message = f"This model's quantization_config names {found}, which the engine does not read."
    return HandrailError(message, ErrorCode.UNSUPPORTED)


def _bitsandbytes(settings: _Settings) -> Quantisation:
    if settings.get("load_in_8bit"):
        # Its results depend on how it splits outliers from each batch, not on its weights alone.
        raise _refusal("bitsandbytes' LLM.int8")
    if not settings.get("load_in_4bit"):
        raise _refusal("bitsandbytes with neither load_in_4bit nor load_in_8bit")
    if (kind := settings.get("bnb_4bit_quant_type", "fp4")) not in ("nf4", "fp4"):
        raise _refusal(f"bitsandbytes' {kind}")
    return Quantisation("bitsandbytes", 4, keeps_four_bits=True)


def _fp8(settings: _Settings) -> Quantisation:
    return Quantisation("fp8", 8, block=_pair(settings.get("weight_block_size")))


def _awq(settings: _Settings) -> Quantisation:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if settings.get("backend") == "llm-awq":
        layout = "llm-awq"
    if layout != "gemm":
        raise _refusal(f"AWQ in the layout {layout}")
    if (bits := settings.get("bits", 4)) != 4:
        raise _refusal(f"AWQ in {bits} bits")
    return Quantisation("awq", 4)


def _gptq(settings: _Settings) -> Quantisation:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise _refusal(f"GPTQ in the layout {layout}")
    for option in ("is_marlin_format", "adapter", "rotation"):
        if settings.get(option):
            raise _refusal(f"GPTQ with {option}")
    if (bits := settings["bits"]) not in (2, 3, 4, 8):
        raise _refusal(f"GPTQ in {bits} bits")
    group = settings.get("group_size", 128)  # -1: a whole row
    is_reordered = settings.get("desc_act") and group > 0 and not settings.get("static_groups")
    fits = bits < 4 or (bits == 4 and settings.get("sym", True))
    keeps = fits and not is_reordered and not settings.get("dynamic") and max(group, 0) % _GROUP == 0
    return Quantisation("gptq", bits, keeps, (1, group) if group > 0 else None, int(layout == "gptq"))


def _compressed_tensors(settings: _Settings) -> Quantisation:
    if settings.get("transform_config"):
        raise _refusal("compressed-tensors with transforms")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refusal(f"compressed-tensors in the format {sparsity}")
    schemes, keeps = [], True
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        if (layout := group.get("format") or settings.get("format")) not in _COMPRESSED_FORMATS:
            raise _refusal(f"compressed-tensors in the format {layout}")
        if (bits := weights.get("num_bits", 8)) not in (4, 8):  # its versions pack other sizes differently
            raise _refusal(f"compressed-tensors in {bits} bits")
        is_reordered = weights.get("actorder") in (True, "group", "dynamic")
        is_aligned = max(weights.get("group_size") or 0, 0) % _GROUP == 0
        keeps &= bits == 4 and weights.get("symmetric", True) and is_aligned and not is_reordered
        schemes.append(weights)
    if len(blocks := {_pair(one.get("block_structure")) for one in schemes} - {None}) > 1:
        raise _refusal("compressed-tensors with blocks of several sizes")
    bits = min((one.get("num_bits", 8) for one in schemes), default=8)
    return Quantisation("compressed-tensors", bits, keeps and bool(schemes), next(iter(blocks), None))


def _pair(block: Any) -> tuple[int, int] | None:
    if block is None:
        return None
    outputs, inputs = map(int, block)
    if min(outputs, inputs) < 1:
        raise ValueError(block)
    return outputs, inputs


_READERS: dict[str, Callable[[_Settings], Quantisation]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": lambda _: Quantisation("mxfp4", 4, keeps_four_bits=True),
}

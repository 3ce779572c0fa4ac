"""Checkpoints that were published quantised. Reading one needs none of its makers' libraries."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.checkpoint_files import LazyTensors, is_from_files, reader_of
from handrail.engine.models.quantised import bitsandbytes, layouts
from handrail.engine.models.quantised.readers import ExpertsReader, QuantisedReader, read_experts, read_matrix
from handrail.engine.ops.matrices import Matrix
from handrail.targets.quantisation import Quantisation, read_quantisation

__all__ = ["QuantisedReader", "check_quantisation", "read_experts", "read_matrix", "unpack"]

_Result = TypeVar("_Result")
# Beside a quantised weight, these say how to round activations, which the engine does in its own way.
_APART_FROM_WEIGHT = re.compile(r"bias|(input|output|activation|[qkv]+)_\w*(scale|zero_point)\w*")


@dataclass(frozen=True, slots=True)
class _StoredLayout:
    """The names of a weight's tensors, and the weight's own, are one stem with these endings."""

    markers: tuple[str, ...]  # any of them shows that there is such a weight
    others: tuple[str, ...]
    read: Callable[[layouts.Parts, Quantisation], Matrix] | None  # None: MXFP4's experts
    weight: str = ""


_LAYOUTS = {
    "bitsandbytes": _StoredLayout(bitsandbytes.MARKERS, bitsandbytes.PARTS, bitsandbytes.read_four_bits),
    "fp8": _StoredLayout(("_scale_inv", "_scale"), ("",), layouts.read_fp8),
    "compressed-tensors": _StoredLayout(
        ("_packed", "_scale"),
        ("", "_zero_point", "_shape", "_g_idx", "_global_scale"),
        layouts.read_compressed,
    ),
    "gptq": _StoredLayout((".qweight",), (".qzeros", ".scales", ".g_idx"), layouts.read_gptq, ".weight"),
    "awq": _StoredLayout((".qweight",), (".qzeros", ".scales"), layouts.read_awq, ".weight"),
    "mxfp4": _StoredLayout(("_blocks",), ("_scales",), None),
}


def check_quantisation(config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint's matrices stay in four bits. One that `unpack` cannot read is refused."""
    quantisation = read_quantisation(config)
    return quantisation is not None and quantisation.keeps_four_bits


def unpack(config: Mapping[str, Any], stored: Mapping[str, Tensor]) -> LazyTensors:
    """Each quantised weight as floats, under the name that it had before. `read_matrix` keeps its codes."""
    # A live model has no such config, but its layers may be those of bitsandbytes.
    quantisation = read_quantisation(config) or Quantisation("bitsandbytes", 4)
    layout = _LAYOUTS[quantisation.method]
    rest = {name: reader_of(stored, name) for name in stored}
    readers: dict[str, Callable[[], Tensor]] = {}
    for stem in _find_stems(layout, stored):
        name, endings = stem + layout.weight, (*layout.markers, *layout.others)
        parts = LazyTensors({end: rest.pop(stem + end) for end in endings if stem + end in rest})
        if layout.read is None:
            readers[name] = ExpertsReader(
                partial(_naming, name, layouts.open_mxfp4, parts), is_transposed=True
            )
        else:
            readers[name] = QuantisedReader(partial(_naming, name, layout.read, parts, quantisation))
    for name, read in rest.items():
        layer, _, part = name.rpartition(".")
        # AWQ gives some activation functions `scales` to divide by.
        is_unknown = f"{layer}.weight" in readers and not _APART_FROM_WEIGHT.fullmatch(part)
        if is_unknown or (part == "scales" and quantisation.method == "awq"):
            raise _unsupported(f"it does not apply '{name}'")
        rest[name] = partial(_read_plain, name, read)
    return LazyTensors(rest | readers, from_files=is_from_files(stored))


def _find_stems(layout: _StoredLayout, stored: Mapping[str, Tensor]) -> list[str]:
    """A model's own parameter may end in `_scale` too, but has no weight of the shorter name beside it."""
    stems = {
        name.removesuffix(marker): None
        for name in stored
        for marker in layout.markers
        if name.endswith(marker) and (marker != "_scale" or name.removesuffix(marker) in stored)
    }
    return list(stems)


def _read_plain(name: str, read: Callable[[], Tensor]) -> Tensor:
    tensor = read()
    if tensor.is_floating_point() and tensor.itemsize == 1:
        raise _unsupported(f"it finds no scales for '{name}', which is {tensor.dtype}")
    return tensor


def _naming(name: str, read: Callable[..., _Result], *arguments: Any) -> _Result:
    try:
        return read(*arguments)
    except KeyError as error:
        raise HandrailError(f"The quantised weight '{name}' lacks its {error}.") from None
    except (ValueError, TypeError, IndexError, ZeroDivisionError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise HandrailError(f"The quantised weight '{name}' is damaged: {error}.") from None


def _unsupported(reason: str) -> HandrailError:
    return HandrailError(f"The engine does not read this quantisation: {reason}.", ErrorCode.UNSUPPORTED)

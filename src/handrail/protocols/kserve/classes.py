"""Triton's classification extension: an output's highest values, each as `value:index[:label]`."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.limits import MAX_CLASSES
from handrail.core.signature import Signature
from handrail.core.tensors import BF16, BYTES, Tensor, pack_strings
from handrail.protocols.kserve.values import SLICE_ELEMENTS, unpack_numbers


def classify(result: TensorResult, class_counts: Mapping[str, int], signature: Signature) -> TensorResult:
    """Replace each output that has a count with that many of its classes. A count of 0 asks for none."""
    if not class_counts:
        return result
    outputs = (
        _top_classes(tensor, count, signature) if (count := class_counts.get(tensor.name)) else tensor
        for tensor in result.outputs
    )
    return replace(result, outputs=tuple(outputs))


def _top_classes(tensor: Tensor, count: int, signature: Signature) -> Tensor:
    if tensor.datatype in (BYTES, "BOOL", BF16):
        raise HandrailError(f"The output '{tensor.name}' is {tensor.datatype}, which cannot be classified.")
    if count < 0:
        raise HandrailError(f"The classification of '{tensor.name}' must be a count, not {count}.")
    batch_shape = tensor.shape[:1] if signature.max_batch_size else ()
    width = math.prod(tensor.shape[len(batch_shape) :])
    if (total := math.prod(batch_shape) * min(count, width)) > MAX_CLASSES:
        raise HandrailError(
            f"The output '{tensor.name}' would have {total} classes; the limit is {MAX_CLASSES}."
        )
    rows = (_rank(tensor, start, width, count) for start in range(0, tensor.element_count, width or 1))
    labels = signature.outputs[tensor.name].labels
    classes = (_describe(score, index, labels) for row in rows for score, index in row)
    return Tensor(tensor.name, BYTES, (*batch_shape, min(count, width)), pack_strings(classes))


def _rank(tensor: Tensor, start: int, width: int, count: int) -> list[tuple[float, int]]:
    """The highest scores of one row, with their indices. A wide row is read in slices."""
    best: list[tuple[float, int]] = []
    for at in range(0, width, SLICE_ELEMENTS):
        scores = unpack_numbers(tensor, start + at, min(width - at, SLICE_ELEMENTS))
        best += [(scores[index], at + index) for index in _highest(scores, count)]
        if at:
            best = [best[place] for place in _highest([score for score, _ in best], count)]
    return best


def _highest(scores: Sequence[float], count: int) -> list[int]:
    """Ties go to the lower index. NaN comes last: left as it is, it would disorder the others."""
    if any(map(math.isnan, scores)):
        scores = [-math.inf if math.isnan(score) else score for score in scores]
    return heapq.nlargest(count, range(len(scores)), key=scores.__getitem__)


def _describe(score: float, index: int, labels: Sequence[str]) -> bytes:
    text = f"{score:f}:{index}" if isinstance(score, float) else f"{score}:{index}"
    return (f"{text}:{labels[index]}" if index < len(labels) and labels[index] else text).encode()

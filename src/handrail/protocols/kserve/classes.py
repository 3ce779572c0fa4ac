"""Triton's classification extension: an output's highest values, each as `value:index[:label]`."""

import heapq
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.signature import Signature
from handrail.core.tensors import BF16, BYTES, ELEMENT_FORMATS, Tensor, pack_strings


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
    rows = struct.iter_unpack(f"<{width}{ELEMENT_FORMATS[tensor.datatype]}", tensor.data) if width else ()
    labels = signature.outputs[tensor.name].labels
    classes = (_describe(row[index], index, labels) for row in rows for index in _highest(row, count))
    return Tensor(tensor.name, BYTES, (*batch_shape, min(count, width)), pack_strings(classes))


def _highest(scores: Sequence[float], count: int) -> list[int]:
    """Ties go to the lower index. NaN comes last: left as it is, it would disorder the others."""
    if any(map(math.isnan, scores)):
        scores = [-math.inf if math.isnan(score) else score for score in scores]
    return heapq.nlargest(count, range(len(scores)), key=scores.__getitem__)


def _describe(score: float, index: int, labels: Sequence[str]) -> bytes:
    text = f"{score:f}:{index}" if isinstance(score, float) else f"{score}:{index}"
    return (f"{text}:{labels[index]}" if index < len(labels) and labels[index] else text).encode()

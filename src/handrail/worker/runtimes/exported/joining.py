"""Joins the inputs of several requests into those of one run, and splits its outputs again."""

import logging
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from handrail.core.errors import ErrorCode, HandrailError
from handrail.worker.runtimes.exported.arrays import Array, Arrays, datatype_of
from triton_python_backend_utils._datatypes import DTYPES


class BatchJoiner:
    def __init__(self, config: dict[str, Any], *, may_join: bool, must_join: bool) -> None:
        self._name = config["name"]
        self._may_join, self._must_join = may_join, must_join
        self._has_rows = config["max_batch_size"] > 0
        self._ragged = {entry["name"] for entry in config["input"] if entry["allow_ragged_batch"]}
        self._batch_inputs = config["batch_input"]
        self._scattered = {
            name: entry["source_input"][0]
            for entry in config["batch_output"]
            for name in entry["target_name"]
        }

    def layout(self, inputs: Arrays) -> object:
        """Requests can be joined if this is equal."""
        if not self._may_join:
            return object()
        return frozenset(
            (name, () if name in self._ragged else one.shape[1:]) for name, one in inputs.items()
        )

    def join(self, requests: Sequence[Arrays]) -> Arrays:
        """The results are new arrays, so a model that writes into them spoils no second try."""
        joined = {}
        for name, first in requests[0].items():
            arrays = [request[name] for request in requests]
            if name in self._ragged:
                joined[name] = np.concatenate(arrays, axis=None)
            else:
                joined[name] = np.concatenate(arrays) if self._has_rows else first.copy()
        for entry in self._batch_inputs:
            values = _describe(entry["kind"], [request[entry["source_input"][0]] for request in requests])
            joined |= {name: np.array(values, DTYPES[datatype_of(entry)]) for name in entry["target_name"]}
        return joined

    def split(self, outputs: Arrays, requests: Sequence[Arrays]) -> list[Arrays]:
        parts = {name: self._split(name, output, requests) for name, output in outputs.items()}
        return [{name: own[index] for name, own in parts.items()} for index in range(len(requests))]

    def _split(self, name: str, output: Array, requests: Sequence[Arrays]) -> list[Array]:
        if source := self._scattered.get(name):
            sources = [request[source] for request in requests]
            parts = _cut(name, output.ravel(), [one.size for one in sources], f"elements of '{source}'")
            return [part.reshape(one.shape) for part, one in zip(parts, sources, strict=True)]
        if not self._has_rows:
            return [output]
        rows = [next(map(len, request.values()), 1) for request in requests]
        if output.shape[:1] != (sum(rows),) and not self._must_join:
            self._stop_joining(name)
            if len(requests) == 1:
                return [output]
        return _cut(name, output, rows, "rows of the batch")

    def _stop_joining(self, output_name: str) -> None:
        """For good, as a later batch's count of boxes, say, may equal its rows by chance."""
        if self._may_join:
            self._may_join = False
            message = (
                "The first axis of the output '%s' is not the batch, so '%s' now runs each request alone."
            )
            logging.getLogger("handrail").warning(message, output_name, self._name)


def _cut(name: str, output: Array, lengths: list[int], unit: str) -> list[Array]:
    if output.shape[:1] != (sum(lengths),):
        shape = list(output.shape)
        message = f"The output '{name}' has the shape {shape}, which does not fit the {sum(lengths)} {unit}."
        raise HandrailError(message, ErrorCode.USER_CODE)
    return [output[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def _describe(kind: str, sources: list[Array]) -> list[Any]:
    """A `batch_input`, which tells a model where each request lies in a ragged input."""
    sizes = [source.size for source in sources]
    shapes = [source.shape[1:] for source in sources for _ in source]
    match kind:
        case "BATCH_ELEMENT_COUNT":
            return sizes
        case "BATCH_ACCUMULATED_ELEMENT_COUNT":
            return list(accumulate(sizes))
        case "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
            return list(accumulate(sizes, initial=0))
        case "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
            return [0] * max(sizes)
        case "BATCH_ITEM_SHAPE":
            return shapes
    return [size for shape in shapes for size in shape]  # BATCH_ITEM_SHAPE_FLATTEN

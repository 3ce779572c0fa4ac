"""The tensors of one request that lie in shared memory, and their way into and out of the front."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.requests import Parameters, TensorRequest
from handrail.core.tensors import Tensor
from handrail.protocols.http import body_too_large
from handrail.protocols.kserve.regions import ClientRegions, SharedRegion
from handrail.protocols.offload import offload


@dataclass(frozen=True, slots=True)
class TensorPlacement:
    region: str
    offset: int
    byte_size: int

    def describe(self, written: Tensor) -> Parameters:
        return {
            "shared_memory_region": self.region,
            "shared_memory_offset": self.offset,
            "shared_memory_byte_size": len(written.data),
        }


@dataclass(frozen=True, slots=True)
class TensorPlacements:
    inputs: dict[int, TensorPlacement]  # by position; until they are read, those tensors have no data
    outputs: dict[str, TensorPlacement]


def read_placement(name: str, parameters: Mapping[str, object]) -> TensorPlacement | None:
    region, offset, size = (
        parameters.get(f"shared_memory_{key}") for key in ("region", "offset", "byte_size")
    )
    if region is None and offset is None and size is None:
        return None
    offset = 0 if offset is None else offset
    if not (isinstance(region, str) and type(offset) is int and type(size) is int and min(offset, size) >= 0):
        raise HandrailError(
            f"The tensor '{name}' needs both shared_memory_region and shared_memory_byte_size; "
            "its size and any shared_memory_offset are integers of at least 0."
        )
    if parameters.get("classification"):
        raise HandrailError(f"The output '{name}' cannot have both classification and shared memory.")
    return TensorPlacement(region, offset, size)


class SharedTensors:
    """Every placement is checked against its region here, before the model is asked."""

    def __init__(self, placements: TensorPlacements, regions: ClientRegions) -> None:
        self._inputs = {at: (_locate(one, regions), one) for at, one in placements.inputs.items()}
        self._outputs = {name: (_locate(one, regions), one) for name, one in placements.outputs.items()}
        self._written: set[str] = set()
        self.input_bytes = sum(one.byte_size for one in placements.inputs.values())
        if self.input_bytes > regions.server.max_input_bytes:
            raise body_too_large(regions.server.max_input_bytes, "sum of the inputs in shared memory")

    async def read_inputs(self, request: TensorRequest) -> TensorRequest:
        """They are copied, so the client cannot change them after they have been checked."""
        inputs = list(request.inputs)
        for at, (region, place) in self._inputs.items():
            data = await offload(self.input_bytes, region.read, place.offset, place.byte_size)
            inputs[at] = replace(inputs[at], data=data)
        return replace(request, inputs=tuple(inputs))

    async def write_outputs(self, result: TensorResult) -> None:
        """Nothing is written unless all of them fit."""
        due = [(one, *self._outputs[one.name]) for one in result.outputs if one.name in self._outputs]
        for tensor, _, place in due:
            if len(tensor.data) > place.byte_size:
                raise HandrailError(
                    f"The output '{tensor.name}' has {len(tensor.data)} bytes, "
                    f"and its shared_memory_byte_size is {place.byte_size}."
                )
            if tensor.name in self._written:
                message = f"A second response would overwrite the output '{tensor.name}' in shared memory."
                raise HandrailError(message)
        total_bytes = sum(len(tensor.data) for tensor, _, _ in due)
        for tensor, region, place in due:
            self._written.add(tensor.name)
            await offload(total_bytes, region.write, place.offset, tensor.data)


def _locate(place: TensorPlacement, regions: ClientRegions) -> SharedRegion:
    region = regions.find(place.region)
    if place.offset + place.byte_size > region.byte_size:
        raise HandrailError(
            f"The shared memory region '{region.name}' has {region.byte_size} bytes, "
            f"not {place.byte_size} bytes at offset {place.offset}."
        )
    return region

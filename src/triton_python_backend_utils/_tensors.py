"""A named NumPy array, and its passage to and from the wire layout. Works with NumPy 1 and 2."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.core import tensors as wire
from triton_python_backend_utils._errors import TritonModelException, unsupported

_DTYPES = {name: np.dtype(np.dtype(f"<{letter}").str) for name, letter in wire.ELEMENT_FORMATS.items()}
_DATATYPES = {(dtype.kind, dtype.itemsize): name for name, dtype in _DTYPES.items()}
_STRING_KINDS = "OSUT"  # objects, fixed-width bytes, fixed-width text, and NumPy 2's variable-width text


class Tensor:
    def __init__(self, name: str, array: NDArray[Any]) -> None:
        if not isinstance(name, str) or not isinstance(array, np.ndarray):
            given = f"{type(name).__name__} and {type(array).__name__}"
            raise TypeError(f"Tensor takes a name and a NumPy array, not {given}.")
        if not name:
            raise TritonModelException("A tensor's name must not be empty.")
        if array.dtype.kind in _STRING_KINDS:
            data = wire.pack_strings(map(_as_bytes, array.ravel().tolist()))
            self._array, self._wire = array, wire.Tensor(name, wire.BYTES, array.shape, data)
        elif datatype := _DATATYPES.get((array.dtype.kind, array.dtype.itemsize)):
            self._array = np.asarray(array, _DTYPES[datatype], order="C")
            self._wire = wire.Tensor(name, datatype, array.shape, self._array.ravel().view(np.uint8).data)
        else:
            raise TritonModelException(f"The tensor '{name}' has dtype {array.dtype}, which Triton lacks.")

    def name(self) -> str:
        return self._wire.name

    def shape(self) -> list[int]:
        return list(self._wire.shape)

    def as_numpy(self) -> NDArray[Any]:
        return self._array

    def is_cpu(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Tensor {self.name()!r}: {self._wire.datatype} {self.shape()}>"

    to_dlpack = unsupported("DLPack (Tensor.to_dlpack); use as_numpy()")
    from_dlpack = unsupported("DLPack (Tensor.from_dlpack); build the Tensor from a NumPy array")
    __dlpack__ = __dlpack_device__ = unsupported("DLPack (Tensor.__dlpack__); use as_numpy()")
    triton_dtype = unsupported("Tensor.triton_dtype; use as_numpy().dtype")


def to_wire(tensor: Tensor) -> wire.Tensor:
    """Numbers share the array's memory; strings are as they were when the tensor was made."""
    return tensor._wire


def from_wire(source: wire.Tensor) -> Tensor:
    if source.datatype != wire.BYTES:
        # Models edit inputs in place and hand them to frameworks, so they must be writable and aligned.
        numbers = np.require(np.frombuffer(source.data, _DTYPES[source.datatype]), requirements=["W", "A"])
        return Tensor(source.name, numbers.reshape(source.shape))
    # The constructor is passed over, as it would pack the strings again.
    tensor = Tensor.__new__(Tensor)
    tensor._array = np.array(wire.unpack_strings(source), dtype=object).reshape(source.shape)
    tensor._wire = source
    return tensor


def _as_bytes(item: object) -> bytes:
    return item if isinstance(item, bytes) else str(item).encode()

"""A named array, and its passage to and from the wire layout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.core import tensors as wire
from handrail.core.records import Buffer
from triton_python_backend_utils import _dlpack
from triton_python_backend_utils._datatypes import DATATYPES, DTYPES, STRING_KINDS, TYPE_CODES, pack_array
from triton_python_backend_utils._errors import TritonModelException
from triton_python_backend_utils._text import as_text

_STORED_DTYPES = {**DTYPES, wire.BF16: DTYPES["UINT16"]}  # NumPy lacks BF16, so it keeps the bits


class Tensor:
    def __init__(self, name: str | bytes, array: NDArray[Any]) -> None:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"Tensor takes a name and a NumPy array, not {type(array).__name__}.")
        self._name = _checked_name(name)
        self._strings: Buffer | None = None  # packed when the tensor is made, as in Triton
        if array.dtype.kind in STRING_KINDS:
            self._array, self._datatype, self._strings = array, wire.BYTES, pack_array(array)
        elif datatype := DATATYPES.get((array.dtype.kind, array.dtype.itemsize)):
            self._array, self._datatype = np.asarray(array, DTYPES[datatype], order="C"), datatype
        else:
            raise TritonModelException(
                f"The tensor '{self._name}' has dtype {array.dtype}, which Triton lacks."
            )

    @staticmethod
    def from_dlpack(name: str | bytes, dlpack: object) -> "Tensor":
        """Takes a capsule, or an object with `__dlpack__`."""
        if isinstance(dlpack, np.ndarray):
            return Tensor(name, dlpack)
        if not _dlpack.is_on_host(dlpack):
            return _DeviceTensor(name, _dlpack.adopt_device_array(dlpack))
        array, datatype = _dlpack.to_array(dlpack)
        return _assemble(_checked_name(name), datatype, np.asarray(array, order="C"))

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return TYPE_CODES[self._datatype]

    def is_cpu(self) -> bool:
        return True

    def as_numpy(self) -> NDArray[Any]:
        if self._datatype == wire.BF16:
            raise TritonModelException(
                "Tensor dtype is BF16 and cannot be converted to NumPy. "
                "Use to_dlpack() and from_dlpack() instead."
            )
        return self._array

    def to_dlpack(self) -> object:
        return self.__dlpack__()

    def __dlpack__(self, stream: object = None) -> object:
        if self._datatype == wire.BYTES:
            raise TritonModelException("DLPack does not have support for string tensors.")
        return _dlpack.to_capsule(self._array, self._datatype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU_DEVICE

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r}: {self._datatype} {self.shape()}>"


class _DeviceTensor(Tensor):
    """Stays in GPU memory, as a framework's array, until it is sent."""

    def __init__(self, name: str | bytes, device_array: Any) -> None:
        self._name = _checked_name(name)
        self._array = device_array
        self._datatype = _dlpack.datatype_of(device_array.__dlpack__())

    def is_cpu(self) -> bool:
        return False

    def as_numpy(self) -> NDArray[Any]:
        raise TritonModelException("Tensor is stored in GPU and cannot be converted to NumPy.")

    def __dlpack__(self, stream: Any = None) -> object:
        return self._array.__dlpack__(stream=stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


def checked_tensors(tensors: Any) -> list[Tensor]:
    checked = list(tensors)
    for tensor in checked:
        if not isinstance(tensor, Tensor):
            raise TritonModelException(f"Expected a list of Tensors, but it holds {type(tensor).__name__}.")
    return checked


def to_wire(tensor: Tensor) -> wire.Tensor:
    """Numbers share the array's memory; strings are as they were when the tensor was made."""
    if isinstance(tensor, _DeviceTensor):
        tensor = Tensor.from_dlpack(tensor._name, _dlpack.copy_to_host(tensor._array))
    data = tensor._array.ravel().view(np.uint8).data if tensor._strings is None else tensor._strings
    return wire.Tensor(tensor._name, tensor._datatype, tensor._array.shape, data)


def from_wire(source: wire.Tensor) -> Tensor:
    if source.datatype == wire.BYTES:
        strings = np.array(wire.unpack_strings(source), dtype=object)
        return _assemble(source.name, wire.BYTES, strings.reshape(source.shape), source.data)
    numbers = np.frombuffer(source.data, _STORED_DTYPES[source.datatype]).reshape(source.shape)
    # Models edit inputs in place and hand them to frameworks, so they must be writable and aligned.
    return _assemble(source.name, source.datatype, numbers if numbers.flags.behaved else numbers.copy())


def _assemble(name: str, datatype: str, array: NDArray[Any], strings: Buffer | None = None) -> Tensor:
    """A tensor of parts that need none of the constructor's checking and packing."""
    tensor = Tensor.__new__(Tensor)
    tensor._name, tensor._datatype, tensor._array, tensor._strings = name, datatype, array, strings
    return tensor


def _checked_name(name: str | bytes) -> str:
    if not (text := as_text(name, "A tensor's name")):
        raise TritonModelException("Tensor name cannot be an empty string.")
    return text

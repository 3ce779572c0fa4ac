"""DLPack capsules to and from NumPy arrays, sharing their memory.

NumPy does the exchange and owns the lifetimes. It has no BF16, and before 1.25 no bool in DLPack, so those
two pass through it as unsigned integers, and the type in the capsule is rewritten on the way.
"""

import ctypes
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.core.tensors import BF16
from triton_python_backend_utils._datatypes import DATATYPES, DTYPES
from triton_python_backend_utils._errors import TritonModelException

CPU_DEVICE = (1, 0)

_HOST_DEVICE_TYPES = (1, 3, 11)  # plain memory, and memory pinned by CUDA or ROCm
_UNSIGNED_CODE = 1
_KINDS = {0: "i", _UNSIGNED_CODE: "u", 2: "f", 6: "b"}
_DISGUISED_CODES = {BF16: 4, "BOOL": 6}
_CAPSULE_NAME = b"dltensor"  # its consumer renames it

# Prototypes of our own, since the attributes of ctypes.pythonapi's functions are shared by every library.
_CAPSULE_ARGUMENTS = (ctypes.py_object, ctypes.c_char_p)
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, *_CAPSULE_ARGUMENTS)(("PyCapsule_IsValid", ctypes.pythonapi))
_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_CAPSULE_ARGUMENTS)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


@dataclass(frozen=True, slots=True)
class _Offer:
    """NumPy takes no bare capsule."""

    capsule: object

    def __dlpack__(self, **options: object) -> object:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU_DEVICE


def is_on_host(source: Any) -> bool:
    if hasattr(source, "__dlpack_device__"):
        return source.__dlpack_device__()[0] in _HOST_DEVICE_TYPES
    return _header(source).device_type in _HOST_DEVICE_TYPES


def to_capsule(array: NDArray[Any], datatype: str) -> object:
    writable = array if array.flags.writeable else array.copy()  # a capsule cannot say "read-only"
    if datatype not in _DISGUISED_CODES:
        return writable.__dlpack__()
    capsule = writable.view(f"u{array.itemsize}").__dlpack__()
    _header(capsule).code = _DISGUISED_CODES[datatype]
    return capsule


def to_array(source: Any) -> tuple[NDArray[Any], str]:
    """The elements and the datatype of a capsule, or of an object that makes one, in host memory."""
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    datatype = datatype_of(capsule)
    if datatype in _DISGUISED_CODES:
        _header(capsule).code = _UNSIGNED_CODE
    array = np.from_dlpack(_Offer(capsule))  # type: ignore[arg-type]
    # NumPy makes whatever comes from a capsule read-only, and models edit their arrays in place.
    layout = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    holder = SimpleNamespace(__array_interface__=layout, owner=array)
    writable = np.asarray(holder) if array.size else array.copy()
    return writable.view(DTYPES.get(datatype, array.dtype)), datatype


def datatype_of(capsule: object) -> str:
    header = _header(capsule)
    if (header.code, header.bits, header.lanes) == (_DISGUISED_CODES[BF16], 16, 1):
        return BF16
    datatype = DATATYPES.get((_KINDS.get(header.code, ""), header.bits // 8))
    if datatype is None or header.lanes != 1:
        raise TritonModelException(
            f"Triton has no datatype for DLPack's type {header.code} of {header.bits} bits."
        )
    return datatype


def adopt_device_array(source: object) -> Any:
    """GPU memory as an array of a framework that the model has imported, which can copy it to the host."""
    if framework := sys.modules.get("torch") or sys.modules.get("cupy"):
        return framework.from_dlpack(source)
    raise TritonModelException(
        "A GPU tensor needs torch or cupy to be imported; or copy it to the CPU first."
    )


def copy_to_host(device_array: Any) -> object:
    return device_array.cpu() if hasattr(device_array, "cpu") else device_array.get()


def _header(capsule: object) -> _Header:
    if not _is_capsule(capsule, _CAPSULE_NAME):
        given = type(capsule).__name__
        raise TritonModelException(
            f"Expected an unused DLPack capsule or an object with __dlpack__, not {given}."
        )
    return _Header.from_address(_address(capsule, _CAPSULE_NAME))

"""Triton's datatypes beside NumPy's, and the wire form of strings. Works with NumPy 1 and 2."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.core.tensors import BF16, BYTES, ELEMENT_FORMATS, pack_strings

_INTEGERS = [f"{sign}INT{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)]
_NUMBERS = ["BOOL", *_INTEGERS, "FP16", "FP32", "FP64"]

TYPE_CODES = {name: code for code, name in enumerate([*_NUMBERS, BYTES, BF16], start=1)}

# By way of `.str`: on Linux the letter "q" alone gives np.longlong, which is not np.int64.
DTYPES = {name: np.dtype(np.dtype(f"<{ELEMENT_FORMATS[name]}").str) for name in _NUMBERS}
DATATYPES: dict[tuple[str, int], str] = {(one.kind, one.itemsize): name for name, one in DTYPES.items()}
STRING_KINDS = "OSUT"  # objects, fixed-width bytes, fixed-width text, and NumPy 2's variable-width text

TRITON_STRING_TO_NUMPY: dict[str, type] = {
    **{f"TYPE_{name}": dtype.type for name, dtype in DTYPES.items()},
    "TYPE_BOOL": bool,
    "TYPE_STRING": np.object_,
}
_TYPES_BY_CODE = dict(enumerate(TRITON_STRING_TO_NUMPY.values(), start=1))


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return _TYPES_BY_CODE.get(data_type)


def numpy_to_triton_type(data_type: object) -> int | None:
    known = [*_TYPES_BY_CODE.items(), (TYPE_CODES["BOOL"], np.bool_), (TYPE_CODES[BYTES], np.bytes_)]
    return next((code for code, numpy_type in known if data_type == numpy_type), None)


def pack_array(array: NDArray[Any]) -> bytes:
    items = array.ravel().tolist()
    return pack_strings([item if isinstance(item, bytes) else str(item).encode() for item in items])


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes | tuple[()] | None:
    if input_tensor.size == 0:
        return ()
    return pack_array(input_tensor) if input_tensor.dtype.kind in STRING_KINDS else None


def deserialize_bytes_tensor(encoded_tensor: bytes) -> NDArray[np.object_]:
    data, elements, end = bytes(encoded_tensor), [], 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        elements.append(data[start:end])
    if end != len(data):
        raise ValueError("The last element of the BYTES tensor is cut short.")
    return np.array(elements, dtype=object)

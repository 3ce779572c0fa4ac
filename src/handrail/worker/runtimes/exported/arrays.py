"""Tensors as NumPy arrays. Strings are objects of `str`, and BF16 is held as its bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.core.errors import HandrailError
from handrail.core.tensors import BF16, BYTES, Tensor, unpack_strings
from triton_python_backend_utils._datatypes import DTYPES, pack_array

Array = NDArray[Any]
Arrays = dict[str, Array]

_DTYPES = {**DTYPES, BF16: DTYPES["UINT16"]}


def datatype_of(entry: dict[str, Any]) -> str:
    """Of a config's tensor, in KServe's spelling."""
    return BYTES if entry["data_type"] == "TYPE_STRING" else str(entry["data_type"]).removeprefix("TYPE_")


def to_array(tensor: Tensor) -> Array:
    """Numbers share the tensor's memory, and may be read-only."""
    if tensor.datatype != BYTES:
        return np.frombuffer(tensor.data, _DTYPES[tensor.datatype]).reshape(tensor.shape)
    try:
        return np.array([one.decode() for one in unpack_strings(tensor)], object).reshape(tensor.shape)
    except UnicodeDecodeError:
        raise HandrailError(f"The strings of '{tensor.name}' must be UTF-8 for this model.") from None


def to_tensor(name: str, datatype: str, array: Array) -> Tensor:
    data = pack_array(array) if datatype == BYTES else array.ravel().view(np.uint8).data
    return Tensor(name, datatype, array.shape, data)

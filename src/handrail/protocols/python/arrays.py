"""NumPy arrays for a Triton model. The model itself checks their names, types and shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.model import ModelInfo
from handrail.core.requests import TensorRequest
from handrail.core.tensors import BF16, BYTES, ELEMENT_FORMATS, Tensor, pack_strings, unpack_strings
from handrail.protocols.generation.fields import Strict, convert
from handrail.protocols.kserve.bodies import check_parameters
from handrail.protocols.python.values import check_options

# By way of `.str`, which gives np.int64 where the letter alone would give np.longlong.
_DTYPES = {name: np.dtype(np.dtype(f"<{letter}").str) for name, letter in ELEMENT_FORMATS.items()}
_STRING_KINDS = "OSUT"


class TensorOptions(Strict):
    outputs: tuple[str, ...] = ()
    parameters: dict[str, Any] | None = None
    version: int | None = None


def read_tensor_options(options: dict[str, Any]) -> TensorOptions:
    check_options(options, TensorOptions.__struct_fields__, "A Triton model")
    return convert(options, TensorOptions)


def read_tensor_request(info: ModelInfo, inputs: object, options: TensorOptions) -> TensorRequest:
    declared = {name: spec.datatype for name, spec in info.signature.inputs.items()} if info.signature else {}
    if not (isinstance(inputs, Mapping) and all(isinstance(name, str) for name in inputs)):
        raise HandrailError(f"'{info.name}' takes a dict of arrays by name: {', '.join(declared) or 'none'}.")
    tensors = tuple(_to_tensor(name, value, declared.get(name, "")) for name, value in inputs.items())
    parameters = check_parameters(options.parameters or {})
    return TensorRequest(tensors, options.outputs, parameters=parameters, takes_stream=True)


def arrays_of(result: TensorResult) -> dict[str, NDArray[Any]]:
    return {tensor.name: _to_array(tensor).reshape(tensor.shape) for tensor in result.outputs}


def _to_tensor(name: str, value: object, due: str) -> Tensor:
    """An array keeps its type. Python's own values have none, and take the one that is due."""
    try:
        array = np.asarray(value) if hasattr(value, "dtype") else _from_python(value, due)
    except ArithmeticError as error:
        raise HandrailError(f"The input '{name}' holds a number that does not fit {due}.") from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise HandrailError(f"The input '{name}' is not an array: {error}") from error
    if array.dtype.kind == "O" and due not in (BYTES, ""):
        raise HandrailError(f"The input '{name}' holds Python objects; the model takes {due}.")
    if array.dtype.kind in _STRING_KINDS:
        return Tensor(name, BYTES, array.shape, pack_strings(_encode(name, one) for one in array.flat))
    layout = (array.dtype.kind, array.dtype.itemsize)  # in either byte order
    if due == BF16 and layout == ("f", 4):
        return Tensor(name, BF16, array.shape, _round_to_bf16(array.astype(np.float32)).tobytes())
    for datatype, dtype in _DTYPES.items():
        if (dtype.kind, dtype.itemsize) == layout:
            return Tensor(name, datatype, array.shape, array.astype(dtype, copy=False).tobytes())
    raise HandrailError(f"The input '{name}' has dtype {array.dtype}, which Triton lacks.")


def _from_python(value: object, due: str) -> NDArray[Any]:
    """Values of another kind, such as fractions for integers, are left for the model to refuse."""
    if due == BYTES:
        return np.asarray(value, object)
    array = np.asarray(value)
    dtype = _DTYPES.get("FP32" if due == BF16 else due, array.dtype)
    if not array.size:
        return array.astype(dtype)
    if dtype.kind == "f" and array.dtype.kind in "iuf":
        with np.errstate(over="raise"):
            return array.astype(dtype)
    if dtype.kind in "iu" and (integers := _as_integers(value, array)) is not None:
        bounds = np.iinfo(dtype)
        if not bounds.min <= int(integers.min()) <= int(integers.max()) <= bounds.max:
            raise OverflowError
        return integers.astype(dtype)
    return array


def _as_integers(value: object, array: NDArray[Any]) -> NDArray[Any] | None:
    """NumPy makes floats or objects of a list of integers if one of them passes int64."""
    if array.dtype.kind in "iu":
        return array
    exact = np.asarray(value, object)
    return exact if all(type(one) is int for one in exact.flat) else None


def _encode(name: str, element: object) -> bytes:
    if not isinstance(element, str | bytes):
        raise HandrailError(f"The input '{name}' holds {type(element).__name__} where a string is due.")
    try:
        return element.encode() if isinstance(element, str) else element
    except UnicodeEncodeError as error:
        raise HandrailError(f"The input '{name}' holds half a surrogate pair, which is not text.") from error


def _round_to_bf16(array: NDArray[Any]) -> NDArray[Any]:
    """To the nearest, and a tie to the even one. A NaN's bits could carry over into its sign."""
    bits = np.where(np.isnan(array), np.float32("nan"), array).ravel().view(np.uint32)
    rounded: NDArray[Any] = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return rounded.astype("<u2")


def _to_array(tensor: Tensor) -> NDArray[Any]:
    if tensor.datatype == BYTES:
        return np.array(unpack_strings(tensor), object)
    if tensor.datatype == BF16:
        return (np.frombuffer(tensor.data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(tensor.data, _DTYPES[tensor.datatype]).copy()  # the caller may write to it

"""A tensor's elements as JSON values, and back. Nothing is cast or wrapped round to make it fit."""

import math
import struct
from itertools import chain
from typing import Any

from handrail.core.errors import HandrailError
from handrail.core.tensors import BYTES, ELEMENT_FORMATS, Tensor, pack_strings, unpack_strings

_JSON_TYPE_NAMES = {
    bool: "a boolean",
    int: "an integer",
    float: "a decimal number",
    str: "a string",
    list: "unevenly nested lists",
    dict: "an object",
    type(None): "null",
}


def pack_values(name: str, datatype: str, shape: tuple[int, ...], values: list[Any]) -> Tensor:
    """`values` may be flat or nested; only their number has to agree with the shape."""
    subject = f"The input '{name}'"
    if datatype == "FP16":
        raise HandrailError(f"{subject} is FP16, which JSON cannot carry; send it as binary data.")
    while (types := set(map(type, values))) == {list}:
        values = list(chain.from_iterable(values))
    if foreign := types - _json_types(datatype):
        found = min(_JSON_TYPE_NAMES[kind] for kind in foreign)
        raise HandrailError(f"{subject} is {datatype}, but its data holds {found}.")
    if len(values) != (count := math.prod(shape)):
        raise HandrailError(f"{subject} has {len(values)} values; shape {list(shape)} needs {count}.")
    try:
        if datatype == BYTES:
            return Tensor(name, datatype, shape, pack_strings(map(str.encode, values)))
        return Tensor(name, datatype, shape, struct.pack(f"<{count}{ELEMENT_FORMATS[datatype]}", *values))
    except UnicodeEncodeError as error:
        raise HandrailError(f"{subject} holds half a surrogate pair, which is not text.") from error
    except (struct.error, OverflowError) as error:
        raise HandrailError(f"{subject} holds a value outside the range of {datatype}.") from error


def unpack_values(tensor: Tensor) -> list[Any]:
    """Always flat."""
    advice = "which JSON cannot carry; ask for it as binary data."
    if tensor.datatype == "FP16":
        raise HandrailError(f"The output '{tensor.name}' is FP16, {advice}")
    if tensor.datatype != BYTES:
        return list(struct.unpack(f"<{tensor.element_count}{ELEMENT_FORMATS[tensor.datatype]}", tensor.data))
    try:
        return [element.decode() for element in unpack_strings(tensor)]
    except UnicodeDecodeError as error:
        raise HandrailError(f"The output '{tensor.name}' has bytes that are not UTF-8, {advice}") from error


def _json_types(datatype: str) -> set[type]:
    if datatype.startswith("FP"):
        return {int, float}
    return {{BYTES: str, "BOOL": bool}.get(datatype, int)}

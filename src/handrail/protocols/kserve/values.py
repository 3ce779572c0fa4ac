"""A tensor's elements as JSON values, and back. Nothing is cast or wrapped round to make it fit.

Both directions go a slice at a time. One call into C holds the GIL until it returns, so a whole large
tensor would stop the event loop even from another thread.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import msgspec

from handrail.core.errors import HandrailError
from handrail.core.tensors import (
    BINARY_ONLY,
    BYTES,
    ELEMENT_BYTES,
    ELEMENT_FORMATS,
    Tensor,
    iterate_strings,
    pack_strings,
)
from handrail.protocols.kserve.json_text import encode_json
from handrail.protocols.kserve.long_lists import LongList, Values

SLICE_ELEMENTS = 2**15
_GAP = msgspec.Raw(b"\0")  # no JSON holds this byte
_JSON_TYPES: dict[str, set[type]] = {BYTES: {str}, "BOOL": {bool}, "FP32": {int, float}, "FP64": {int, float}}
_JSON_TYPE_NAMES = {
    bool: "a boolean",
    int: "an integer",
    float: "a decimal number",
    str: "a string",
    list: "unevenly nested lists",
    dict: "an object",
    type(None): "null",
}


def pack_values(name: str, datatype: str, shape: tuple[int, ...], values: Values) -> Tensor:
    """`values` may be flat or nested; only their number has to agree with the shape."""
    if datatype in BINARY_ONLY:
        message = f"The input '{name}' is {datatype}, which JSON cannot carry; send it as binary data."
        raise HandrailError(message)
    if isinstance(values, LongList):
        _check_count(name, shape, values.count)
        return Tensor(name, datatype, shape, _pack_long(name, datatype, values))
    if values and type(values[0]) is list:
        values, _ = _flatten(values)
    if len(values) <= SLICE_ELEMENTS:
        data = _pack(name, datatype, values)
    else:
        starts = range(0, len(values), SLICE_ELEMENTS)
        data = b"".join([_pack(name, datatype, values[start : start + SLICE_ELEMENTS]) for start in starts])
    _check_count(name, shape, len(values))
    return Tensor(name, datatype, shape, data)


def encode_values(tensor: Tensor, long_lists: list[list[bytes]]) -> msgspec.Raw | list[str]:
    """Every element, in one flat list for msgspec. A long one goes to `long_lists`, and leaves a gap."""
    advice = "which JSON cannot carry; ask for it as binary data."
    if tensor.datatype in BINARY_ONLY:
        raise HandrailError(f"The output '{tensor.name}' is {tensor.datatype}, {advice}")
    try:
        if len(tensor.data) > SLICE_ELEMENTS and tensor.element_count > 1:
            first, *others = [b"," + encode_json(values)[1:-1] for values in _unpack(tensor)]
            long_lists.append([b"[", first[1:], *others, b"]"])
            return _GAP
        if tensor.datatype == BYTES:
            return [*map(bytes.decode, iterate_strings(tensor))]
        return msgspec.Raw(encode_json(unpack_numbers(tensor, 0, tensor.element_count)))
    except UnicodeDecodeError as error:
        raise HandrailError(f"The output '{tensor.name}' has bytes that are not UTF-8, {advice}") from error


def fill_gaps(document: bytes, long_lists: list[list[bytes]]) -> bytes:
    """By one join, which is the one way to copy hundreds of megabytes without the GIL."""
    first, *others = document.split(bytes(_GAP))
    return b"".join(chain([first], *([*one, after] for one, after in zip(long_lists, others, strict=True))))


def _check_count(name: str, shape: tuple[int, ...], count: int) -> None:
    if count != (due := math.prod(shape)):
        raise HandrailError(f"The input '{name}' has {count} values; shape {list(shape)} needs {due}.")


def _flatten(values: list[Any]) -> tuple[list[Any], int]:
    """With the number of levels that it took away."""
    levels = 0
    while values and {list}.issuperset(map(type, values)):
        values, levels = list(chain.from_iterable(values)), levels + 1
    return values, levels


def _pack_long(name: str, datatype: str, slices: LongList) -> bytearray:
    data, deepest, filled_levels = bytearray(), 0, set()
    for nested in slices:
        values, levels = _flatten(nested)
        data += _pack(name, datatype, values)
        deepest = max(deepest, levels)
        if values:
            filled_levels.add(levels)
    if filled_levels - {deepest}:
        raise HandrailError(f"The input '{name}' is {datatype}, but its data holds {_JSON_TYPE_NAMES[list]}.")
    return data


def _pack(name: str, datatype: str, values: list[Any]) -> bytes:
    if not (allowed := _JSON_TYPES.get(datatype) or {int}).issuperset(map(type, values)):
        found = min(_JSON_TYPE_NAMES[kind] for kind in set(map(type, values)) - allowed)
        raise HandrailError(f"The input '{name}' is {datatype}, but its data holds {found}.")
    try:
        if datatype == BYTES:
            return pack_strings(map(str.encode, values))
        return struct.pack(f"<{len(values)}{ELEMENT_FORMATS[datatype]}", *values)
    except UnicodeEncodeError as error:
        raise HandrailError(f"The input '{name}' holds half a surrogate pair, which is not text.") from error
    except (struct.error, OverflowError) as error:
        raise HandrailError(f"The input '{name}' holds a value outside the range of {datatype}.") from error


def _unpack(tensor: Tensor) -> Iterator[Sequence[object]]:
    count = tensor.element_count
    if tensor.datatype == BYTES:
        texts = map(bytes.decode, iterate_strings(tensor))
        while some := list(islice(texts, SLICE_ELEMENTS)):
            yield some
        return
    for start in range(0, count, SLICE_ELEMENTS):
        yield unpack_numbers(tensor, start, min(count - start, SLICE_ELEMENTS))


def unpack_numbers(tensor: Tensor, start: int, count: int) -> Sequence[float]:
    offset = start * ELEMENT_BYTES[tensor.datatype]
    return struct.unpack_from(f"<{count}{ELEMENT_FORMATS[tensor.datatype]}", tensor.data, offset)

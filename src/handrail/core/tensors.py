"""Named tensors in KServe's wire layout, so that no process needs NumPy to pass one on."""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from handrail.core.errors import HandrailError
from handrail.core.records import Buffer, record

BYTES = "BYTES"
BF16 = "BF16"  # passed on as raw bytes, as neither `struct` nor NumPy can read it
BINARY_ONLY = ("FP16", BF16)  # KServe's JSON does not carry these

# Every other datatype, with the format of one element. `struct` and NumPy read these letters alike.
ELEMENT_FORMATS = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}

# Of every datatype but BYTES.
ELEMENT_BYTES = {name: struct.calcsize(f"<{letter}") for name, letter in ELEMENT_FORMATS.items()} | {BF16: 2}

_LENGTH = struct.Struct("<I")


@record
@dataclass(slots=True)
class Tensor:
    name: str
    datatype: str  # KServe's spelling: "FP32", "BYTES"
    shape: tuple[int, ...]
    data: Buffer  # row-major and little-endian; a BYTES element is a 4-byte length, then its bytes

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)


def zeros(name: str, datatype: str, shape: tuple[int, ...]) -> Tensor:
    """For BYTES, these are empty strings."""
    return Tensor(name, datatype, shape, bytes(math.prod(shape) * ELEMENT_BYTES.get(datatype, _LENGTH.size)))


def pack_strings(elements: Iterable[bytes]) -> bytes:
    data = bytearray()
    for element in elements:
        data += _LENGTH.pack(len(element))
        data += element
    return bytes(data)


def unpack_strings(tensor: Tensor) -> list[bytes]:
    return list(iterate_strings(tensor))


def iterate_strings(tensor: Tensor) -> Iterator[bytes]:
    """The elements of a BYTES tensor. This walk is also the check of its lengths against its shape."""
    data = bytes(tensor.data)
    missing, end, size = math.prod(tensor.shape), 0, len(data)
    while missing and (start := end + 4) <= size:
        end = start + _LENGTH.unpack_from(data, end)[0]
        yield data[start:end]
        missing -= 1
    if missing or end != size:
        raise HandrailError(
            f"The {len(data)} bytes of '{tensor.name}' do not fill the shape {list(tensor.shape)} "
            "with BYTES elements, each a 4-byte little-endian length and then that many bytes."
        )

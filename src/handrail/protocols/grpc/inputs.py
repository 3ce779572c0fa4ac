"""The tensors of a ModelInferRequest. Those of a large message are never given to protobuf whole."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from handrail.core.errors import HandrailError
from handrail.core.records import Buffer
from handrail.core.tensors import BYTES, ELEMENT_BYTES, Tensor, pack_strings
from handrail.protocols.grpc import wire
from handrail.protocols.kserve.values import pack_values
from handrail.protocols.offload import offload
from handrail.schemas.messages import message_class

_Request = message_class("ModelInferRequest")
_Contents = message_class("InferTensorContents")
_INPUTS, _RAW_INPUT_CONTENTS, _CONTENTS = 5, 7, 5  # the fields' numbers
_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    BYTES: "bytes_contents",
}
_MAX_RANK = 32
_PLAIN_BYTES = 2**11  # a message with no more structure than this is taken apart in a millisecond


class InferMessage(msgspec.Struct):
    message: Any
    raw_contents: Sequence[Buffer]
    parsed_bytes: int  # all but the raw contents, which need no work
    typed_contents: list[list[memoryview]] | None = None  # of each input, if they are not in `message`
    unpacked_bytes: int = 0  # the most that those come to: a byte on the wire may be eight in a tensor


async def decode_infer(data: Buffer) -> InferMessage:
    if len(data) <= wire.SLICE_BYTES:
        message = wire.decode(_Request, data)
        return InferMessage(message, message.raw_input_contents[:], len(data))
    try:
        if wire.structure_bytes(view := memoryview(data), _Request.DESCRIPTOR, _PLAIN_BYTES) <= _PLAIN_BYTES:
            return _take_apart(view)
        await offload(len(data), wire.check_structure, view, _Request.DESCRIPTOR)
        return await offload(len(data), _take_apart, view)
    except DecodeError as error:
        raise wire.malformed(_Request) from error


def _take_apart(data: memoryview) -> InferMessage:
    rest: list[Buffer] = []
    raw: list[Buffer] = []
    typed: list[list[memoryview]] = []
    for number, whole, payload in wire.split_fields(data):
        if payload is None or number not in (_INPUTS, _RAW_INPUT_CONTENTS):
            rest.append(whole)
        elif number == _RAW_INPUT_CONTENTS:
            raw.append(payload)
        else:
            fields = list(wire.split_fields(payload))
            typed.append([inner for key, _, inner in fields if key == _CONTENTS and inner])
            rest += wire.delimit(_INPUTS, [field for key, field, _ in fields if key != _CONTENTS])
    message: Any = _Request.FromString(b"".join(rest))
    unpacked_bytes = sum(map(_unpacked_bytes, message.inputs, typed))
    return InferMessage(message, raw, len(data) - sum(map(len, raw)), typed, unpacked_bytes)


def _unpacked_bytes(entry: Any, typed: list[memoryview]) -> int:
    count: int = min(abs(math.prod(entry.shape[:_MAX_RANK])), sum(map(len, typed)))
    return count * ELEMENT_BYTES.get(entry.datatype, 4)


def read_inputs(
    received: InferMessage, entries: list[Any], shared: Collection[int] = ()
) -> tuple[Tensor, ...]:
    """`shared`: the positions of those in shared memory, which have no raw contents and are left empty."""
    blobs, typed, tensors = received.raw_contents, received.typed_contents, []
    if blobs and len(blobs) != (due := len(entries) - len(shared)):
        raise HandrailError(f"The request has {due} inputs, but {len(blobs)} raw_input_contents.")
    unread = iter(blobs)
    for index, entry in enumerate(entries):
        slices = _decode_slices(typed[index]) if typed else _contents_of(entry)
        if not (blobs or index in shared):
            tensors.append(_read_contents(entry, slices))
        elif slices and any(contents.ListFields() for contents in slices):
            other = "its shared_memory_region" if index in shared else "raw_input_contents"
            raise HandrailError(f"The input '{entry.name}' has contents, beside {other}.")
        else:
            data = b"" if index in shared else next(unread)
            tensors.append(Tensor(entry.name, entry.datatype, _read_shape(entry), data))
    return tuple(tensors)


def _contents_of(entry: Any) -> Iterable[Any]:
    return [entry.contents] if entry.HasField("contents") else []


def _decode_slices(typed: list[memoryview]) -> Iterable[Any]:
    try:
        for data in typed:
            for piece in wire.slice_repeated(data, _Contents.DESCRIPTOR):
                yield _Contents.FromString(bytes(piece))
    except DecodeError as error:
        raise wire.malformed(_Request) from error


def _read_contents(entry: Any, slices: Iterable[Any]) -> Tensor:
    name, datatype, shape = entry.name, entry.datatype, _read_shape(entry)
    subject = f"The input '{name}' is {datatype}"
    if not (field := _CONTENTS_FIELDS.get(datatype)):
        raise HandrailError(f"{subject}, which has no typed contents; send it in raw_input_contents.")
    data, count, needed = bytearray(), 0, math.prod(shape)
    for contents in slices:
        for given, _ in contents.ListFields():
            if given.name != field:
                raise HandrailError(f"{subject}, so its values belong in {field} and not in {given.name}.")
        count += len(values := getattr(contents, field))
        if count <= needed and datatype == BYTES:
            data += pack_strings(values)
        elif count <= needed:
            data += pack_values(name, datatype, (len(values),), values[:]).data
    if count != needed:
        raise HandrailError(f"The input '{name}' has {count} values; shape {list(shape)} needs {needed}.")
    return Tensor(name, datatype, shape, data)


def _read_shape(entry: Any) -> tuple[int, ...]:
    if len(sizes := entry.shape) > _MAX_RANK:
        raise HandrailError(f"The input '{entry.name}' has more than {_MAX_RANK} dimensions.")
    shape = tuple(sizes[:])
    if shape and min(shape) < 0:
        raise HandrailError(f"The input '{entry.name}' has a negative size in its shape {list(shape)}.")
    return shape

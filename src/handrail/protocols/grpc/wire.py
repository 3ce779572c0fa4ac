"""Messages to and from bytes.

protobuf holds the GIL for a whole message, copies its data, and makes an object of every two bytes that
spell an empty one. So a large message is walked here first, and its tensors stay apart from the rest.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError, EncodeError, Message

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.records import Buffer

MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's own limit
SLICE_BYTES = 2**16  # protobuf parses this much in a millisecond, whatever it holds

_MAX_STRUCTURE_BYTES = 2**20
_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # of the other two


def decode(kind: type[Message], data: Buffer) -> Any:
    try:
        if len(data) > SLICE_BYTES:
            check_structure(memoryview(data), kind.DESCRIPTOR)
        return kind.FromString(data)  # type: ignore[arg-type]
    except DecodeError as error:
        raise malformed(kind) from error


def malformed(kind: type[Message]) -> HandrailError:
    return HandrailError(f"The message is not a valid {kind.DESCRIPTOR.name}.")


def check_structure(data: memoryview, descriptor: Any) -> None:
    if structure_bytes(data, descriptor, _MAX_STRUCTURE_BYTES) > _MAX_STRUCTURE_BYTES:
        raise HandrailError("The message holds more than 1 MiB besides its text and its tensors' data.")


def structure_bytes(data: memoryview, descriptor: Any, enough_bytes: int) -> int:
    """Of everything but text and tensors' data. The count stops once it is past `enough_bytes`."""
    total = 0
    for number, whole, payload in split_fields(data):
        total += len(whole) - len(payload or b"")
        if payload and (field := descriptor.fields_by_number.get(number)):
            if field.type not in (field.TYPE_MESSAGE, field.TYPE_STRING, field.TYPE_BYTES):
                total += len(payload)
            elif field.message_type and field.message_type.name != "InferTensorContents":
                total += structure_bytes(payload, field.message_type, enough_bytes - total)
        if total > enough_bytes:
            break
    return total


def split_fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each field's number, all of its bytes, and those after its length if it has one."""
    start = 0
    while start < len(data):
        tag, end = _read_varint(data, start)
        payload = None
        if (wire_type := tag & 7) == _DELIMITED:
            size, end = _read_varint(data, end)
            payload = data[end : end + size]
            end += size
        elif wire_type == _VARINT:
            end = _read_varint(data, end)[1]
        else:
            end += _FIXED_BYTES.get(wire_type, len(data))
        if end > len(data):
            raise DecodeError
        yield tag >> 3, data[start:end], payload
        start = end


def slice_repeated(data: memoryview, descriptor: Any) -> Iterator[Buffer]:
    """Cuts a message of repeated scalars into short ones, which hold the same values in the same order."""
    start = end = 0
    for number, whole, payload in split_fields(data):
        if payload and len(payload) > SLICE_BYTES:
            yield data[start:end]
            yield from _slice_field(descriptor.fields_by_number.get(number), payload)
            start = end + len(whole)
        elif end - start > SLICE_BYTES:
            yield data[start:end]
            start = end
        end += len(whole)
    yield data[start:]


def _slice_field(field: Any, payload: memoryview) -> Iterator[bytes]:
    start = 0
    while field and start < len(payload):
        end = len(payload) if field.type == field.TYPE_BYTES else min(start + SLICE_BYTES, len(payload))
        if field.type not in (field.TYPE_BYTES, field.TYPE_FLOAT, field.TYPE_DOUBLE):
            end = _read_varint(payload, end - 1)[1]
        yield b"".join(delimit(field.number, [payload[start:end]]))
        start = end


def encode(message: Message, tail: Iterable[Buffer] = ()) -> list[Buffer]:
    """The message in parts. `tail` holds more of its fields, from `delimit`."""
    try:
        parts = [message.SerializeToString(), *tail]
        if sum(map(len, parts)) <= MAX_MESSAGE_BYTES:
            return parts
    except EncodeError:
        pass
    raise HandrailError("The response is larger than gRPC's limit of 2 GiB.", ErrorCode.TOO_LARGE)


def delimit(number: int, parts: list[Buffer]) -> list[Buffer]:
    """A field of bytes or a nested message, with nothing copied."""
    return [_varint(number << 3 | _DELIMITED) + _varint(sum(map(len, parts))), *parts]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([128 | number % 128]) + _varint(number // 128)


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while start < len(data) and shift < 70:
        value |= (data[start] & 127) << shift
        if data[start] < 128:
            return value, start + 1
        start, shift = start + 1, shift + 7
    raise DecodeError

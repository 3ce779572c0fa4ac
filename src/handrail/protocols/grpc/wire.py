"""Messages to and from bytes. gRPC could do this itself, but would answer a failure with a traceback."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.message import DecodeError, EncodeError, Message

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.records import Buffer

MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's own limit
_RAW_OUTPUT_TAG = bytes([6 << 3 | 2])  # the field's number, and the wire type of bytes


def decode(kind: type[Message], data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise HandrailError(f"The message is not a valid {kind.DESCRIPTOR.name}.") from error


def encode(message: Message, raw_outputs: Iterable[Buffer] = ()) -> bytes:
    """A ModelInferResponse may have its raw_output_contents apart, which protobuf would copy often."""
    try:
        parts: list[Buffer] = [message.SerializeToString()]
        for data in raw_outputs:
            parts += (_RAW_OUTPUT_TAG, _varint(len(data)), data)
        if sum(map(len, parts)) <= MAX_MESSAGE_BYTES:
            return b"".join(parts)
    except EncodeError:
        pass
    raise HandrailError("The response is larger than gRPC's limit of 2 GiB.", ErrorCode.TOO_LARGE)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([128 | number % 128]) + _varint(number // 128)

"""Messages to and from bytes. gRPC could do this itself, but would answer a failure with a traceback."""

from typing import Any

from google.protobuf.message import DecodeError, EncodeError, Message

from handrail.core.errors import ErrorCode, HandrailError

MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's own limit


def decode(kind: type[Message], data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise HandrailError(f"The message is not a valid {kind.DESCRIPTOR.name}.") from error


def encode(message: Message) -> bytes:
    try:
        if len(data := message.SerializeToString()) <= MAX_MESSAGE_BYTES:
            return data
    except EncodeError:
        pass
    raise HandrailError("The response is larger than gRPC's limit of 2 GiB.", ErrorCode.TOO_LARGE)

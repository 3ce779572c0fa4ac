"""Turns records into bytes for another process, and back.

A packet is two lengths, a JSON outline, then every buffer in the order of the outline. Buffers are never
escaped or parsed, and decoding builds only types marked with `@record`, so a packet cannot run code.
Sequences come back as tuples, and buffers as views of the packet.
"""

import dataclasses
import io
import json
import struct
from collections.abc import Iterator
from enum import Enum
from typing import Any, TypeVar

Buffer = bytes | bytearray | memoryview
PREFIX = struct.Struct("<QQ")  # bytes of outline, bytes of buffers
MAX_PACKET_BYTES = 2**36

_T = TypeVar("_T", bound=type)
_SCALARS = frozenset([str, int, float, bool, type(None)])
_LARGEST_JOINED_BYTES = 2**16  # above this, a copy costs more than another write
_write_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_read_json = json.JSONDecoder().raw_decode

# Filled while modules are imported, and constant from then on.
_types_by_name: dict[str, type] = {}
_fields_by_type: dict[type, tuple[str, ...]] = {}


class CorruptPacketError(Exception):
    """The bytes are not a packet, so nothing after them can be trusted either."""


def record(cls: _T) -> _T:
    """Let a dataclass or an enum cross a process boundary."""
    assert cls.__name__ not in _types_by_name, f"two records are named {cls.__name__}"
    _types_by_name[cls.__name__] = cls
    is_enum = issubclass(cls, Enum)
    _fields_by_type[cls] = ("value",) if is_enum else tuple(field.name for field in dataclasses.fields(cls))
    return cls


def encode(value: object) -> bytes:
    return b"".join(encode_parts(value))


def encode_parts(value: object) -> list[Buffer]:
    """A packet in pieces. Large buffers are among them uncopied, and must not change until they are sent."""
    buffers: list[memoryview] = []
    outline = _write_json(_flatten(value, buffers)).encode()
    buffer_bytes = sum(map(len, buffers))
    parts: list[Buffer] = [PREFIX.pack(len(outline), buffer_bytes) + outline, *buffers]
    return parts if buffer_bytes > _LARGEST_JOINED_BYTES else [b"".join(parts)]


def decode(outline: Buffer, buffers: Buffer) -> Any:
    try:
        node, _ = _read_json(str(outline, "ascii"))
        return _restore(node, [memoryview(buffers)]) if type(node) is list else node
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise CorruptPacketError from error


def read_packet(stream: io.BufferedIOBase) -> Any:
    """Block until the next value has arrived. Its buffers are writable. EOFError: the peer has gone."""
    outline_bytes, buffer_bytes = _read_prefix(_read_exactly(stream, PREFIX.size))
    return decode(_read_exactly(stream, outline_bytes), _read_exactly(stream, buffer_bytes))


class PacketSplitter:
    """For an event loop: takes a stream in whatever pieces it comes, and copies each byte at most twice."""

    def __init__(self) -> None:
        self._pieces: list[Buffer] = []
        self._missing_bytes = PREFIX.size

    def feed(self, data: bytes) -> Iterator[Any]:
        self._pieces.append(data)
        self._missing_bytes -= len(data)
        if self._missing_bytes > 0:
            return
        rest = memoryview(b"".join(self._pieces))
        while len(rest) >= (end := PREFIX.size):
            outline_bytes, buffer_bytes = _read_prefix(rest)
            middle = PREFIX.size + outline_bytes
            if len(rest) < (end := middle + buffer_bytes):
                break
            yield decode(rest[PREFIX.size : middle], rest[middle:end])
            rest = rest[end:]
        self._pieces, self._missing_bytes = [bytes(rest)] if rest else [], end - len(rest)


def _read_prefix(data: Buffer) -> tuple[int, int]:
    outline_bytes, buffer_bytes = PREFIX.unpack_from(data)
    if outline_bytes + buffer_bytes > MAX_PACKET_BYTES:
        raise CorruptPacketError
    return outline_bytes, buffer_bytes


def _read_exactly(stream: io.BufferedIOBase, size: int) -> bytearray:
    data = bytearray(size)
    if size and stream.readinto(data) != size:
        raise EOFError
    return data


def _flatten(value: Any, buffers: list[memoryview]) -> Any:
    """Anything but a scalar becomes a list that begins with its tag."""
    if (fields := _fields_by_type.get(type(value))) is not None:
        node = [type(value).__name__]
        for name in fields:
            item = getattr(value, name)
            node.append(item if type(item) in _SCALARS else _flatten(item, buffers))
        return node
    if isinstance(value, (tuple, list)):
        node, items = ["tuple"], value
    elif isinstance(value, dict):
        node, items = ["dict"], [*value, *value.values()]
    elif value is None or isinstance(value, (str, int, float)):
        return value
    else:
        view = memoryview(value)
        buffers.append(view.cast("B") if view.nbytes else memoryview(b""))
        return ["buffer", view.nbytes]
    for item in items:
        node.append(item if type(item) in _SCALARS else _flatten(item, buffers))
    return node


def _restore(node: list[Any], unread: list[memoryview]) -> Any:
    """`unread` holds one view: the buffers that no node has taken yet."""
    tag = node.pop(0)
    if tag == "buffer":
        buffer, unread[0] = unread[0][: node[0]], unread[0][node[0] :]
        if len(buffer) != node[0]:
            raise CorruptPacketError
        return buffer
    for place, item in enumerate(node):
        if type(item) is list:
            node[place] = _restore(item, unread)
    if tag == "tuple":
        return tuple(node)
    if tag == "dict":
        return dict(zip(node[: len(node) // 2], node[len(node) // 2 :], strict=True)) if node else {}
    return _types_by_name[tag](*node)

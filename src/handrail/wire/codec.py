"""Turns records into bytes for another process, and back.

A packet is its lengths, a JSON outline, then every buffer in the order of the outline. The outline lists one
value or several. Buffers are never escaped or parsed, and decoding builds only types marked with `@record`,
so a packet cannot run code.
Sequences come back as tuples, and buffers as views of the packet.
"""

import io
import json
import struct
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from handrail.core.records import FIELDS_BY_TYPE, TYPES_BY_NAME, Buffer
from handrail.wire.area import NO_AREA

PREFIX = struct.Struct("<QQI")  # bytes of outline, of the buffers after it, and of those in the area instead
MAX_PACKET_BYTES = 2**33

_SCALARS = frozenset([int, float, bool, type(None)])
_MANY_ITEMS = 2**12  # more integers than this, such as token ids, travel as a buffer
LARGEST_JOINED_BYTES = 2**16  # above this, a copy costs more than another write
_write_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_read_json = json.JSONDecoder().raw_decode

Flatten = Callable[[Any, list[Buffer]], list[Any] | None]
Restore = Callable[[list[Any], list[memoryview]], Any]  # see `_restore`

# Filled while modules are imported, and constant from then on.
_flatteners: dict[type, Flatten] = {}
_restorers: dict[str, Restore] = {}


class CorruptPacketError(Exception):
    """The bytes are not a packet, so nothing after them can be trusted either."""


def add_shortcut(cls: type, tag: str, flatten: Flatten, restore: Restore) -> None:
    """A flat outline, beginning with `tag`, for a packet's values of a busy type. `flatten` may decline."""
    _flatteners[cls], _restorers[tag] = flatten, restore


def write_outline(nodes: list[Any]) -> bytes:
    return _write_json(nodes).encode()


def parse_outline(outline: Buffer) -> Any:
    return _read_json(str(outline, "utf-8"))[0]


class PacketBuilder:
    """Values that share a packet share the fixed costs of writing and reading one."""

    def __init__(self, write: Callable[[list[Any]], bytes] = write_outline) -> None:
        self._write = write
        self.nodes: list[Any] = []
        self.buffer_bytes = 0
        self._buffers: list[Buffer] = []

    def add(self, value: object) -> None:
        """Its buffers are not copied, and must not change until the packet has been sent."""
        buffers: list[Buffer] = []
        shortcut = _flatteners.get(type(value))
        self.nodes.append((shortcut and shortcut(value, buffers)) or _flatten(value, buffers))
        for buffer in buffers:
            self.buffer_bytes += len(buffer)
        self._buffers += buffers

    def take(self, area: memoryview = NO_AREA) -> list[Buffer]:
        """The packet, in pieces if it is large. The next is then begun."""
        nodes, buffers, buffer_bytes = self.nodes, self._buffers, self.buffer_bytes
        self.nodes, self._buffers, self.buffer_bytes = [], [], 0
        outline = self._write(nodes)
        if buffer_bytes <= LARGEST_JOINED_BYTES:
            return [b"".join([PREFIX.pack(len(outline), buffer_bytes, 0), outline, *buffers])]
        if buffer_bytes > len(area):
            return [PREFIX.pack(len(outline), buffer_bytes, 0) + outline, *buffers]
        for buffer in buffers:
            area[: len(buffer)], area = buffer, area[len(buffer) :]
        return [PREFIX.pack(len(outline), 0, buffer_bytes) + outline]


def encode(value: object) -> bytes:
    return b"".join(encode_parts(value))


def encode_parts(value: object) -> list[Buffer]:
    (packet := PacketBuilder()).add(value)
    return packet.take()


def decode(outline: Buffer, buffers: Buffer, parse: Callable[[Buffer], Any] = parse_outline) -> list[Any]:
    try:
        values, unread = [], [memoryview(buffers)]
        for node in parse(outline):
            values.append(_restorers.get(node[0], _restore)(node, unread) if type(node) is list else node)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise CorruptPacketError from error
    if not values:
        raise CorruptPacketError
    return values


def read_packet(stream: io.BufferedIOBase) -> Any:
    """The value of a packet that holds only one."""
    return read_values(stream)[0]


def read_values(stream: io.BufferedIOBase, area: memoryview = NO_AREA) -> list[Any]:
    """Block until the next packet has arrived. Its buffers are writable. EOFError: the peer has gone."""
    if len(prefix := stream.read(PREFIX.size)) < PREFIX.size:
        raise EOFError
    outline_bytes, buffer_bytes, area_bytes = PREFIX.unpack(prefix)
    if outline_bytes + buffer_bytes > MAX_PACKET_BYTES:
        raise CorruptPacketError
    outline, buffers = stream.read(outline_bytes), bytearray(buffer_bytes)  # apart, so that these are aligned
    if len(outline) < outline_bytes or stream.readinto(buffers) < buffer_bytes:
        raise EOFError
    return decode(outline, bytearray(area[:area_bytes]) if area_bytes else buffers)


def _flatten(value: Any, buffers: list[Buffer]) -> Any:
    """Anything but a small scalar becomes a list that begins with its tag."""
    if type(value) is str:
        if len(value) <= LARGEST_JOINED_BYTES:
            return value
        return ["text", _flatten(value.encode(errors="surrogatepass"), buffers)]  # escapes would swell it
    if (fields := FIELDS_BY_TYPE.get(type(value))) is not None:
        node = [type(value).__name__]
        for name in fields:
            item = getattr(value, name)
            node.append(item if type(item) in _SCALARS else _flatten(item, buffers))
        return node
    if isinstance(value, (tuple, list)):
        if len(value) > _MANY_ITEMS and {int}.issuperset(map(type, value)):
            with suppress(OverflowError):
                return ["integers", _flatten(array("q", value), buffers)]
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
    if tag == "text":
        return str(node[0], "utf-8", "surrogatepass")
    if tag == "integers":
        return tuple(memoryview(node[0]).cast("q"))
    if tag == "dict":
        return dict(zip(node[: len(node) // 2], node[len(node) // 2 :], strict=True)) if node else {}
    return TYPES_BY_NAME[tag](*node)

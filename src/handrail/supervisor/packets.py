"""The front's reading and writing of packets. Unlike a worker, it has an event loop and msgspec."""

import mmap
from collections.abc import Iterator
from typing import Any

import msgspec

from handrail.core.records import Buffer
from handrail.wire.area import NO_AREA
from handrail.wire.codec import (
    LARGEST_JOINED_BYTES,
    MAX_PACKET_BYTES,
    PREFIX,
    CorruptPacketError,
    decode,
    parse_outline,
    write_outline,
)

_HUGE_BYTES = 2**25


class PacketSplitter:
    """For an event loop, which reads into `room`. A large packet goes straight into a buffer of its own."""

    def __init__(self, area: memoryview = NO_AREA) -> None:
        self._area = area
        self._shared = self._buffer = memoryview(bytearray(LARGEST_JOINED_BYTES))
        self._filled_bytes = 0

    def room(self) -> memoryview:
        return self._buffer[self._filled_bytes :]

    def split(self, count: int) -> Iterator[Any]:
        """So many more bytes have been read."""
        start, size = 0, self._filled_bytes + count
        if self._buffer is self._shared:
            whole = memoryview(bytes(self._shared[:size]))
        elif size == len(self._buffer):
            whole = self._buffer
        else:
            self._filled_bytes = size
            return
        while (end := start + PREFIX.size) <= size:
            outline_bytes, buffer_bytes, area_bytes = PREFIX.unpack_from(whole, start)
            if outline_bytes + buffer_bytes > MAX_PACKET_BYTES:
                raise CorruptPacketError
            middle = end + outline_bytes
            if (end := middle + buffer_bytes) > size:
                break
            buffers = bytes(self._area[:area_bytes]) if area_bytes else whole[middle:end]
            yield from decode(whole[start + PREFIX.size : middle], buffers, _parse_quickly)
            start = end
        self._buffer = self._shared if end - start <= len(self._shared) else _allocate(end - start)
        self._filled_bytes = size - start
        self._buffer[: size - start] = whole[start:]


def _allocate(size: int) -> memoryview:
    """Clearing a huge buffer at once would stall the loop, and a map's pages are cleared as they are used."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE) if size > _HUGE_BYTES else bytearray(size))


def write_quickly(nodes: list[Any]) -> bytes:
    """msgspec writes null for NaN and infinity, and refuses half a surrogate pair and a scalar's subclass."""
    try:
        outline = msgspec.json.encode(nodes)
    except (UnicodeEncodeError, TypeError):
        return write_outline(nodes)
    return outline if outline.find(b"null") < 0 else write_outline(nodes)


def _parse_quickly(outline: Buffer) -> Any:
    """msgspec refuses NaN, infinity and half a surrogate pair."""
    try:
        return msgspec.json.decode(outline)
    except msgspec.DecodeError:
        return parse_outline(outline)

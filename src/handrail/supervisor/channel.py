"""The front's ends of the three sockets to one worker, and of the area that they share."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from handrail.supervisor.packets import PacketSplitter, write_quickly
from handrail.wire import (
    codec,
    tensor_packets,  # noqa: F401
)
from handrail.wire.area import NO_AREA, create_area, map_area
from handrail.wire.frames import Batch, Command, FromWorker, ToWorker

logger = logging.getLogger("handrail")

_BUFFER_BYTES = 4 * 2**20  # a wish, which the system trims; large tensors cross in fewer turns


class Channel:
    def __init__(self) -> None:
        pairs = [socket.socketpair() for _ in range(3)]
        self._ours, self._theirs = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        for sender in (self._ours[0], self._ours[1], self._theirs[2]):
            with suppress(OSError):
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._area_file = create_area()
        area = map_area(self._area_file.fileno())
        self._commands, self._incoming = _FrameWriter(area), _FrameReader(area)
        self._interruptions = _FrameWriter(NO_AREA)
        self._transports: list[asyncio.BaseTransport] = []

    @property
    def worker_descriptors(self) -> list[int]:
        return [self._area_file.fileno(), *(connection.fileno() for connection in self._theirs)]

    async def open(self) -> None:
        loop = asyncio.get_running_loop()
        protocols = (self._commands, self._interruptions, self._incoming)
        for connection, protocol in zip(self._ours, protocols, strict=True):
            transport, _ = await loop.create_unix_connection(lambda: protocol, sock=connection)  # noqa: B023
            self._transports.append(transport)

    def close_worker_ends(self) -> None:
        self._area_file.close()
        for connection in self._theirs:
            connection.close()

    def send(self, frame: ToWorker) -> None:
        (self._commands if isinstance(frame, Command) else self._interruptions).send(frame)

    async def flush(self) -> None:
        """Wait while the worker is far behind in reading the answers to its questions."""
        await self._interruptions.has_room.wait()

    async def receive(self) -> FromWorker | None:
        """None when the worker has gone."""
        return await self._incoming.receive()

    async def read_frames(self, handle: Callable[[FromWorker], None]) -> None:
        """Hand over each frame as it arrives, with no trip through the event loop, until the last."""
        await self._incoming.read_frames(handle)

    def stop_reading(self) -> None:
        """What has arrived is still read. A process that the worker forked cannot hold the end back."""
        with suppress(OSError):
            self._ours[2].shutdown(socket.SHUT_RD)

    def close(self) -> None:
        for transport in self._transports:
            transport.abort()  # type: ignore[attr-defined]
        for connection in self._ours[len(self._transports) :]:
            connection.close()


class _FrameWriter(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, area: memoryview) -> None:
        self._area = area
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._packet = codec.PacketBuilder(write_quickly)

    def send(self, frame: ToWorker) -> None:
        """The worker is in no hurry for an early batch, so those of one turn of the loop leave together."""
        self._packet.add(frame)
        if type(frame) is not Batch:
            self._write()
        elif not frame.is_early:
            self._write(self._area)
        elif self._packet.buffer_bytes > codec.LARGEST_JOINED_BYTES:
            self._write()
        elif len(self._packet.nodes) == 1:
            asyncio.get_running_loop().call_soon(self._write)

    def _write(self, area: memoryview = NO_AREA) -> None:
        for part in self._packet.take(area) if self._packet.nodes else ():
            if not self._transport.is_closing():
                self._transport.write(part)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def pause_writing(self) -> None:
        self.has_room.clear()

    def resume_writing(self) -> None:
        self.has_room.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._area = NO_AREA  # now, as the GC may be long in coming to a worker that has gone
        self.has_room.set()


class _FrameReader(asyncio.BufferedProtocol):
    _transport: asyncio.Transport

    def __init__(self, area: memoryview) -> None:
        self._splitter = PacketSplitter(area)
        self._unread: deque[FromWorker] = deque()
        self._handle: Callable[[FromWorker], None] = self._keep
        self._changed = asyncio.Event()
        self._has_ended = False

    async def receive(self) -> FromWorker | None:
        while not (self._unread or self._has_ended):
            self._changed.clear()
            await self._changed.wait()
        return self._unread.popleft() if self._unread else None

    async def read_frames(self, handle: Callable[[FromWorker], None]) -> None:
        while self._unread:
            handle(self._unread.popleft())
        self._handle = handle
        try:
            await self.receive()
        finally:
            self._handle = lambda frame: None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def get_buffer(self, size_hint: int) -> memoryview:
        return self._splitter.room()

    def buffer_updated(self, count: int) -> None:
        try:
            for frame in self._splitter.split(count):
                self._handle(frame)
        except Exception:
            logger.exception("A worker sent what cannot be read, and is given up.")
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._has_ended = True
        del self._splitter  # with its view of the area
        self._changed.set()

    def _keep(self, frame: FromWorker) -> None:
        self._unread.append(frame)
        self._changed.set()

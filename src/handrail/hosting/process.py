"""One worker process, and the front's end of the socket to it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field

from handrail.core import codec
from handrail.core.frames import FromWorker, ToWorker


@dataclass(frozen=True, slots=True)
class WorkerOptions:
    environment: dict[str, str] = field(default_factory=dict)  # added to the server's own
    aliases: dict[str, str] = field(default_factory=dict)
    print_to_stderr: bool = False  # for a command whose standard output is the answer


class WorkerProcess:
    def __init__(
        self, pid: int, status: asyncio.Task[int], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._pid = pid
        self._status = status
        self._reader = reader
        self._writer = writer
        self._killed = False

    def send(self, frame: ToWorker) -> None:
        if not self._writer.is_closing():
            self._writer.write(codec.encode(frame))

    async def receive(self) -> FromWorker | None:
        """None when the worker has gone."""
        try:
            outline_bytes, buffer_bytes = codec.PREFIX.unpack(
                await self._reader.readexactly(codec.PREFIX.size)
            )
            outline = await self._reader.readexactly(outline_bytes)
            frame: FromWorker = codec.decode(outline, await self._reader.readexactly(buffer_bytes))
        except (asyncio.IncompleteReadError, OSError):
            return None
        return frame

    def kill(self) -> None:
        """End the worker and every process that it started."""
        if not self._killed:  # afterwards, the id may be given to another process
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)

    async def end(self, grace_s: float) -> str:
        """Wait that long for the worker to exit, then kill what is left of its group. Says how it ended."""
        try:
            exited, _ = await asyncio.wait([self._status], timeout=grace_s)
        finally:
            self.kill()
            self._writer.close()
        status = await asyncio.shield(self._status)
        if not exited:
            return "stopped serving without exiting"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"


async def spawn_worker(options: WorkerOptions) -> WorkerProcess:
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_unix_connection(sock=ours, limit=2**20)
    with theirs:
        process = await asyncio.create_subprocess_exec(
            # -P: files in the working directory must not shadow modules. -u: prints reach the log at once.
            *(sys.executable, "-P", "-u", "-m", "handrail.worker", str(theirs.fileno())),
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr if options.print_to_stderr else None,
            env={**os.environ, **options.environment},
            pass_fds=[theirs.fileno()],
            # A group of its own: Ctrl-C reaches only the front, and the worker's children die with it.
            start_new_session=True,
        )
    return WorkerProcess(process.pid, asyncio.create_task(_wait_for_exit(process, ours)), reader, writer)


async def _wait_for_exit(process: asyncio.subprocess.Process, connection: socket.socket) -> int:
    status = await process.wait()
    # Reading must end now, even if a process that the worker forked still holds the other end.
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)
    return status

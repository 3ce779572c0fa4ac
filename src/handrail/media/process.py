"""One decoding process, and the worker's end of the socket to it. No wait here is unbounded."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import TypeVar

from handrail.core.errors import ErrorCode, HandrailError, cancelled_error
from handrail.core.events import Failure
from handrail.core.limits import RequestLimits
from handrail.media.records import Job
from handrail.wire import codec

POLL_S = 0.02  # how soon a cancellation is noticed

_MAX_OUTLINE_BYTES = 2**16
_SOCKET_BUFFER_BYTES = 2**22  # lets the child decode ahead while the caller works on a frame
_T = TypeVar("_T")


@dataclass(slots=True)
class DecodeTimeout:
    """How long one file may keep its caller waiting. The caller's own work between frames is not counted."""

    is_cancelled: Callable[[], bool]
    timeout_s: float
    waited_s: float = 0.0

    def check(self) -> None:
        if self.is_cancelled():
            raise cancelled_error()
        if self.waited_s > self.timeout_s:
            raise HandrailError(
                f"Decoding the file took more than {self.timeout_s:g} s: send a shorter or smaller one.",
                ErrorCode.TOO_LARGE,
            )


class DecoderProcess:
    """Used by one thread at a time, except that any thread may `kill` it."""

    def __init__(self, process: subprocess.Popen[bytes], connection: socket.socket, max_pixels: int) -> None:
        self._process = process
        self._connection = connection
        self._max_answer_bytes = 3 * max_pixels + _MAX_OUTLINE_BYTES
        self._sound = True  # False: a packet was broken off, or the child ran into a limit
        self.answers_due = 0

    @property
    def is_reusable(self) -> bool:
        return self._sound and not self.answers_due and self._process.poll() is None

    def send(self, job: Job, answers: int, timeout: DecodeTimeout) -> None:
        self._transfer(self._connection.send, memoryview(codec.encode(job)), timeout)
        self.answers_due = answers

    def receive(self, kind: type[_T], timeout: DecodeTimeout) -> _T:
        outline_bytes, buffer_bytes, _ = codec.PREFIX.unpack(self._read(codec.PREFIX.size, timeout))
        if outline_bytes + buffer_bytes > self._max_answer_bytes:
            raise self._crashed()
        answer = codec.decode(bytes(self._read(outline_bytes, timeout)), self._read(buffer_bytes, timeout))[0]
        if isinstance(answer, Failure):
            self.answers_due = 0
            self._sound = answer.code is not ErrorCode.TOO_LARGE
            raise HandrailError(answer.message, answer.code)
        if not isinstance(answer, kind):
            raise self._crashed()
        self.answers_due -= 1
        return answer

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._connection.close()
        assert self._process.stdin is not None
        self._process.stdin.close()

    def _read(self, size: int, timeout: DecodeTimeout) -> bytearray:
        data = bytearray(size)
        self._transfer(self._connection.recv_into, memoryview(data), timeout)
        return data

    def _transfer(self, move: Callable[[memoryview], int], rest: memoryview, timeout: DecodeTimeout) -> None:
        assert self._sound
        self._sound = False
        while rest:
            timeout.check()
            started = time.monotonic()
            try:
                if not (moved := move(rest)):
                    raise self._crashed()
                rest = rest[moved:]
            except TimeoutError:
                pass
            except OSError:
                raise self._crashed() from None
            timeout.waited_s += time.monotonic() - started
        self._sound = True

    def _crashed(self) -> HandrailError:
        self._sound = False
        return HandrailError("The decoder crashed on this file, which may be damaged.")


def spawn_decoder(limits: RequestLimits) -> DecoderProcess:
    """Returns at once; the first job waits in the socket while the child imports its libraries."""
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        try:
            process = subprocess.Popen(
                # -P: files in the working directory must not shadow modules.
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "handrail.media",
                    str(theirs.fileno()),
                    json.dumps(astuple(limits)),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                # glibc reserves 64 MiB of addresses for each thread's arena, all counted against the limit.
                env={**os.environ, "MALLOC_ARENA_MAX": "2"},
                pass_fds=[theirs.fileno()],
            )
        except OSError as error:
            ours.close()
            raise HandrailError(
                f"No decoder could be started: {error.strerror}.", ErrorCode.UNAVAILABLE
            ) from error
    ours.settimeout(POLL_S)
    return DecoderProcess(process, ours, max(limits.max_image_pixels, limits.max_frame_pixels))

"""The worker's way to decode media: a bounded pool of child processes, each lent to one file at a time.

A child goes back to the pool only when it owes no answer, so no request can receive another's pixels.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import repeat

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import (
    DECODE_TIMEOUT_S,
    DEFAULT_LIMITS,
    MAX_DECODERS,
    MAX_MEDIA_BYTES,
    MAX_SAMPLED_BYTES,
    RequestLimits,
    past_limit,
)
from handrail.core.records import Buffer
from handrail.media.process import POLL_S, DecoderProcess, DecodeTimeout, spawn_decoder
from handrail.media.records import CloseVideo, OpenVideo, Picture, ReadFrames, ReadImage, VideoInfo


class Video:
    """An open video, for one thread, until its `with` block ends."""

    def __init__(
        self, facts: VideoInfo, child: DecoderProcess, timeout: DecodeTimeout, max_frames: int
    ) -> None:
        self.facts = facts
        self._max_frames = max_frames
        self._child = child
        self._timeout = timeout
        self._reading: object = None  # marks the one iterator that may take answers from the child
        self._is_open = True
        self._failure: HandrailError | None = None

    def frames(self, indices: Iterable[int]) -> Iterator[Picture]:
        """The indices ascend. One that repeats gives the same Picture again. A new call ends the last."""
        wanted = [int(index) for index in indices]
        assert self._is_open, "the video is closed"
        assert wanted == sorted(wanted), "indices must ascend"
        assert all(0 <= index < self.facts.frame_count for index in wanted), "no such frame"
        self._check_cost(len(wanted))
        repeats = Counter(wanted)
        with self._unless_failed():
            while self._child.answers_due:
                self._child.receive(Picture, self._timeout)
            self._child.send(ReadFrames(tuple(repeats)), len(repeats), self._timeout)
        self._reading = repeats
        return self._receive_frames(repeats)

    def close(self) -> None:
        self._is_open = False
        self._reading = None

    def _receive_frames(self, repeats: Counter[int]) -> Iterator[Picture]:
        for count in repeats.values():
            assert self._reading is repeats, "the video was closed, or asked for other frames"
            with self._unless_failed():
                picture = self._child.receive(Picture, self._timeout)
            yield from repeat(picture, count)

    @contextmanager
    def _unless_failed(self) -> Iterator[None]:
        """A failure is final: after it, the child no longer has the video open."""
        if self._failure is not None:
            raise self._failure
        try:
            yield
        except HandrailError as error:
            self._failure = error
            raise

    def _check_cost(self, count: int) -> None:
        width, height = self.facts.width, self.facts.height
        if count > self._max_frames:
            raise past_limit(f"Too many frames were asked for ({count:,})", self._max_frames, "--max-frames")
        if count > (most := MAX_SAMPLED_BYTES // (3 * width * height)):
            raise HandrailError(
                f"Too many frames were asked for ({count:,}): the limit at {width}x{height} is {most:,}.",
                ErrorCode.TOO_LARGE,
            )


class Decoders:
    """Any thread may call any method. An open video holds a child, so close one before opening the next."""

    def __init__(
        self,
        limits: RequestLimits = DEFAULT_LIMITS,
        max_children: int = MAX_DECODERS,
        timeout_s: float = DECODE_TIMEOUT_S,
    ) -> None:
        self.limits = limits
        self._max_children = max_children
        self._timeout_s = timeout_s
        self._changed = threading.Condition()
        self._idle: list[DecoderProcess] = []
        self._lent: set[DecoderProcess] = set()
        self._closed = False

    def start(self) -> None:
        """Start one child in the background, so that the first request does not wait for its imports."""
        with self._changed:
            if not (self._closed or self._idle or self._lent):
                self._idle.append(spawn_decoder(self.limits))

    def read_image(self, data: Buffer, is_cancelled: Callable[[], bool]) -> Picture:
        _check_size(data, "image")
        timeout = DecodeTimeout(is_cancelled, self._timeout_s)
        with self._borrow(timeout) as child:
            child.send(ReadImage(data), 1, timeout)
            return child.receive(Picture, timeout)

    @contextmanager
    def open_video(self, data: Buffer, is_cancelled: Callable[[], bool]) -> Iterator[Video]:
        _check_size(data, "video")
        timeout = DecodeTimeout(is_cancelled, self._timeout_s)
        with self._borrow(timeout) as child:
            child.send(OpenVideo(data), 1, timeout)
            video = Video(child.receive(VideoInfo, timeout), child, timeout, self.limits.max_frames)
            try:
                yield video
            finally:
                video.close()
                if child.is_reusable:
                    # With a timeout of its own: a child left inside this video would swallow the next job.
                    with suppress(HandrailError):
                        child.send(CloseVideo(), 0, DecodeTimeout(lambda: False, self._timeout_s))

    def close(self) -> None:
        """End every child. Requests in progress fail."""
        with self._changed:
            self._closed = True
            while self._idle:
                self._idle.pop().close()
            for child in self._lent:
                child.kill()  # its borrower closes the socket
            self._changed.notify_all()

    @contextmanager
    def _borrow(self, timeout: DecodeTimeout) -> Iterator[DecoderProcess]:
        child = self._take(timeout)
        try:
            yield child
        except HandrailError:
            self._check_open()
            raise
        finally:
            self._give_back(child)

    def _take(self, timeout: DecodeTimeout) -> DecoderProcess:
        deadline = time.monotonic() + self._timeout_s
        with self._changed:
            while True:
                self._check_open()
                timeout.check()
                if len(self._lent) < self._max_children:
                    break
                if time.monotonic() > deadline:
                    raise HandrailError("Every decoder is busy: try again later.", ErrorCode.UNAVAILABLE)
                self._changed.wait(POLL_S)
            while self._idle and not self._idle[-1].is_reusable:
                self._idle.pop().close()
            child = self._idle.pop() if self._idle else spawn_decoder(self.limits)
            self._lent.add(child)
            return child

    def _give_back(self, child: DecoderProcess) -> None:
        if not (reusable := child.is_reusable):
            child.kill()  # outside the lock: freeing a large process takes a while
        with self._changed:
            self._lent.remove(child)
            self._changed.notify()
            if reusable and not self._closed:
                self._idle.append(child)
                return
            child.close()
            if not (self._closed or self._idle):
                # If this fails, the next request tries again and reports why.
                with suppress(HandrailError):
                    self._idle.append(spawn_decoder(self.limits))

    def _check_open(self) -> None:
        if self._closed:
            raise HandrailError("The model is shutting down.", ErrorCode.UNAVAILABLE)


def _check_size(data: Buffer, noun: str) -> None:
    if not data:
        raise HandrailError(f"The {noun} is empty.")
    if len(data) > MAX_MEDIA_BYTES:
        raise HandrailError(
            f"The {noun} is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB.", ErrorCode.TOO_LARGE
        )

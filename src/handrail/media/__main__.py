"""A decoding process: does one job at a time for the worker that started it."""

import io
import json
import os
import resource
import signal
import socket
import sys
import threading
import warnings
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress

from PIL import AvifImagePlugin, Image

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Failure
from handrail.core.limits import MAX_DECODER_THREADS, RequestLimits
from handrail.core.records import Buffer
from handrail.media.images import read_image
from handrail.media.records import OpenVideo, ReadFrames, ReadImage
from handrail.media.videos import open_video
from handrail.wire import codec

_VIDEO_NICENESS = 10  # about a tenth of a core that a model wants too


def main(descriptor: int, limits: RequestLimits) -> None:
    # Ctrl-C in a terminal reaches the whole process group; when to stop is the parent's decision.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Pillow warns of oddities in a client's file, which are of no use in the server's log.
    warnings.simplefilter("ignore")
    _limit_resources(limits)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = socket.socket(fileno=descriptor)
    video_thread = ThreadPoolExecutor(1, initializer=_lower_priority)
    with connection, connection.makefile("rb") as incoming, suppress(EOFError, ConnectionError):
        while True:
            try:
                _do_next_job(incoming, connection, limits, video_thread)
            except HandrailError as error:
                connection.sendall(codec.encode(Failure(error.message, error.code)))
            except MemoryError:
                message = f"Decoding the file takes over {limits.decoder_memory_bytes >> 20} MiB of memory."
                connection.sendall(codec.encode(Failure(message, ErrorCode.TOO_LARGE)))


def _do_next_job(
    incoming: io.BufferedIOBase, connection: socket.socket, limits: RequestLimits, video_thread: Executor
) -> None:
    match codec.read_packet(incoming):
        case ReadImage(data):
            connection.sendall(codec.encode(read_image(data, limits.max_image_pixels)))
        case OpenVideo(data):
            video_thread.submit(_send_video, data, incoming, connection, limits).result()


def _send_video(
    data: Buffer, incoming: io.BufferedIOBase, connection: socket.socket, limits: RequestLimits
) -> None:
    with open_video(data, limits) as video:
        connection.sendall(codec.encode(video.facts))
        while isinstance(job := codec.read_packet(incoming), ReadFrames):
            for picture in video.read(job.indices):
                connection.sendall(codec.encode(picture))


def _lower_priority() -> None:
    """Of this thread and those that FFmpeg starts from it. Elsewhere it would slow images too, for good."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(_VIDEO_NICENESS)


def _limit_resources(limits: RequestLimits) -> None:
    AvifImagePlugin.DEFAULT_MAX_THREADS = MAX_DECODER_THREADS
    Image.MAX_IMAGE_PIXELS = limits.max_image_pixels  # Pillow refuses twice this, in parts of a file too
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold a client's file
    # This fails where a lower limit is already in force, and on macOS.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (limits.decoder_memory_bytes, limits.decoder_memory_bytes))


def _exit_with_parent() -> None:
    """The parent holds standard input open and never writes to it.

    Linux's parent-death signal would not do: it comes when the thread that started us ends.
    """
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), RequestLimits(*json.loads(sys.argv[2])))

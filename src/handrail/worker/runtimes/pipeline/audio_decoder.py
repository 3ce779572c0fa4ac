"""Decodes audio to mono float32 with PyAV, in a child process that has limited time and memory.

The child is this module. It reads the file from standard input, and writes samples to standard output.
"""

import io
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DECODE_TIMEOUT_S, MAX_DECODER_MEMORY_BYTES

_SAMPLE_BYTES = 4
_TOO_LONG = 3  # the child's exit status
_BAD_SHARE = 0.02  # of the packets

# FFmpeg's names. None of these containers refers to other files, as hls and concat do.
_CONTAINER_OPTIONS = {
    "format_whitelist": "wav,flac,mp3,ogg,matroska,mov,aac,amr,aiff,caf,mpeg",
    "codec_whitelist": (
        "pcm_u8,pcm_s8,pcm_s16le,pcm_s16be,pcm_s24le,pcm_s24be,pcm_s32le,pcm_s32be,pcm_f32le,pcm_f32be,"
        "pcm_f64le,pcm_alaw,pcm_mulaw,flac,alac,mp3,mp3float,aac,vorbis,libvorbis,opus,libopus,amrnb,amrwb,"
        "adpcm_ima_wav,adpcm_ms,gsm_ms,mp2,mp2float,ac3,eac3"
    ),
    "protocol_whitelist": "none",
}


def decode_in_child(data: bytes, rate_hz: int, max_samples: int) -> bytes | None:
    """None: it has more samples than that."""
    # -P: the files beside it must not shadow modules. By path, it loads no runtime.
    command = [sys.executable, "-P", __file__, str(rate_hz), str(max_samples)]
    try:
        child = subprocess.run(command, input=data, capture_output=True, timeout=DECODE_TIMEOUT_S)
    except subprocess.TimeoutExpired as error:
        message = f"Decoding the audio took more than {DECODE_TIMEOUT_S:g} s."
        raise HandrailError(message, ErrorCode.TOO_LARGE) from error
    if child.returncode == _TOO_LONG:
        return None
    if child.returncode:
        raise HandrailError(
            "The file is not audio in a supported format "
            "(WAV, FLAC, MP3, Ogg, WebM, MP4, MPEG, AAC, AMR, AIFF or CAF), or it is damaged."
        )
    if not child.stdout:
        raise HandrailError("The audio is empty.")
    return child.stdout


def _write_samples(rate_hz: int, max_samples: int) -> None:
    import av  # only the child loads FFmpeg

    file = io.BytesIO(sys.stdin.buffer.read())
    with av.open(file, "r", container_options=_CONTAINER_OPTIONS, metadata_errors="replace") as container:
        stream = container.streams.audio[0]
        if stream.codec_context.name not in _CONTAINER_OPTIONS["codec_whitelist"].split(","):
            sys.exit(1)
        count = 0
        # Joined recordings change their rate or channels on the way, and a resampler takes only one kind.
        kinds = groupby(_read_frames(stream), lambda one: (one.format.name, one.layout.name, one.rate))
        for _, frames in kinds:
            resampler = av.AudioResampler("flt", "mono", rate_hz)
            for frame in chain(frames, [None]):  # None flushes the resampler
                for piece in resampler.resample(frame):
                    if (count := count + piece.samples) > max_samples:
                        sys.exit(_TOO_LONG)
                    sys.stdout.buffer.write(memoryview(piece.planes[0])[: piece.samples * _SAMPLE_BYTES])


def _read_frames(stream: Any) -> Iterator[Any]:
    """As players do, it passes over a few bad packets: the tags between joined MP3s, or an unfinished end."""
    import av

    good = bad = 0
    for packet in stream.container.demux(stream):
        try:
            yield from packet.decode()
            good += 1
        except av.InvalidDataError:
            bad += 1
    if bad > 1 + good * _BAD_SHARE:
        sys.exit(1)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold a client's file
    with suppress(ValueError, OSError):  # a lower limit is in force, or this is macOS
        resource.setrlimit(resource.RLIMIT_AS, (MAX_DECODER_MEMORY_BYTES, MAX_DECODER_MEMORY_BYTES))
    _write_samples(int(sys.argv[1]), int(sys.argv[2]))

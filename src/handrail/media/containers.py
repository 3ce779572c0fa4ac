"""Takes the video track out of a file in memory. Runs in the child."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer
from av.stream import Discard

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS, past_limit
from handrail.core.records import Buffer

# FFmpeg's names. None of these containers refers to other files, as hls, dash and concat do.
_CONTAINERS = ("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "ogg", "gif")
_DECODERS = (
    *("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mpeg2video", "mpeg1video"),
    *("h263", "flv", "mjpeg", "prores", "theora", "gif"),
)
# WebM keeps a picture's alpha beside it, where FFmpeg's own decoders do not look.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_CONTAINER_OPTIONS = {
    "format_whitelist": ",".join(_CONTAINERS),
    "codec_whitelist": ",".join(_DECODERS),  # opening a file already decodes some of it
    "protocol_whitelist": "none",
}


@contextmanager
def open_track(data: Buffer, max_pixels: int) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        container = av.open(
            io.BytesIO(data),
            "r",
            options=_decoder_options(max_pixels),
            container_options=_CONTAINER_OPTIONS,
            metadata_errors="replace",
        )
    except MemoryError:
        raise
    except (av.FFmpegError, OSError, ValueError):
        raise HandrailError(
            "The file is not a video in a supported format "
            "(MP4, MOV, WebM, MKV, AVI, MPEG, FLV, Ogg or GIF), or it is cut short."
        ) from None
    with container:
        yield container, _choose_stream(container, max_pixels)


def read_packets(
    container: InputContainer, stream: av.VideoStream, most: int
) -> list["av.Packet[av.VideoStream]"]:
    packets = []
    for packet in container.demux(stream):
        # An empty packet would tell the decoder that the video has ended.
        if packet.size:
            packets.append(packet)
        if len(packets) > most:
            raise HandrailError(f"The video has too many frames: the limit is {most:,}.", ErrorCode.TOO_LARGE)
    return packets


def open_alpha_decoder(stream: av.VideoStream) -> av.VideoCodecContext | None:
    """For a track that has transparency which its usual decoder would drop."""
    usual = stream.codec_context
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") != "1" or usual.name not in _ALPHA_DECODERS:
        return None
    decoder = av.CodecContext.create(_ALPHA_DECODERS[usual.name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.options = dict(usual.options)
    return decoder


def check_frame_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise past_limit(
            f"The video's frames have too many pixels ({width}x{height})", max_pixels, "--max-pixels"
        )


def _decoder_options(max_pixels: int) -> dict[str, str]:
    """A backstop for a frame that is larger than the header said.

    FFmpeg compares it with the size after padding, and its refusal reads as damage, so it has room to spare.
    """
    return {"max_pixels": str(min(2 * max(max_pixels, DEFAULT_LIMITS.max_frame_pixels), 2**31 - 1))}


def _choose_stream(container: InputContainer, max_pixels: int) -> av.VideoStream:
    stream = container.streams.best("video")
    # A song's cover counts as a video stream.
    if not isinstance(stream, av.VideoStream) or stream.disposition & av.stream.Disposition.attached_pic:
        raise HandrailError("The file is not a video: it has no video track.")
    name = stream.codec_context.name if stream.codec_context else "unknown"
    if name not in _DECODERS:
        raise HandrailError(f"The video's codec ({name}) is not supported: use H.264, HEVC, VP9 or AV1.")
    check_frame_size(stream.codec_context.width, stream.codec_context.height, max_pixels)
    stream.codec_context.options = _decoder_options(max_pixels)
    for other in container.streams:
        if other is not stream:
            other.discard = Discard.all
    return stream

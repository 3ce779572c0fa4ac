"""Small videos and pictures, made in memory."""

import io
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def draw_frame(index: int, size: tuple[int, int]) -> Image.Image:
    """A gradient under a moving bar: no two frames match, and no flip or turn leaves one the same."""
    width, height = size
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[..., 0] = np.linspace(0, 255, width)
    pixels[..., 1] = np.linspace(0, 255, height)[:, None]
    pixels[..., 2] = index * 37 % 256
    left = index * 5 % width
    pixels[: height // 2, left : left + max(1, width // 8)] = 255
    return Image.fromarray(pixels)


def make_picture(size: tuple[int, int] = (64, 48), *, file_format: str = "PNG") -> bytes:
    file = io.BytesIO()
    draw_frame(0, size).save(file, file_format)
    return file.getvalue()


def make_clip(
    frame_count: int,
    fps: int | Fraction = 10,
    size: tuple[int, int] = (64, 48),
    *,
    container: str = "mp4",
    codec: str = "libx264",
    pixel_format: str | None = None,
    ticks: Sequence[int] | None = None,
    rotation: int = 0,
    draw: Callable[[int, tuple[int, int]], Image.Image] = draw_frame,
    codec_options: Mapping[str, str] | None = None,
    container_options: Mapping[str, str] | None = None,
) -> bytes:
    """`ticks` says when each frame is shown, in units of 1 / fps. `rotation` is anticlockwise degrees."""
    width, height = size
    file, options = io.BytesIO(), dict(codec_options or {})
    # Equal arguments give equal bytes. By default Matroska draws random ids, and x264's AVX-512 code for
    # rate control varies from run to run on narrow frames.
    muxing = {"fflags": "+bitexact", **(container_options or {})}
    if codec == "libx264":
        options["x264-params"] = ":".join(filter(None, ["cpu-independent=1", options.get("x264-params")]))
    with av.open(file, "w", container, container_options=muxing) as output:
        stream = output.add_stream(codec, rate=fps, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = size
        # H.264 halves the colour planes only when both sides are even.
        stream.pix_fmt = pixel_format or ("yuv444p" if width % 2 or height % 2 else "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(frame_count):
            image = draw(index, size)
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgba" if image.mode == "RGBA" else "rgb24")
            frame.pts = ticks[index] if ticks else index
            frame.time_base = 1 / Fraction(fps)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()

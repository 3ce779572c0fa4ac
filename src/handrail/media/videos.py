"""Decodes chosen frames of a video. Runs in the child.

The compressed packets are read once and kept, so a jump to a key frame is exact in every container, with or
without an index. Facts and frame numbers follow torchcodec's exact mode, because transformers builds its
prompts from those.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction

import av
import av.filter
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from PIL import Image

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_DECODER_THREADS, RequestLimits, past_limit
from handrail.core.records import Buffer
from handrail.media.containers import check_frame_size, open_alpha_decoder, open_track, read_packets
from handrail.media.images import over_white
from handrail.media.records import Picture, VideoInfo
from handrail.media.timeline import Timeline, Timestamp
from handrail.system.cores import usable_cores

_DAMAGED = "The video is damaged or cut short."
_TURNS = (None, Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)


@contextmanager
def open_video(data: Buffer, limits: RequestLimits) -> Iterator["VideoReader"]:
    try:
        with open_track(data, limits.max_frame_pixels) as (container, stream):
            yield VideoReader(container, stream, limits)
    except MemoryError:
        raise
    except av.FFmpegError:
        raise HandrailError(_DAMAGED) from None


class VideoReader:
    def __init__(self, container: InputContainer, stream: av.VideoStream, limits: RequestLimits) -> None:
        self._codec = stream.codec_context
        self._codec.thread_type = "AUTO"
        self._codec.thread_count = min(usable_cores(), MAX_DECODER_THREADS)
        self._reformatter = VideoReformatter()
        self._packets = read_packets(container, stream, limits.max_video_packets)
        self._timeline = Timeline(self._stamp_packets())
        if not self._timeline:
            raise HandrailError("The video has no frames.")
        self._pts_names_frames = not (
            self._timeline.has_ties()
            or any(packet.pts is None for packet in self._packets)
            # AVI has no presentation times, and FFmpeg's guesses are wrong once frames are reordered.
            or (container.format.name == "avi" and self._codec.has_b_frames)
        )
        duration_s = self._measure_duration(stream)
        if round(duration_s, 3) > limits.max_video_s:
            found = f"The video is too long ({round(duration_s, 3):,.10g} s)"
            raise past_limit(found, limits.max_video_s, "--max-clip-seconds", unit="s")

        # The rotation is known only from a decoded frame. Samplers ask for this one, so it is kept.
        self._first = next(self._find_frames([0]))
        check_frame_size(self._first.width, self._first.height, limits.max_frame_pixels)
        self._quarter_turns = round(self._first.rotation / 90) % 4
        if decoder := open_alpha_decoder(stream):  # only now, as it is not told the rotation
            self._codec = decoder
            self._first = next(self._find_frames([0]))
        size = (self._first.width, self._first.height)
        width, height = reversed(size) if self._quarter_turns % 2 else size
        count = len(self._timeline)
        self.facts = VideoInfo(count, count / duration_s, duration_s, width, height)

    def read(self, indices: Sequence[int]) -> Iterator[Picture]:
        """The indices strictly ascend."""
        if indices and indices[0] == 0:
            yield self._convert(self._first)
            indices = indices[1:]
        yield from map(self._convert, self._find_frames(indices))

    def _stamp_packets(self) -> list[Timestamp]:
        stamps = []
        following = 0
        for packet in self._packets:
            pts = next(time for time in (packet.pts, packet.dts, following) if time is not None)
            following = pts + (packet.duration or 1)
            stamps.append(Timestamp(pts, packet.is_keyframe, not packet.is_discard))
        return stamps

    def _measure_duration(self, stream: av.VideoStream) -> float:
        timeline, tick = self._timeline, stream.time_base
        assert tick is not None
        # Only the last frame's duration is used. In MP4 a reordered packet's is the gap to the next packet
        # in the file, which at a variable rate can reach far past the end.
        last = len(timeline) - 1
        end = timeline.pts(last) + (self._packets[timeline.position(last)].duration or 0)
        # In this order the rounding is torchcodec's. Samplers truncate products of it, so a last bit counts.
        start_s, end_s = (float(pts) * tick.numerator / tick.denominator for pts in (timeline.pts(0), end))
        return end_s - start_s or len(timeline) / float(stream.guessed_rate or 1)

    def _find_frames(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        found = 0
        if self._pts_names_frames:
            for frame in self._jump_to(indices):
                found += 1
                yield frame
        if found < len(indices):
            yield from self._play_to(indices[found:])

    def _jump_to(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Stops at the first frame that fails to appear, as after a key frame that is not a clean start."""
        for run in self._timeline.plan(indices):
            # Only H.264 marks the frames that nothing refers to. HEVC's mark holds within one temporal layer.
            wanted = set(map(self._timeline.position, run.indices)) if self._codec.name == "h264" else None
            frames = self._decode(run.positions, wanted)
            for pts in map(self._timeline.pts, run.indices):
                frame = next((frame for frame in frames if frame.pts == pts), None)
                if frame is None:
                    return
                yield frame

    def _play_to(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Decodes from the start. A packet that shows nothing is stood in for by the next frame."""
        place = self._timeline.pts if self._pts_names_frames else int
        found = 0
        for count, frame in enumerate(self._decode(range(len(self._packets)), None)):
            reached = frame.pts if self._pts_names_frames else count
            while reached is not None and place(indices[found]) <= reached:
                yield frame
                found += 1
                if found == len(indices):
                    return
        raise HandrailError(_DAMAGED)

    def _decode(self, positions: range, wanted: set[int] | None) -> Iterator[av.VideoFrame]:
        """With `wanted`, a packet at any other position is skipped unless frames may refer to it."""
        self._codec.flush_buffers()
        for position in positions:
            self._codec.skip_frame = "DEFAULT" if wanted is None or position in wanted else "NONREF"
            yield from self._codec.decode(self._packets[position])
        yield from self._codec.decode(None)

    def _convert(self, frame: av.VideoFrame) -> Picture:
        # The size may change midway, as in a recorded call. Every picture gets the first one's.
        width, height = self._first.width, self._first.height
        has_alpha = any(component.is_alpha for component in frame.format.components)
        converted = self._reformatter.reformat(
            _centre_chroma(frame),
            width,
            height,
            "rgba" if has_alpha else "rgb24",
            interpolation="BICUBIC",
            threads=1,
        )
        plane, turn = converted.planes[0], _TURNS[self._quarter_turns]
        if not has_alpha and turn is None and plane.line_size == 3 * width:
            return Picture(width, height, memoryview(plane))
        mode = "RGBA" if has_alpha else "RGB"
        image = over_white(Image.frombytes(mode, (width, height), bytes(plane), "raw", mode, plane.line_size))
        upright = image if turn is None else image.transpose(turn)
        return Picture(upright.width, upright.height, upright.tobytes())


def _centre_chroma(frame: av.VideoFrame) -> av.VideoFrame:
    """Retag the frame, without copying it, as having its colour samples in the middle of their pixels.

    torchcodec's conversion assumes so and PyAV's follows the tag, which shifts colour edges in 10-bit video.
    PyAV has no attribute for the tag, hence the filter.
    """
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add("setparams", "chroma_location=center"), graph.add("buffersink"))
    graph.configure()
    graph.vpush(frame)
    return graph.vpull()

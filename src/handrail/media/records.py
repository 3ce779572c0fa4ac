"""What passes between the worker and a decoding process. Each job names its answer; any may get a Failure."""

from dataclasses import dataclass

from handrail.core.records import Buffer, record


@record
@dataclass(frozen=True, slots=True)
class Picture:
    width: int
    height: int
    rgb: Buffer  # [height, width, 3] bytes, upright


@record
@dataclass(frozen=True, slots=True)
class VideoInfo:
    """Measured from the packets, because headers are often absent or wrong."""

    frame_count: int
    fps: float  # the average
    duration_s: float
    width: int  # upright
    height: int


@record
@dataclass(frozen=True, slots=True)
class ReadImage:
    """Answered by a Picture."""

    data: Buffer


@record
@dataclass(frozen=True, slots=True)
class OpenVideo:
    """Answered by VideoInfo."""

    data: Buffer


@record
@dataclass(frozen=True, slots=True)
class ReadFrames:
    """Answered by a Picture for each index. A Failure stands for all that remain."""

    indices: tuple[int, ...]  # strictly ascending


@record
@dataclass(frozen=True, slots=True)
class CloseVideo:
    """Not answered."""


Job = ReadImage | OpenVideo | ReadFrames | CloseVideo

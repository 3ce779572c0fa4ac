import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS, RequestLimits
from handrail.media import videos
from handrail.media.records import VideoInfo
from tests.support.clips import draw_frame, make_clip, make_picture

SHORT_GROUPS = {"g": "8"}
UNEVEN_TICKS = [0, 1, 2, 7, 8, 20, 21, 40, 45]
CLIPS = {
    "one frame": {"frame_count": 1},
    "nine frames": {"frame_count": 9},
    "one pixel": {"size": (1, 1)},
    "odd size": {"size": (33, 17)},
    "padded rows": {"size": (50, 38)},
    "29.97 fps": {"fps": Fraction(30000, 1001), "codec_options": SHORT_GROUPS},
    "open gop": {"codec_options": {"x264-params": "open-gop=1:keyint=8:b-adapt=0:scenecut=0"}},
    "variable rate": {"frame_count": 9, "fps": 30, "ticks": UNEVEN_TICKS},
    "trimmed": {"ticks": range(-5, 25)},
    "index first": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "bt709": {"codec_options": {"colorspace": "bt709"}},
    "full range": {"pixel_format": "yuvj420p"},
    "turned left": {"rotation": 90},
    "turned right": {"rotation": -90, "size": (50, 38)},
    "upside down": {"rotation": 180},
    "hevc": {"codec": "libx265", "codec_options": {"x265-params": "log-level=none:keyint=8"}},
    "webm": {"container": "webm", "codec": "libvpx-vp9", "codec_options": SHORT_GROUPS},
    "webm with no duration": {"container": "webm", "codec": "libvpx", "container_options": {"live": "1"}},
    "mkv": {"container": "matroska", "codec_options": SHORT_GROUPS},
    "flv": {"container": "flv"},
    "gif": {"container": "gif", "codec": "gif", "pixel_format": "rgb8"},
}
# torchcodec's seeks land on other frames than playing these from the start gives.
HARD_TO_SEEK = {
    "intra refresh": {"frame_count": 70, "codec_options": {"x264-params": "intra-refresh=1:keyint=12"}},
    "avi": {"container": "avi", "codec_options": SHORT_GROUPS},
    "transport stream": {"container": "mpegts", "codec_options": SHORT_GROUPS},
    "program stream": {"container": "mpeg", "codec": "mpeg2video", "fps": 25, "codec_options": {"bf": "2"}},
}


def never():
    return False


def as_array(picture):
    return np.frombuffer(picture.rgb, np.uint8).reshape(picture.height, picture.width, 3)


def play(data):
    with av.open(io.BytesIO(data)) as container:
        return [
            np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)
            for frame in container.decode(video=0)
        ]


def read_facts(decoders, data):
    with decoders.open_video(data, never) as video:
        return video.facts


def make_sound():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.fixture(scope="module")
def torchcodec_decoder():
    try:
        from torchcodec.decoders import VideoDecoder

        VideoDecoder(make_clip(1))
    except (ImportError, OSError, RuntimeError):
        pytest.skip("torchcodec needs the system's FFmpeg")
    return VideoDecoder


@pytest.mark.parametrize("name", [*CLIPS, *HARD_TO_SEEK])
def test_sampled_frames_are_those_of_playing_from_the_start(decoders, name):
    data = make_clip(**{"frame_count": 30} | (CLIPS | HARD_TO_SEEK)[name])
    expected = play(data)
    everything = range(len(expected))
    with decoders.open_video(data, never) as video:
        assert video.facts.frame_count == len(expected)
        assert (video.facts.height, video.facts.width, 3) == expected[0].shape
        for indices in [everything, everything[::7], *([index] for index in everything)]:
            for index, picture in zip(indices, video.frames(indices), strict=True):
                np.testing.assert_array_equal(as_array(picture), expected[index])


def draw_black_bar(index, size):
    """On transparent black, and further down in each frame."""
    image = Image.new("RGBA", size)
    image.paste("black", (0, 8 * index, size[0], 8 * index + 8))
    return image


def make_gif(count):
    first, *rest = (draw_black_bar(index, (50, 48)) for index in range(count))
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, disposal=2, duration=100)
    return file.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {"container": "webm", "codec": "libvpx-vp9", "codec_options": {"g": "3"}, "rotation": 90},
        {"container": "webm", "codec": "libvpx", "codec_options": {"auto-alt-ref": "0"}},
        {"container": "mov", "codec": "prores_ks", "pixel_format": "yuva444p10le"},
        {},
    ],
    ids=["vp9", "vp8", "prores", "gif"],
)
def test_what_is_transparent_is_white(decoders, options):
    clear = {"size": (50, 48), "draw": draw_black_bar, "pixel_format": "yuva420p"}
    with decoders.open_video(make_clip(6, **clear | options) if options else make_gif(6), never) as video:
        for index, picture in zip([0, 2, 5], video.frames([0, 2, 5]), strict=True):
            column = np.rot90(as_array(picture), -options.get("rotation", 0) // 90)[4::8, 25, 0]
            assert list(column) == pytest.approx([0 if bar == index else 255 for bar in range(6)], abs=16)


@pytest.mark.parametrize("name", [*CLIPS, "ten bits"])
def test_facts_and_pixels_equal_torchcodecs(decoders, torchcodec_decoder, name):
    data = make_clip(**{"frame_count": 30} | CLIPS.get(name, {"pixel_format": "yuv420p10le"}))
    reference = torchcodec_decoder(data, seek_mode="exact", dimension_order="NHWC")
    known = reference.metadata
    indices = np.linspace(0, known.num_frames - 1, 10, dtype=int)
    with decoders.open_video(data, never) as video:
        pixels = np.stack([as_array(picture) for picture in video.frames(indices)])
    np.testing.assert_array_equal(pixels, reference.get_frames_at(indices.tolist()).data.numpy())
    assert video.facts == VideoInfo(
        known.num_frames, known.average_fps, known.duration_seconds, known.width, known.height
    )


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("one frame", VideoInfo(1, 10, 0.1, 64, 48)),
        ("turned left", VideoInfo(30, 10, 3, 48, 64)),
        ("trimmed", VideoInfo(25, 10, 2.5, 64, 48)),
        ("webm with no duration", VideoInfo(30, 10, 3, 64, 48)),
        ("variable rate", VideoInfo(9, 9 / (46 / 30), 46 / 30, 64, 48)),
    ],
)
def test_facts_are_measured(decoders, name, facts):
    assert read_facts(decoders, make_clip(**{"frame_count": 30} | CLIPS[name])) == facts


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_the_same_clip_is_made_of_the_same_bytes(container):
    assert len({make_clip(20, size=(32, 32), container=container) for _ in range(10)}) == 1


def test_a_repeated_index_repeats_its_frame(decoders):
    data = make_clip(3)
    with decoders.open_video(data, never) as video:
        assert list(video.frames([])) == []
        pictures = [as_array(picture) for picture in video.frames([0, 0, 2, 2, 2])]
    np.testing.assert_array_equal(pictures, np.stack(play(data))[[0, 0, 2, 2, 2]])


def test_frames_of_another_size_are_scaled_to_the_first(decoders):
    data = make_clip(5, container="mpegts") + make_clip(5, size=(128, 96), container="mpegts")
    with decoders.open_video(data, never) as video:
        (last,) = video.frames([9])
    assert np.abs(as_array(last) - np.asarray(draw_frame(4, (128, 96)).resize((64, 48)), int)).mean() < 8


def test_only_the_frames_that_the_sample_needs_are_decoded(monkeypatch):
    decoded = []
    decode = videos.VideoReader._decode

    def count(*arguments):
        for frame in decode(*arguments):
            decoded.append(round(frame.time * 10))
            yield frame

    monkeypatch.setattr(videos.VideoReader, "_decode", count)
    layout = "keyint=21:scenecut=0:bframes=3:b-adapt=0:b-pyramid=none"
    with videos.open_video(make_clip(210, codec_options={"x264-params": layout}), DEFAULT_LIMITS) as video:
        assert len(list(video.read([0, 115]))) == 2
    assert decoded == [0, 105, 109, 113, 115]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b"<html>Not found</html>", "not a video", id="text"),
        pytest.param(make_picture(), "not a video", id="image"),
        pytest.param(make_sound(), "no video track", id="sound"),
        pytest.param(make_clip(30)[:2000], "cut short", id="index lost"),
        pytest.param(make_clip(2, container="nut"), "not a video", id="other container"),
        pytest.param(make_clip(2, container="mov", codec="jpeg2000"), r"codec \(jpeg2000\)", id="jpeg2000"),
    ],
)
def test_a_bad_file_is_refused_and_the_next_is_read(decoders, data, message):
    with pytest.raises(HandrailError, match=message) as caught:
        read_facts(decoders, data)
    assert caught.value.code is ErrorCode.INVALID
    assert read_facts(decoders, make_clip(2)).frame_count == 2


def test_damage_found_while_reading_frames_fails_that_video_for_good(decoders):
    data = bytearray(make_clip(30, codec_options=SHORT_GROUPS))
    with av.open(io.BytesIO(data)) as container:
        last_key = [packet for packet in container.demux() if packet.is_keyframe][-1]
    data[last_key.pos : last_key.pos + last_key.size] = b"\xff" * last_key.size
    with decoders.open_video(data, never) as video:
        for indices in ([0, 29], [0]):
            with pytest.raises(HandrailError, match="damaged"):
                list(video.frames(indices))
    assert read_facts(decoders, make_clip(2)).frame_count == 2


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile part.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile:part.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_cannot_name_a_local_file(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "part.ts").write_bytes(make_clip(9, container="mpegts"))
    with (
        pytest.raises(HandrailError, match="not a video"),
        videos.open_video(playlist.encode(), DEFAULT_LIMITS),
    ):
        pass


def test_frames_may_have_4096_by_4096_pixels_and_no_more(decoders):
    fast = {"preset": "ultrafast"}
    with decoders.open_video(make_clip(1, size=(4096, 4096), codec_options=fast), never) as video:
        assert len(next(video.frames([0])).rgb) == 3 * 4096 * 4096
        with pytest.raises(HandrailError, match="the limit at 4096x4096 is 42"):
            video.frames([0] * 43)
    with pytest.raises(HandrailError, match=r"too many pixels \(4098x4096\)") as caught:
        read_facts(decoders, make_clip(1, size=(4098, 4096), codec_options=fast))
    assert caught.value.code is ErrorCode.TOO_LARGE


def test_duration_is_limited(decoders):
    longest, too_long = (make_clip(2, 1, ticks=[0, DEFAULT_LIMITS.max_video_s + extra]) for extra in (-1, 0))
    assert read_facts(decoders, longest).duration_s == DEFAULT_LIMITS.max_video_s
    with pytest.raises(HandrailError, match=r"too long \(7,201 s\)"):
        read_facts(decoders, too_long)


def test_frame_count_is_limited(monkeypatch):
    monkeypatch.setattr(RequestLimits, "max_video_packets", 9)
    with videos.open_video(make_clip(9), DEFAULT_LIMITS) as video:
        assert video.facts.frame_count == 9
    with (
        pytest.raises(HandrailError, match="too many frames"),
        videos.open_video(make_clip(10), DEFAULT_LIMITS),
    ):
        pass


def test_the_sample_is_limited(decoders):
    with decoders.open_video(make_clip(1), never) as video:
        with pytest.raises(HandrailError, match="Too many frames"):
            video.frames([0] * (DEFAULT_LIMITS.max_frames + 1))
        assert len(list(video.frames([0] * DEFAULT_LIMITS.max_frames))) == DEFAULT_LIMITS.max_frames

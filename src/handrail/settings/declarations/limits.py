"""The flags that bound one request."""

from functools import partial

from handrail.core.errors import HandrailError
from handrail.core.limits import DEFAULT_LIMITS, RequestLimits
from handrail.settings import value_types as kinds
from handrail.settings.options import ModelGroup
from handrail.settings.setting import SERVE_RUN, Flag, Values

_DEEPEST_JSON = 500  # parsers recurse, and Python allows them 1000 calls
_LARGEST = 2**31 - 1
_COUNT = kinds.whole(1, _LARGEST)

_of_server = partial(Flag, panel="Limits on a request", commands=SERVE_RUN)
_of_model = partial(_of_server, is_per_model=True)

FLAGS = (
    _of_server(
        "--max-body-size",
        kinds.SIZE_OR_BYTES,
        "An HTTP body, before and after decompression.",
        shown_default=f"{DEFAULT_LIMITS.max_body_bytes >> 20}MiB",
    ),
    _of_server(
        "--max-json-depth",
        kinds.whole(1, _DEEPEST_JSON),
        "Levels of nesting in JSON.",
        default=DEFAULT_LIMITS.max_json_depth,
    ),
    _of_model(
        "--max-pixels",
        _COUNT,
        "Pixels in an image or a video's frame.",
        shown_default=f"{DEFAULT_LIMITS.max_image_pixels}; in a frame, {DEFAULT_LIMITS.max_frame_pixels}",
        subject=ModelGroup.NOT_TRITON,
    ),
    _of_model(
        "--max-frames",
        _COUNT,
        "Frames sampled from a video.",
        default=DEFAULT_LIMITS.max_frames,
        subject=ModelGroup.CHECKPOINTS,
    ),
    _of_model(
        "--max-clip-seconds",
        _COUNT,
        "The length of video or audio.",
        shown_default=f"{DEFAULT_LIMITS.max_video_s}; of audio, {DEFAULT_LIMITS.max_audio_s}",
        subject=ModelGroup.CHECKPOINTS,
    ),
    _of_model(
        "--max-media-items",
        _COUNT,
        "Images, videos and audio files.",
        default=DEFAULT_LIMITS.max_media_items,
        subject=ModelGroup.NOT_TRITON,
    ),
    _of_model(
        "--max-total-tokens",
        kinds.whole(2, _LARGEST),
        "Tokens in a prompt and its reply.",
        shown_default="the model's context",
        subject=ModelGroup.CHECKPOINTS,
    ),
    _of_model(
        "--max-schema-size",
        _COUNT,
        "Characters in a schema or regex, with the tools.",
        default=DEFAULT_LIMITS.max_schema_characters,
        subject=ModelGroup.GENERATORS,
    ),
)


def request_limits(values: Values) -> RequestLimits:
    body_bytes, input_bytes = values["--max-body-size"], values["--http-max-input-size"]
    if body_bytes and input_bytes and body_bytes != input_bytes:
        raise HandrailError("--max-body-size and --http-max-input-size mean the same, and they disagree.")
    pixels, clip_s = values["--max-pixels"], values["--max-clip-seconds"]
    return RequestLimits(
        max_body_bytes=body_bytes or input_bytes or DEFAULT_LIMITS.max_body_bytes,
        max_json_depth=values["--max-json-depth"],
        max_image_pixels=pixels or DEFAULT_LIMITS.max_image_pixels,
        max_frame_pixels=pixels or DEFAULT_LIMITS.max_frame_pixels,
        max_frames=values["--max-frames"],
        max_video_s=clip_s or DEFAULT_LIMITS.max_video_s,
        max_audio_s=clip_s or DEFAULT_LIMITS.max_audio_s,
        max_media_items=values["--max-media-items"],
        max_total_tokens=values["--max-total-tokens"],
        max_schema_characters=values["--max-schema-size"],
    )
